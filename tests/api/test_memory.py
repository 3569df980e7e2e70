"""Models that share a tight budget, on real servers."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import wherry

from support.ggufs import scripted_llama
from support.requests import abandoned, pids
from support.server import Server, wait_until

LONG = {"context_length": 10**7}
# A server on a machine whose total, and whose use by other programs, are numbers in a file.
DESCRIBED = """
import os, psutil, pathlib
from wherry.system import machine
def given(): return map(int, pathlib.Path(os.environ["MACHINE"]).read_text().split())
def available():
    total, others = given()
    sizes = [child.memory_info() for child in psutil.Process().children()]
    return max(0, total - others - sum(size.rss - size.shared for size in sizes))
machine.total_memory, machine.available_memory = lambda: next(given()), available
from wherry.cli.main import main; main()
"""


def context_of(server, model):
    return server.loaded()[model]["context_length"]


def test_models_that_fit_together_stay_loaded_and_a_context_follows_what_is_free(tmp_path):
    with Server(tmp_path, WHERRY_MEMORY="360MB") as server:
        first, second = (server.scripted(text, keys=LONG) for text in "ab")
        server.generate(first)
        alone, planned = context_of(server, first), server.ok("/api/plan", model=first)
        server.generate(second)
        both = pids(server)
        for model, text in [(first, "a"), (second, "b")] * 3:
            assert server.generate(model, text * 5000)["response"] == text
        assert pids(server) == both and len(both) == 2
        beside = context_of(server, first)
        assert 2048 < beside < alone / 2
        asking = {"options": {"num_ctx": alone}}
        assert f"to the {beside} that memory" in server.generate(first, **asking)["warnings"][0]
        assert server.ok("/api/plan", model=first) == planned
        server.generate(second, "", keep_alive=0)
        wait_until(lambda: context_of(server, first) == alone)
        assert "warnings" not in server.generate(first, **asking) and pids(server) < both


def test_a_load_that_nobody_waits_for_holds_up_no_one(tmp_path):
    with Server(tmp_path, WHERRY_MEMORY="250MB") as server, ThreadPoolExecutor(1) as pool:
        loaded, other = server.scripted("a", loops=True), server.scripted("b")

        def waiting():
            lines = server.http.get("/metrics").text.splitlines()
            return sum(float(line.split()[-1]) for line in lines if "requests_waiting{" in line)

        with abandoned(server, loaded, stream=False):
            before = wait_until(lambda: server.loaded() and pids(server))
            with abandoned(server, other):
                wait_until(lambda: waiting() == 1)
                behind = pool.submit(server.generate, loaded, options={"num_predict": 2})
            assert behind.result(30)["response"] == "aa"
            assert server.generate(loaded, options={"num_predict": 2})["response"] == "aa"
        assert pids(server) == before and list(server.loaded()) == [loaded]


@pytest.fixture
def described(tmp_path):
    def set_others(megabytes):
        (tmp_path / "next").write_text(f"{2 * 10**9} {megabytes * 10**6}")
        (tmp_path / "next").replace(tmp_path / "machine")

    set_others(0)
    command = [sys.executable, "-c", DESCRIBED]
    with Server(tmp_path, command, MACHINE=str(tmp_path / "machine")) as server:
        yield server, set_others


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory otherwise")
@pytest.mark.slow
def test_cached_pages_return_to_the_system_when_other_programs_need_it(described, smol_gguf):
    server, set_others = described
    model = server.create(smol_gguf, parameters={"temperature": 0, "num_predict": 4})
    replies = [server.generate(model, f"{n} " + "word " * 900) for n in range(4)]
    runner, pages = psutil.Process(*pids(server)), server.loaded()[model]["pages"]
    held = runner.memory_info().rss
    assert pages["cached"] > 80e6
    set_others(1900)
    wait_until(lambda: runner.memory_info().rss < held - 30e6)
    assert 2048 <= context_of(server, model) < 2100
    again = server.generate(model, "3 " + "word " * 900)
    assert again["response"] == replies[3]["response"] and again["prompt_eval_cached_count"] > 900
    set_others(0)
    wait_until(lambda: context_of(server, model) == 8192)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory otherwise")
@pytest.mark.parametrize("shift", [False, True])
def test_a_reply_that_outgrows_what_is_left_meets_the_end_of_its_context(described, shift):
    server, set_others = described
    model = server.scripted("a" * 500, loops=True, keys=LONG)
    body = {
        "model": model,
        "prompt": "x" * 2500,
        "options": {"num_predict": 20_000},
        "shift": shift,
    }
    with server.http.stream("POST", "/api/generate", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        set_others(2000)
        wait_until(lambda: context_of(server, model) < 20_000)
        *_, last = map(json.loads, lines)
    assert last["done_reason"] == "length" and (last["eval_count"] == 20_000) == shift
    assert "free some memory" in last["warnings"][0]


def test_the_librarys_models_share_one_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("WHERRY_MEMORY", "360MB")
    path = scripted_llama(tmp_path / "m.gguf", ["a"], **LONG)

    def context(model):
        (warning,) = model.generate("x", options={"num_ctx": 10**7}).result().warnings
        return int(warning.split()[7])

    with wherry.load(path) as model:
        alone = context(model)
        with wherry.load(path):
            assert context(model) < alone / 2
            with pytest.raises(wherry.WherryError, match="is available"):
                wherry.load(path)
        assert context(model) == alone and model.generate("x" * 5000).result().text == "a"


@pytest.mark.parametrize("route", ["/api/generate", "/v1/completions"])
def test_an_urgent_request_takes_the_place_of_work_that_can_wait(tmp_path, route):
    with Server(tmp_path, WHERRY_NUM_PARALLEL="1") as server:
        model = server.scripted("a", loops=True, parameters={"num_predict": 2})
        body = {"model": model, "prompt": "x", "stream": False}
        with abandoned(server, model, stream=False):
            wait_until(lambda: server.loaded().get(model, {}).get("output_tokens"))
            assert '"aa"' in json.dumps(reply := server.ok(route, **body, priority=-1))
            assert "warnings" not in reply
        for wrong in ("high", 1.5, True, 2**70):
            assert "priority cannot be" in server.refusal(route, **body, priority=wrong)
