"""Requests beyond each limit, sent to a server that has little memory and processor time."""

import json
import socket
import struct
import sys
from contextlib import ExitStack

import pytest

from support.server import AGENT_TEMPLATE, WHERRY, Server, digest, user, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
# For each process, and all requests together. One that runs out of either is ended.
CAPPED = ["prlimit", "--data=1500000000", "--cpu=90", *WHERRY]
NESTED = '{"anyOf": [' * 45 + "%s" + "]}" * 45


@pytest.fixture(scope="module")
def capped(tmp_path_factory, minilm_gguf):
    with Server(tmp_path_factory.mktemp("capped"), CAPPED, WHERRY_MEMORY="1GB") as server:
        server.scripted("a", name="m", template=AGENT_TEMPLATE, parameters={"num_predict": 1})
        server.create(minilm_gguf, name="embedder")
        server.generate("m")
        server.ok("/api/embed", model="embedder", input="a")
        processes = {name: model["pid"] for name, model in server.loaded().items()}
        yield server
        assert {name: model["pid"] for name, model in server.loaded().items()} == processes
        assert "Traceback" not in server.log


def generating(**fields):
    return "/api/generate", json.dumps({"model": "m", "prompt": "x", "stream": False} | fields)


def with_values(count, prefix=""):
    return "/api/generate", prefix + '{"model": "m", "unused": [' + "{}," * count + "{}]}"


def chain(links, wrap=lambda target: target):
    definitions = {str(n): wrap({"$ref": f"#/$defs/{n + 1}"}) for n in range(links)}
    return {"$defs": definitions | {str(links): {"type": "integer"}}, "$ref": "#/$defs/0"}


def rules(count, groups=0):
    lines = (f"r{n}: {'(' * groups}r{n + 1}{')' * groups}" for n in range(count))
    return {"lark": "\n".join(["start: r0", *lines, f'r{count}: "a"'])}


def forcing(schema):
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    body = {"model": "m", "messages": [user("x")], "tools": tools, "tool_choice": "required"}
    return "/api/chat", json.dumps(body | {"truncate": True})


BEYOND = {
    "128 MB": (413, lambda: ("/api/chat", (bytes(1 << 20) for _ in range(130)))),
    "1,500,000 JSON values": (413, lambda: with_values(40_000_000)),
    "JSON values": (413, lambda: with_values(40_000_000, "\ufeff")),
    "100 deep": (400, lambda: ("/api/chat", "[" * 102 + "]" * 102)),
    "not JSON": (400, lambda: ("/api/chat", "[" * 1_000_000)),
    "10,000,000 characters": (413, lambda: generating(prompt="to be " * 2_000_000)),
    "without a break": (413, lambda: generating(prompt="1." * 4_900_000)),
    "200,000 characters": (400, lambda: generating(template="{{1}}" * 2_000_000)),
    "2,000,000 steps": (400, lambda: generating(template="{{range 1000000000}}{{end}}")),
    "length <= 1024": (400, lambda: generating(options={"stop": ["x"] * 400_000})),
    "25,000 objects": (400, lambda: generating(format=chain(50_000))),
    "the tool f": (400, lambda: forcing(chain(20_000, lambda to: {"properties": {"a": to}}))),
    "5,000 rules": (400, lambda: generating(format=rules(7000, groups=25))),
    "no text fits": (400, lambda: generating(format={"$ref": "#"})),
    "too many expressions": (400, lambda: generating(format={"regex": "((a{999}){999}){999}"})),
    "in batches": (
        413,
        lambda: ("/api/embed", json.dumps({"model": "embedder", "input": ["a"] * 1_000_000})),
    ),
}


@pytest.mark.parametrize("words", BEYOND)
def test_a_request_beyond_a_limit_is_told_which(capped, words):
    status, make = BEYOND[words]
    path, content = make()
    reply = capped.http.post(path, content=content)
    assert (reply.status_code, words in reply.text) == (status, True), reply.text
    assert len(reply.text) < 2200


@pytest.mark.parametrize(
    "make",
    [
        lambda: generating(format=chain(24_000)),
        lambda: generating(format=chain(530, lambda to: json.loads(NESTED % json.dumps(to)))),
        lambda: generating(format=rules(4990)),
        lambda: generating(unused="a, [b] {c} " * 1_000_000),
        lambda: with_values(740_000),
    ],
)
def test_a_request_just_within_a_limit_is_answered(capped, make):
    path, content = make()
    assert capped.http.post(path, content=content).status_code == 200


def test_large_bodies_count_together_and_leave_small_ones_alone(capped):
    path, large = generating(unused="a" * 60_000_000)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 128000000\r\n\r\n"
    with ExitStack() as unfinished:
        for _ in range(8):
            client = socket.create_connection(("127.0.0.1", capped.http.base_url.port))
            unfinished.enter_context(client).sendall(head.encode() + bytes(120_000_000))
        reply = capped.http.post(path, content=large)
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
        assert "together" in reply.text
        assert capped.generate("m")["done"]
    wait_until(lambda: capped.http.post(path, content=large).is_success)


def test_a_ggufs_arrays_count_together(capped):
    array = struct.pack("<IIQ", 9, 0, 1 << 22) + bytes(1 << 22)
    keys = (struct.pack("<Q", 1) + bytes([65 + n]) + array for n in range(3))
    data = b"GGUF" + struct.pack("<IQQ", 3, 0, 3) + b"".join(keys)
    assert capped.http.post(f"/api/blobs/{digest(data)}", content=data).is_success
    body = {"model": "wide", "files": {"wide.gguf": digest(data)}, "stream": False}
    assert "the limit is 8388608" in capped.refusal("/api/create", **body)
