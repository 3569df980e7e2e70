"""The contract with Ollama's clients, and one store shared with the real Ollama."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from support.server import Server, user
from support.shared import PEERS, SHARED

OLLAMA = [str(PEERS / "ollama/bin/ollama")]
CHAT, EMBED = PEERS / "models/smol-135m-q8_0.gguf", PEERS / "models/minilm-f16.gguf"
QUESTION = [user("What is the capital of France?")]
SETTINGS = {
    "system": "Be brief.",
    "parameters": {"temperature": 0, "num_predict": 8, "stop": ["END"]},
}


def test_the_compatibility_contract(tmp_path):
    with Server(tmp_path) as server:
        env = {
            "COMPAT_URL": server.url,
            "COMPAT_CHAT_GGUF": str(CHAT),
            "COMPAT_EMBED_GGUF": str(EMBED),
            "COMPAT_CLI": str(Path(sys.executable).with_name("wherry")),
        }
        command = [sys.executable, "-m", "pytest", "-q", str(SHARED / "compat")]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout
    assert "Traceback" not in server.log


def observed(server):
    shown = server.ok("/api/show", model="chat")
    reply = server.chat("chat", QUESTION)
    assert "Paris" in reply["message"]["content"]
    return {
        "listed": {
            name: (m["digest"], m["size"], m["details"]) for name, m in server.stored().items()
        },
        "shown": (shown["system"], sorted(shown["parameters"].splitlines()), shown["capabilities"]),
        "prompt": (server.render("chat", QUESTION), reply["prompt_eval_count"]),
    }, server.ok("/api/embed", model="embed", input="a boat")["embeddings"][0]


def test_ollama_runs_what_wherry_wrote(tmp_path, smol_folder, minilm_folder):
    with Server(tmp_path) as server:
        for name, folder, quantize in (
            ("base", smol_folder, "q4_K_M"),
            ("embed", minilm_folder, "f16"),
        ):
            (tmp_path / "Modelfile").write_text(f"FROM {folder}")
            assert server.cli("create", name, "-q", quantize, cwd=tmp_path).returncode == 0
        server.create("base", "chat", **SETTINGS)
        ours, vector = observed(server)
    with Server(tmp_path, OLLAMA, OLLAMA_NO_CLOUD="1") as ollama:
        theirs, their_vector = observed(ollama)
    assert ours == theirs
    assert np.dot(vector, their_vector) > 0.999


def test_wherry_runs_what_ollama_wrote_in_place(tmp_path):
    store = tmp_path / ".ollama/models"
    with Server(tmp_path, OLLAMA, OLLAMA_NO_CLOUD="1", OLLAMA_MODELS=str(store)) as ollama:
        ollama.create(CHAT, "chat", **SETTINGS)
        ollama.create(EMBED, "embed")
        theirs, their_vector = observed(ollama)
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    with Server(tmp_path, HOME=str(tmp_path), OLLAMA_MODELS="") as server:
        ours, vector = observed(server)
    assert ours == theirs
    assert np.dot(vector, their_vector) > 0.999
    assert before == {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    assert not (tmp_path / ".wherry/models").exists()
