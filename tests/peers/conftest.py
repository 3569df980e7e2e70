import pytest

from support.shared import PEERS, SHARED


@pytest.fixture(scope="session", autouse=True)
def peers():
    if not SHARED.is_dir() or not (PEERS / "models/smol-135m-q8_0.gguf").exists():
        pytest.fail("these tests need the shared folder, and `peers/setup small` run from it")
