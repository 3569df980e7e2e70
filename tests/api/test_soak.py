import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil

from support.requests import abandoned, pids
from support.server import wait_until

CLIENTS = 256
REQUESTS = int(os.environ.get("SOAK_REQUESTS", 1000))


def test_a_crowd_that_cancels_at_random_loses_no_reply_and_leaks_nothing(own_server):
    server, model = own_server, own_server.scripted("a", loops=True)
    # The cache then stays as small as the other memory's noise.
    prompts = [f"{number} " * (1 + number % 9) for number in range(100)]

    def ask(seed):
        chance = random.Random(seed)
        prompt, count = chance.choice(prompts), chance.randint(1, 8)
        if chance.random() < 0.25:
            is_streamed = chance.random() < 0.5
            with abandoned(server, model, is_streamed, prompt) as connection:
                if is_streamed and chance.random() < 0.5:
                    assert connection.recv(100).startswith(b"HTTP/1.1 200")
            return
        body = {"model": model, "prompt": prompt, "options": {"num_predict": count}}
        # A pool that threads share can close a socket that another of them is reading.
        with closing(HTTPConnection(urlsplit(server.url).netloc, timeout=120)) as client:
            client.request("POST", "/api/generate", json.dumps(body | {"stream": False}))
            assert json.load(client.getresponse())["response"] == "a" * count

    def is_idle():
        (loaded,) = server.loaded().values()
        held = loaded["pages"]["requests"] or loaded["pages"]["shared"]
        return not (loaded["running"] or loaded["waiting"] or held)

    def open_descriptors():
        return sum(process.num_fds() for process in processes)

    def after(seeds):
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(ask, seeds))
        wait_until(is_idle)
        wait_until(lambda: open_descriptors() <= descriptors)
        return sum(process.memory_info().rss for process in processes)

    server.generate(model, options={"num_predict": 1})
    processes = [psutil.Process(pid) for pid in (server.process.pid, *pids(server))]
    descriptors = open_descriptors()
    warm = after(range(-2 * CLIENTS, 0))
    assert after(range(REQUESTS)) < warm + 20e6
    assert "Traceback" not in server.log
