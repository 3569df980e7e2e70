"""The real server and the real command line, on an adapter."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import wgpu

import wherry
from wherry.backends.devices import FreeMemory
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.loading import load_graph
from wherry.backends.placement import LoadOptions
from wherry.backends.wgpu import self_check
from wherry.backends.wgpu.device import Device

from support.adapters import adapter
from support.ggufs import random_llama
from support.server import Server, is_gone, run_cli, wait_until
from support.stepping import engine_config, graph_of

AS_A_GPU = [sys.executable, "-P", str(Path(__file__).parents[1] / "support/as_a_gpu.py")]


@pytest.mark.downloads
def test_smollm2_answers_as_on_the_cpu_and_ps_tells_where(tmp_path, built):
    path, question = built("HuggingFaceTB/SmolLM2-135M-Instruct", "F16"), "The capital of France is"
    with Server(tmp_path, WHERRY_BACKEND="wgpu") as server:
        model, replies = server.create(path), {}
        for layers in (-1, 0, 10):
            options = {"temperature": 0, "num_predict": 4, "num_gpu": layers}
            replies[layers] = server.generate(
                model, question, raw=True, options=options, logprobs=True
            )
            shown, listed = server.loaded()[model], server.cli("ps").stdout
            assert "warnings" not in replies[layers]
            assert {0: b"100% CPU", -1: b"100% GPU", 10: b"CPU/GPU"}[layers] in listed
            if layers < 0:
                assert shown["size"] == shown["size_vram"] > path.stat().st_size
                assert f"30 layers on {adapter().name}" in server.log
    wanted = replies.pop(0)
    for reply in replies.values():
        assert reply["response"] == wanted["response"] and "Paris" in reply["response"]
        assert [entry["logprob"] for entry in reply["logprobs"]] == pytest.approx(
            [entry["logprob"] for entry in wanted["logprobs"]], abs=0.01
        )


@pytest.mark.downloads
def test_a_prefix_comes_back_from_the_disk_and_traces_and_plans_know_the_device(tmp_path):
    settings = {"WHERRY_DISK_CACHE": "1GB", "WHERRY_CACHE": str(tmp_path / "cache")}
    with Server(tmp_path, WHERRY_BACKEND="wgpu", WHERRY_KV_CACHE_TYPE="q8_0", **settings) as server:
        body = {"model": server.create(random_llama(tmp_path / "m.gguf")), "prompt": "abcdefg" * 10}
        body |= {"raw": True, "logprobs": True, "stream": False}
        body["options"] = {"num_predict": 2, "temperature": 0}
        first = server.ok("/api/generate", keep_alive=0, **body)
        wait_until(lambda: not server.loaded())
        reply = server.http.post("/api/generate", json=body, headers={"X-Wherry-Trace": "kernels"})
        trace = server.http.get(f"/api/traces/{reply.headers['X-Request-Id']}").json()
        planned = server.cli("plan", body["model"]).stdout.decode()
    again = reply.json()
    assert again["prompt_eval_cached_count"] == 64
    assert [entry["logprob"] for entry in again["logprobs"]] == pytest.approx(
        [entry["logprob"] for entry in first["logprobs"]], abs=0.02
    )
    (decode,) = (phase for phase in trace["phases"] if phase["name"] == "decode")
    matvec = decode["facts"]["kernels"]["wgpu_matvec_Q8_0"]
    assert trace["devices"] == ["wgpu:0"] and matvec["calls"] == 9 and matvec["duration"] > 0
    assert "wgpu:0" in planned and "Expect at most" in planned


@pytest.mark.downloads
@pytest.mark.parametrize("moment", ["in a reply", "in the load"])
def test_a_lost_device_is_named_and_the_model_goes_on_on_the_cpu(moment, tmp_path):
    """wgpu aborts the process when its device is lost."""
    with Server(tmp_path, AS_A_GPU, WHERRY_BACKEND="", WHERRY_CACHE=str(tmp_path / "c")) as server:
        model, (runner,) = server.scripted("a", loops=True), wait_until(lambda: server.runners)
        options = {"num_predict": 900 if moment == "in a reply" else 2}
        body = {"model": model, "prompt": "x", "options": options}
        if moment == "in the load":
            with ThreadPoolExecutor() as pool:
                asked = pool.submit(server.generate, **body)
                wait_until(lambda: any("wgpu" in m.path for m in runner.memory_maps()))
                runner.send_signal(signal.SIGABRT)
                reply = asked.result()
        else:
            with server.http.stream("POST", "/api/generate", json=body) as response:
                next(lines := response.iter_lines())
                assert server.loaded()[model]["size_vram"]
                runner.send_signal(signal.SIGABRT)
                assert f"as the {adapter().name} was lost" in [*lines][-1]
            wait_until(lambda: is_gone(runner))
            reply = server.generate(model, options={"num_predict": 2})
        assert reply["response"] == "aa" and "since it was lost" in reply["warnings"][0]
        assert not server.loaded()[model]["size_vram"]


def test_the_library_is_told_of_a_lost_device(tmp_path, monkeypatch):
    def lost(*_):
        raise RuntimeError("Could not map buffer")

    monkeypatch.setenv("WHERRY_BACKEND", "wgpu")
    with wherry.load(random_llama(tmp_path / "m.gguf")) as model:
        with monkeypatch.context() as patch:
            patch.setattr(Device, "collect", lost)
            with pytest.raises(wherry.WherryError, match="internal error"):
                model.generate("x", raw=True).result()
            patch.setattr(Device, "read", lost)
            with pytest.raises(wherry.WherryError, match="the GPU was lost"):
                model.generate("x", raw=True).result()
        assert model.generate("x", raw=True, options={"num_predict": 1}).result().output_tokens


@pytest.mark.parametrize("fault", ["self-check", "ran out of memory", "failed at load"])
def test_a_fault_at_load_leaves_the_model_on_the_cpu_unless_the_gpu_is_required(
    fault, tmp_path, monkeypatch
):
    def failing(*_):
        is_full = fault == "ran out of memory"
        raise (wgpu.GPUOutOfMemoryError if is_full else wgpu.GPUValidationError)("no")

    if fault == "self-check":
        monkeypatch.setattr(self_check, "_TOLERANCE", 0)
    else:
        monkeypatch.setattr(Device, "empty", failing)
    graph, config = (
        graph_of(random_llama(tmp_path / "m.gguf")),
        engine_config(cache_folder=tmp_path),
    )

    def load(backend):
        gpu = msgspec.structs.replace(adapter(), is_required=bool(backend))
        asked = MemoryEstimate.of(graph, config), FreeMemory(1 << 32, (gpu,)), LoadOptions(), "m"
        return load_graph(graph, *asked, engine_config(cache_folder=tmp_path, backend=backend))

    (loaded := load(None)).close()
    assert not loaded.placement.gpu_layers and fault in loaded.placement.notes[0]
    with pytest.raises(wherry.WherryError, match=f"WHERRY_BACKEND is wgpu, but .*{fault}"):
        load("wgpu")


@pytest.mark.downloads
def test_the_report(tmp_path):
    done = run_cli("report", env={"WHERRY_BACKEND": "wgpu", "WHERRY_CACHE": str(tmp_path)})
    text = done.stdout.decode()
    assert not done.returncode and adapter().name in text and str(tmp_path) not in text
    for part in (
        "instruction sets",
        "Q4_K passed",
        "Q4_K on it",
        "Q4_K on the CPU",
        "wgpu:0 reads",
    ):
        assert part in text
