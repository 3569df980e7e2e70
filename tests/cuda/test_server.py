"""The real server, with a real model."""

import pytest

from support.ggufs import random_llama
from support.server import Server, wait_until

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


@pytest.mark.parametrize("num_gpu", [-1, 1])
def test_a_prefix_comes_back_from_the_disk_and_kernels_are_timed(num_gpu, tmp_path):
    settings = {"WHERRY_DISK_CACHE": "1GB", "WHERRY_CACHE": str(tmp_path / "cache")}
    options = {"num_predict": 2, "temperature": 0, "num_gpu": num_gpu}
    with Server(tmp_path, WHERRY_BACKEND="cuda", **settings) as server:
        body = {"model": server.create(random_llama(tmp_path / "m.gguf")), "prompt": "abcdefg" * 10}
        body |= {"raw": True, "logprobs": True, "stream": False, "options": options}
        first = server.ok("/api/generate", keep_alive=0, **body)
        wait_until(lambda: not server.loaded())
        reply = server.http.post("/api/generate", json=body, headers={"X-Wherry-Trace": "kernels"})
        trace = server.http.get(f"/api/traces/{reply.headers['X-Request-Id']}").json()
    again = reply.json()
    assert again["prompt_eval_cached_count"] == 64
    assert [entry["logprob"] for entry in again["logprobs"]] == pytest.approx(
        [entry["logprob"] for entry in first["logprobs"]], abs=0.02
    )
    (decode,) = (phase for phase in trace["phases"] if phase["name"] == "decode")
    kernels = decode["facts"]["kernels"]
    on_gpu, on_host = (kernels.get(f"{side}matmul_Q8_0", {"calls": 0}) for side in ("cuda_", ""))
    assert on_gpu["duration"] > 0 and on_host["calls"] == (7 if num_gpu == 1 else 0)
