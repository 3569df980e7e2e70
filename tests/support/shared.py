"""Material that lies beside the repository. Tests that need it are skipped without it."""

import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("SHARED", Path(__file__).parents[3] / "shared"))
PEERS = Path(os.environ.get("PEERS", Path.home() / ".cache/wherry-peers"))

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the shared folder is absent")
