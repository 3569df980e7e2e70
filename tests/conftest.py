import os
import sys
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from support.server import Server

SMOL, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Triton reads this as it is imported, which transformers may do.
if "ON_A_GPU" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"

# Windows has no pseudo-terminal for pexpect, and Ray is not installed there.
collect_ignore = ["cli/test_chat_prompt.py", "cluster"] if sys.platform == "win32" else []


def pytest_runtest_setup(item):
    if item.get_closest_marker("posix") and sys.platform == "win32":
        pytest.skip("it needs POSIX's permissions, links or signals")


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """For what all workers of a run share, and with BUILT_FOR_TESTS several runs."""
    own = tmp_path_factory.getbasetemp()
    usual = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    return Path(os.environ.get("BUILT_FOR_TESTS", usual))


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory, common_folder):
    """No test reads or writes the user's models, keys or settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WHERRY_", "OLLAMA_"))]:
            patch.delenv(name)
        patch.setenv("WHERRY_BACKEND", "cuda" if "ON_A_GPU" in os.environ else "cpu")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
        home = str(tmp_path_factory.mktemp("home"))
        # Windows reads the second.
        patch.setenv("HOME", home)
        patch.setenv("USERPROFILE", home)
        patch.setenv("WHERRY_CACHE", str(common_folder / "cache"))
        # wherry itself must do without it.
        patch.delenv("PYTHONUTF8", raising=False)
        # Tests start hundreds of processes, each of which would compile the package again.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@cache
def _download(repository):
    """File by file: a snapshot fails on a mirror that names a newer commit than it holds."""
    from huggingface_hub import hf_hub_download, list_repo_files

    folder = Path(os.environ["HF_HOME"], "wherry-tests", repository)
    with FileLock(f"{folder}.lock"):
        for name in list_repo_files(repository):
            is_wanted = name.endswith(".json") or name == "model.safetensors"
            if is_wanted and not name.startswith(("onnx/", "openvino/")):
                hf_hub_download(repository, name, local_dir=folder)
    return folder


@pytest.fixture(scope="session")
def built(common_folder):
    """Gives a repository's GGUF file by a recipe, which only the first to ask for it converts."""
    from support.checkpoints import converted

    def build(repository, recipe):
        path = common_folder / f"{Path(repository).name}-{recipe}.gguf"
        with FileLock(f"{path}.lock"):
            if not path.exists():
                converted(_download(repository), path.with_suffix(".part"), recipe).rename(path)
        return path

    return build


@pytest.fixture(scope="session")
def download():
    return _download


@pytest.fixture(scope="session")
def smol_folder():
    return _download(SMOL)


@pytest.fixture(scope="session")
def smolvlm_folder():
    return _download("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def minilm_folder():
    return _download(MINILM)


@pytest.fixture(scope="session")
def ms_marco_folder():
    return _download("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def smol_gguf(built):
    return built(SMOL, "Q8_0")


@pytest.fixture(scope="session")
def minilm_gguf(built):
    return built(MINILM, "F16")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def own_server(tmp_path):
    with Server(tmp_path / "server") as running:
        yield running


@pytest.fixture(scope="session")
def smol(server, smol_gguf):
    return server.create(smol_gguf, parameters={"temperature": 0, "num_predict": 12})


@pytest.fixture(scope="session")
def minilm(server, minilm_gguf):
    return server.create(minilm_gguf)
