"""The commands of docs/cluster.md, on two hosts."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from secrets import token_hex

import pytest

from support.ggufs import random_llama
from support.hosts import two_hosts
from support.replicas import a_stream_on_each, ask, replicas
from support.server import wait_until

# Both hosts see all of this machine's cores and memory.
SMALL = ("--num-cpus", "1", "--object-store-memory", "200000000")


def join(host, head):
    host.ray_start("--address", f"{head.address}:6379", *SMALL)


def start(head, other):
    head.ray_start("--head", "--port", "6379", *SMALL)
    join(other, head)


def number_on(host, server, model):
    (number,) = (n for n, entry in replicas(server, model).items() if entry["node"] == host.name)
    return number


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as both:
        yield both


def test_weights_cross_a_slow_cable_beside_a_stream(hosts, tmp_path):
    near, far = hosts
    start(head=far, other=near)
    near.slow_to("20mbit")
    with near.serve("--ray", "auto") as server, ThreadPoolExecutor() as pool:
        endless = server.scripted("a", loops=True)
        # Its transfer outlasts the silence after which a replica is given up.
        large = server.create(random_llama(tmp_path / "large.gguf", width=2048))
        with a_stream_on_each(server, endless) as streams:
            stream = streams[number_on(far, server, endless)]
            loading = pool.submit(server.ok, "/api/generate", model=large)
            while not loading.done():
                assert next(stream)["response"] == "a"
        assert loading.result()["done_reason"] == "load"
        assert {entry["node"] for entry in replicas(server, large).values()} == {"near", "far"}
        copies = {path.read_bytes() for path in far.home.glob("cache/**/blobs/*")}
        assert (tmp_path / "large.gguf").read_bytes() in copies
        assert "was lost" not in server.log


def test_a_short_outage_loses_no_token(hosts):
    near, far = hosts
    start(head=near, other=far)
    with near.serve("--ray", "auto") as server:
        model = server.scripted(*"abcdefg", loops=True)
        with a_stream_on_each(server, model) as streams:
            number = number_on(far, server, model)
            far.plug(False)
            time.sleep(8)
            far.plug(True)
            count = replicas(server, model)[number]["output_tokens"] + 100
            said = [part["response"] for part in islice(streams[number], count)]
        assert said == list(islice(cycle("abcdefg"), count))


def test_a_long_outage_costs_only_the_requests_behind_it(hosts):
    near, far = hosts
    start(head=near, other=far)
    with near.serve("--ray", "auto") as server:
        model = server.scripted("a", loops=True)
        with a_stream_on_each(server, model) as streams:
            lost = number_on(far, server, model)
            far.plug(False)
            assert f"replica {lost} was lost" in list(streams[lost])[-1]["error"]
        far.plug(True)
        wait_until(lambda: ask(server, model, token_hex(4)) == lost, 120)

        far.plug(False)
        assert {ask(server, model, prompt) for prompt in "yz12"} == {1 - lost}
        wait_until(lambda: "marked dead" in server.log, 120)
        assert far.runs("raylet")
        far.plug(True)
        wait_until(lambda: not far.runs("raylet"))
        join(far, near)
        wait_until(lambda: ask(server, model, token_hex(4)) == lost)
