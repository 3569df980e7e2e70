"""The real server, with a real model."""

import pytest

from support.server import Server

pytestmark = pytest.mark.downloads

QUESTION = {"prompt": "The capital of France is", "raw": True}


def test_it_answers_whole_and_split_and_ps_tells_which(tmp_path, smol_gguf):
    with Server(tmp_path, WHERRY_BACKEND="cuda") as server:
        model = server.create(smol_gguf, parameters={"temperature": 0, "num_predict": 1})
        assert server.generate(model, **QUESTION)["response"] == " Paris"
        shown = server.loaded()[model]
        assert shown["size"] == shown["size_vram"] > smol_gguf.stat().st_size
        assert b"100% GPU" in server.cli("ps").stdout and "30 layers on " in server.log

        split = server.generate(model, **QUESTION, options={"num_gpu": 1})
        assert split["response"] == " Paris" and "warnings" not in split
        shown = server.loaded()[model]
        gpu = round(100 * shown["size_vram"] / shown["size"])
        assert 0 < gpu < 100 and f"{100 - gpu}%/{gpu}% CPU/GPU" in server.cli("ps").stdout.decode()

        other = server.create(model, system="Ahoy.")
        reply = server.generate(other, "", options={"num_gpu": 0})
        assert "num_gpu was not used" in reply["warnings"][0]


def test_a_main_gpu_that_is_not_there_is_refused(tmp_path):
    with Server(tmp_path, WHERRY_BACKEND="cuda") as server:
        body = {"model": server.scripted("a"), "prompt": "x", "options": {"main_gpu": 99}}
        assert "main_gpu cannot be 99" in server.refusal("/api/generate", **body)
