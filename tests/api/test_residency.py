import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from select import select
from urllib.parse import urlsplit

import psutil
import pytest

from support.server import Server, wait_until

ENDLESS = {"num_predict": 10**9}


@contextmanager
def abandoned(server, model, stream=True, prompt="x"):
    """An endless request, whose client leaves at the end of the block."""
    body = json.dumps({"model": model, "prompt": prompt, "stream": stream, "options": ENDLESS})
    url = urlsplit(server.url)
    with socket.create_connection((url.hostname, url.port)) as connection:
        head = (
            f"POST /api/generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        connection.sendall((head + body).encode())
        yield connection


def pids(server):
    """Of the processes that hold a model, and not of the one that waits for the next."""
    return {p.pid for p in server.runners if any("/blobs/" in m.path for m in p.memory_maps())}


@pytest.fixture
def own_server(tmp_path):
    with Server(tmp_path / "server") as running:
        yield running


def test_models_that_share_weights_share_a_runner_that_num_ctx_never_reloads(own_server):
    server = own_server
    first = server.scripted("a")
    second = server.create(first, system="Ahoy.")
    server.generate(first)
    before = pids(server)
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(
            lambda n: server.generate(second, options={"num_ctx": 2048 << n % 2}), range(30)
        )
        assert {reply["response"] for reply in replies} == {"a"}
    assert pids(server) == before and len(before) == 1 and set(server.loaded()) == {first, second}
    server.generate(first, "", keep_alive=0)
    assert set(server.loaded()) == {second} and pids(server) == before
    server.http.request("DELETE", "/api/delete", json={"model": second})
    wait_until(lambda: not psutil.pid_exists(*before))


def test_num_thread_applies_at_load_and_is_never_ignored_in_silence(own_server):
    first = own_server.scripted("a")
    for threads in (1, 3):
        assert "warnings" not in own_server.generate(first, options={"num_thread": threads})
        assert f"{threads} threads" in own_server.log
    reply = own_server.generate(own_server.create(first, system="x"), options={"num_thread": 2})
    assert "num_thread was not used" in reply["warnings"][0]


@pytest.fixture(scope="module")
def small_server(tmp_path_factory):
    """It has room for one model, which answers one request at a time."""
    settings = {"WHERRY_MEMORY": "300MB", "WHERRY_NUM_PARALLEL": "1", "WHERRY_MAX_QUEUE": "3"}
    with Server(tmp_path_factory.mktemp("small"), **settings) as running:
        yield running


def test_a_model_too_big_is_refused_and_evicts_nothing(small_server, smol_gguf):
    small = small_server.scripted("a")
    small_server.generate(small)
    message = small_server.refusal(
        "/api/generate", 507, model=small_server.create(smol_gguf), prompt="x"
    )
    assert "needs" in message and "only 300 MB is available" in message
    assert set(small_server.loaded()) == {small}


def test_a_load_is_served_while_the_model_it_evicts_keeps_getting_work(small_server):
    server, stop = small_server, threading.Event()
    busy, other = server.scripted("a", loops=True), server.scripted("b")

    def keep_asking():
        replies = []
        while not stop.is_set():
            replies.append(server.generate(busy, options={"num_predict": 50})["response"])
        return set(replies)

    with ThreadPoolExecutor(2) as pool:
        askers = [pool.submit(keep_asking) for _ in range(2)]
        try:
            wait_until(lambda: busy in server.loaded())
            assert server.generate(other)["response"] == "b"
            wait_until(lambda: list(server.loaded()) == [busy])
        finally:
            stop.set()
        assert [asker.result() for asker in askers] == [{"a" * 50}] * 2


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_and_clients_that_leave_free_it(small_server, stream):
    server = small_server
    model = server.scripted("a", loops=True)
    server.generate(model, "")

    def status():
        response = server.post("/api/tokenize", model=model, text="x")
        assert response.status_code == 200 or response.headers["Retry-After"]
        return response.status_code

    with ExitStack() as clients:
        prompts = ["x", "x" * 4000, "x", "x", "x"]
        sockets = [clients.enter_context(abandoned(server, model, stream, p)) for p in prompts]
        # One runs and three wait, so the fifth to arrive is refused.
        wait_until(
            lambda: any(
                s.recv(12, socket.MSG_PEEK).endswith(b"503") for s in select(sockets, [], [], 0)[0]
            )
        )
        assert status() == 503
    wait_until(lambda: status() == 200)
    # With one request at a time, this is answered only if all of those were cancelled.
    assert server.generate(model, options={"num_predict": 2})["response"] == "aa"


def test_the_model_that_would_expire_first_is_evicted(tmp_path):
    with Server(tmp_path, WHERRY_MAX_LOADED_MODELS="2") as server:
        kept, evicted, new = (server.scripted(text) for text in "abc")
        for model, keep_alive in ((kept, "-1"), (evicted, "1h"), (new, None)):
            server.generate(model, keep_alive=keep_alive)
        assert set(server.loaded()) == {kept, new}


def test_a_runner_that_dies_costs_only_its_open_requests(own_server):
    model = own_server.scripted("a", loops=True)
    with own_server.http.stream(
        "POST", "/api/generate", json={"model": model, "prompt": "x", "options": ENDLESS}
    ) as response:
        lines = response.iter_lines()
        next(lines)
        psutil.Process(*pids(own_server)).kill()
        assert "ended unexpectedly" in json.loads(list(lines)[-1])["error"]
    assert own_server.generate(model, options={"num_predict": 2})["response"] == "aa"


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


def test_requests_that_outlast_a_stopping_server_are_told_so(own_server):
    body = {"model": own_server.scripted("a", loops=True), "prompt": "x", "options": ENDLESS}
    with ThreadPoolExecutor() as pool:
        streamed = pool.submit(own_server.lines, "/api/generate", **body)
        whole = pool.submit(own_server.refusal, "/api/generate", 503, stream=False, **body)
        wait_until(lambda: any(m["running"] == 2 for m in own_server.loaded().values()))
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

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert runners and wait_until(lambda: all(map(is_gone, runners)))
