"""The server with too few file descriptors, and with names that are not plain text."""

import os
import socket
import sys
from contextlib import ExitStack

import pytest

from support.checkpoints import random_checkpoint
from support.server import WHERRY, Server, user, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid these")
FORGED = "x\n2026-01-01 00:00:00,000 ERROR forged\x1b[2J"


def test_out_of_file_descriptors_is_a_503_that_names_the_limit(tmp_path):
    with Server(tmp_path, ["prlimit", "--nofile=64", *WHERRY]) as server:
        model = server.scripted("a")
        with ExitStack() as idle:
            for _ in range(80):
                idle.enter_context(
                    socket.create_connection(("127.0.0.1", server.http.base_url.port))
                )
            wait_until(lambda: "limit of open files" in server.log)
            for reply in (
                *map(server.http.get, ("/api/tags", "/v1/models")),
                *(server.post(f"/api/{route}", model=model) for route in ("show", "generate")),
                server.post("/api/copy", source=model, destination="copy"),
                server.http.request("DELETE", "/api/delete", json={"model": model}),
            ):
                assert reply.status_code == 503 and "ulimit -n" in reply.text, reply.request
        wait_until(lambda: server.post("/api/generate", model=model).is_success)
        assert server.generate(model)["response"] == "a" and "Traceback" not in server.log


def test_a_store_whose_path_and_folders_are_not_utf8(tmp_path):
    store = tmp_path / os.fsdecode(b"caf\xe9")
    random_checkpoint(tmp_path / "boat", "llama")
    with Server(tmp_path / "server", OLLAMA_MODELS=str(store)) as server:
        model = server.scripted("a")
        (tmp_path / "Modelfile").write_text("FROM ./boat")
        assert server.cli("create", "boat", cwd=tmp_path).returncode == 0
        library = store / "manifests/registry.ollama.ai/library"
        for foreign in (store.name, FORGED):
            (library / foreign).mkdir()
            (library / foreign / "latest").write_bytes((library / model / "latest").read_bytes())
        assert server.stored().keys() == {model, "boat"}
        assert len(server.http.get("/v1/models").json()["data"]) == 2
        assert server.generate(model)["response"] == "a"
        assert f"\nFROM {model}:latest\n" in server.ok("/api/show", model=model)["modelfile"]
        blobs = set(store.glob("blobs/*"))
        assert server.cli("rm", model).returncode == 0 and set(store.glob("blobs/*")) == blobs
        (library / FORGED / "latest").write_text("{")
        assert server.cli("rm", "boat").returncode == 0
        assert "\x1b" not in server.log and "\n2026-01-01" not in server.log


def test_a_templates_error_and_a_files_name_forge_no_line(server, tmp_path):
    keys = {"tokenizer.chat_template": "{{ raise_exception(messages[0].content) }}"}
    model = server.scripted("a", keys=keys)
    assert FORGED in server.refusal("/api/chat", model=model, messages=[user(FORGED)])
    assert "\x1b" not in server.log and "\n2026-01-01" not in server.log
    for arguments in ((model, FORGED), (tmp_path / f"{FORGED}.gguf", "hi")):
        complaint = server.cli("run", *arguments).stderr
        assert complaint.count(b"\n") == 1 and rb"x\n2026" in complaint and b"\x1b" not in complaint
