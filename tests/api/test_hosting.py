import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from select import select

import psutil
import pytest

from support.requests import abandoned, pids
from support.server import Server, wait_until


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
    settings = {"WHERRY_MEMORY": "250MB", "WHERRY_NUM_PARALLEL": "1", "WHERRY_MAX_QUEUE": "3"}
    with Server(tmp_path_factory.mktemp("small"), **settings) as running:
        yield running


def test_a_model_too_big_is_refused_and_evicts_nothing(small_server, smol_gguf):
    small = small_server.scripted("a")
    small_server.generate(small)
    message = small_server.refusal(
        "/api/generate", 507, model=small_server.create(smol_gguf), prompt="x"
    )
    assert "needs" in message and "only 250 MB is available" in message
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
        assert [chat_client.result() for chat_client in askers] == [{"a" * 50}] * 2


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
