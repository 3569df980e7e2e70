"""Asks a server that has two replicas, and tells which one answered."""

import json
from contextlib import ExitStack, contextmanager

from support.requests import ENDLESS
from support.server import wait_until


def replica_of(server, response):
    return server.http.get(f"/api/traces/{response.headers['x-request-id']}").json()["replica"]


def replicas(server, model, numbers=(0, 1)):
    """On a busy machine, a report can come too late to be listed."""

    def once_all_report():
        entries = server.loaded().get(model, {}).get("replicas", ())
        found = {entry["replica"]: entry for entry in entries if "running" in entry}
        return found.keys() >= set(numbers) and found

    return wait_until(once_all_report)


def ask(server, model, prompt="x"):
    response = server.post(
        "/api/generate", model=model, prompt=prompt, stream=False, options={"num_predict": 2}
    )
    assert response.json().get("response") == "aa", response.text
    return replica_of(server, response)


@contextmanager
def a_stream_on_each(server, model):
    """By replica."""
    with ExitStack() as stack:
        streams = {}
        for prompt in "yz":
            body = {"model": model, "prompt": prompt} | ENDLESS
            response = stack.enter_context(server.http.stream("POST", "/api/generate", json=body))
            streams[replica_of(server, response)] = map(json.loads, response.iter_lines())
        assert set(streams) == {0, 1}
        yield streams
