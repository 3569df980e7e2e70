"""Every kernel, compiled for cards that need not be there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.cards import DESCRIBED

KERNELS = {
    *("angles", "attend", "combine", "convolve", "deal", "delta_rule", "gather", "look_up"),
    *("merge", "norm", "product", "rank", "remember", "route", "sort_picks"),
}


@pytest.mark.compiles
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("card", DESCRIBED, ids=lambda card: f"sm_{card.capability}")
@pytest.mark.parametrize(
    ("subject", "names"),
    [("every_format", {"look_up", "product"}), ("every_kernel", KERNELS)],
)
def test_they_fit_in_shared_memory_and_spill_nothing(card, subject, names, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "support.compiling", str(card.capability), subject],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        check=True,
    )
    kernels = json.loads(done.stdout)
    assert {kernel["name"] for kernel in kernels} == names
    for kernel in kernels:
        assert kernel["shared"] <= card.shared_bytes and not kernel["stack"], kernel
        assert kernel["uses_tensor_cores"] == (kernel["name"] in ("product", "attend")), kernel
