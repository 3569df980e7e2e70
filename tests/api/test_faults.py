import http.client
import itertools
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from wherry.backends.devices import FreeMemory
from wherry.backends.placement import LoadOptions
from wherry.protocol.messages import Message, Request
from wherry.runner.model_files import ModelFiles
from wherry.runner.model_runner import ModelRunner
from wherry.runner.model_spec import ModelSpec
from wherry.runner.protocol import Load
from wherry.service.reply import MAX_UNREAD_DELTAS
from wherry.text.budget import Budget

from support.ggufs import scripted_llama
from support.requests import ENDLESS, abandoned, pids
from support.server import Server, is_gone, wait_until
from support.stepping import engine_config


def running(server):
    """None if a report came too late to be listed."""
    counts = [model.get("running") for model in server.loaded().values()]
    return None if None in counts else sum(counts)


def test_a_runner_that_dies_costs_only_its_open_requests(own_server):
    model = own_server.scripted("a", loops=True)
    with own_server.http.stream(
        "POST", "/api/generate", json={"model": model, "prompt": "x", **ENDLESS}
    ) as response:
        lines = response.iter_lines()
        next(lines)
        psutil.Process(*pids(own_server)).kill()
        assert "ended unexpectedly" in json.loads(list(lines)[-1])["error"]
    assert own_server.generate(model, options={"num_predict": 2})["response"] == "aa"


@pytest.mark.slow
def test_a_stuck_runner_is_replaced_and_a_busy_or_idle_one_is_not(tmp_path):
    with Server(tmp_path, WHERRY_STALL_TIMEOUT="2s") as server:
        model = server.scripted("a", loops=True)
        server.generate(model, options={"num_predict": 1})
        (first,) = pids(server)
        with abandoned(server, model, stream=False):
            time.sleep(3)
        time.sleep(3)
        assert pids(server) == {first}
        psutil.Process(first).suspend()
        assert "no progress" in server.refusal("/api/generate", 500, model=model, prompt="x")
        assert server.generate(model, options={"num_predict": 2})["response"] == "aa"
        assert first not in pids(server)


@pytest.mark.posix
def test_requests_that_outlast_a_stopping_server_are_told_so(own_server):
    body = {"model": own_server.scripted("a", loops=True), "prompt": "x", **ENDLESS}
    with ThreadPoolExecutor() as pool:
        streamed = pool.submit(own_server.lines, "/api/generate", **body)
        whole = pool.submit(own_server.refusal, "/api/generate", 503, stream=False, **body)
        wait_until(lambda: running(own_server) == 2)
        own_server.process.terminate()
        assert "stopping" in streamed.result()[-1]["error"]
        assert "stopping" in whole.result()
    own_server.process.wait()
    assert "Traceback" not in own_server.log


@pytest.mark.parametrize("signal", ["kill", "terminate"])
def test_no_runner_outlives_the_server(own_server, signal):
    own_server.generate(own_server.scripted("a"))
    runners = own_server.runners
    getattr(own_server.process, signal)()
    own_server.process.wait()
    assert runners and wait_until(lambda: all(map(is_gone, runners)))


def test_a_client_that_stops_reading_holds_no_page_and_can_read_on(own_server):
    model, count = own_server.scripted("a" * 5000, loops=True), 3000
    body = {"model": model, "prompt": "x", "options": {"num_predict": count}}
    with own_server.http.stream("POST", "/api/generate", json=body) as response:
        wait_until(lambda: running(own_server) == 0)
        state = own_server.loaded()[model]
        assert not state["pages"]["requests"] and 0 < state["output_tokens"] < count
        replies = [json.loads(line)["response"] for line in response.iter_lines()]
    assert "".join(replies) == "a" * 5000 * count


def test_several_choices_wait_for_a_slow_reader_but_not_for_each_other(own_server):
    model, count = own_server.scripted("a" * 20_000, loops=True), 4 * MAX_UNREAD_DELTAS
    body = {"model": model, "prompt": "x", "n": 2, "max_tokens": count}
    with own_server.http.stream("POST", "/v1/completions", json=body | {"stream": True}):
        wait_until(lambda: running(own_server) == 0)
        assert 0 < own_server.loaded()[model]["output_tokens"] < 1.5 * count
    assert own_server.ok("/v1/completions", **body)["usage"]["completion_tokens"] == 2 * count


def test_a_client_that_does_not_read_on_lets_the_model_go_and_is_told_why(tmp_path):
    program = (
        "from wherry.api import backpressure; backpressure.UNREAD_SECONDS = 1; "
        "from wherry.cli.main import main; main()"
    )
    with Server(tmp_path, [sys.executable, "-c", program], WHERRY_KEEP_ALIVE="0") as server:
        with abandoned(server, server.scripted("a" * 5000, loops=True)) as connection:
            wait_until(lambda: "unloaded" in server.log)
            response = http.client.HTTPResponse(connection)
            response.begin()
            *parts, last = map(json.loads, response.read().splitlines())
        assert "none of it was read" in last["error"]
        assert set("".join(part["response"] for part in parts)) == {"a"}


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_a_model_that_goes_while_it_answers_finishes_its_reply(own_server, fate):
    model = own_server.scripted("a", loops=True)
    body = {"model": model, "prompt": "x", "options": {"num_predict": 3000}}
    with own_server.http.stream("POST", "/api/generate", json=body) as response:
        lines = response.iter_lines()
        first = next(lines)
        runner = psutil.Process(*pids(own_server))
        runner.suspend()
        if fate == "deleted":
            own_server.http.request("DELETE", "/api/delete", json={"model": model})
        else:
            own_server.scripted("b", name=model)
        runner.resume()
        assert "".join(json.loads(line)["response"] for line in (first, *lines)) == "a" * 3000
    if fate == "deleted":
        assert "not found" in own_server.refusal("/api/generate", 404, model=model, prompt="x")
    else:
        assert own_server.generate(model)["response"] == "b"


@pytest.mark.slow
def test_work_that_nobody_waits_for_is_not_prepared(tmp_path, monkeypatch):
    loop = "{% for _ in range(99999) %}{% for _ in range(15) %}{% endfor %}{% endfor %}."
    path = scripted_llama(tmp_path / "m.gguf", ["a"], **{"tokenizer.chat_template": loop})
    steps, step = itertools.count(), Budget.step
    monkeypatch.setattr(Budget, "step", lambda budget: (next(steps), step(budget)))
    spec = ModelSpec(ModelFiles.of("m", [path]), engine_config(threads=1))
    runner = ModelRunner(
        Load(spec.files, spec.config, FreeMemory(10**9), LoadOptions()), lambda _: None
    )
    events, request = [], spec.apply_defaults(Request(messages=(Message("user", "x"),)))
    steps = itertools.count()
    for handle in [runner.submit(request, events.append, "", False) for _ in range(16)]:
        handle.cancel()
    runner.close()
    assert next(steps) < 1_500_000 and not events
