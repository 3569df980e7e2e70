import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support.server import Server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Triton reads this as it is imported, which transformers may do.
if "ON_A_CARD" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """No test reads or writes the user's models, keys or settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WHERRY_", "OLLAMA_"))]:
            patch.delenv(name)
        patch.setenv("WHERRY_BACKEND", "cuda" if "ON_A_CARD" in os.environ else "cpu")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("WHERRY_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def _download(repository):
    """File by file: a snapshot fails on a mirror that names a newer commit than it holds."""
    from huggingface_hub import hf_hub_download, list_repo_files

    folder = Path(os.environ["HF_HOME"], "wherry-tests", repository)
    for name in list_repo_files(repository):
        is_wanted = name.endswith(".json") or name == "model.safetensors"
        if is_wanted and not name.startswith(("onnx/", "openvino/")):
            hf_hub_download(repository, name, local_dir=folder)
    return folder


@pytest.fixture(scope="session")
def smol_folder():
    return _download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def minilm_folder():
    return _download("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def ms_marco_folder():
    return _download("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def smol_gguf(smol_folder, tmp_path_factory):
    from support.checkpoints import converted

    return converted(smol_folder, tmp_path_factory.mktemp("smol") / "smol.gguf", "Q8_0")


@pytest.fixture(scope="session")
def minilm_gguf(minilm_folder, tmp_path_factory):
    from support.checkpoints import converted

    return converted(minilm_folder, tmp_path_factory.mktemp("minilm") / "minilm.gguf", "F16")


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
