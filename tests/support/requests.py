"""Requests that do not end by themselves, and the processes that answer them."""

import json
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

ENDLESS = {"options": {"num_predict": 10**9}, "shift": True}


@contextmanager
def abandoned(server, model, stream=True, prompt="x"):
    """An endless request, whose client leaves at the end of the block."""
    body = json.dumps({"model": model, "prompt": prompt, "stream": stream} | ENDLESS)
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
