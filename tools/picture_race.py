"""Times a new picture to its first token on Ollama's API, in alternating rounds.

Each entrant is NAME=COMMAND, where the command starts a server that reads OLLAMA_HOST.
"""

import argparse
import io
import os
import shlex
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import ollama
from PIL import Image


def start(command: str, stack: ExitStack) -> ollama.Client:
    """Starts a server with a store of its own, on a free port."""
    home = stack.enter_context(tempfile.TemporaryDirectory())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    own = {"HOME": home, "OLLAMA_HOST": host, "OLLAMA_MODELS": f"{home}/models"}
    environment = os.environ | own | {"OLLAMA_NO_CLOUD": "1"}
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(shlex.split(command), env=environment, stdout=quiet, stderr=quiet)
    stack.callback(process.wait)
    stack.callback(process.terminate)
    client = ollama.Client(host, timeout=900, trust_env=False)
    while process.poll() is None:
        with suppress(ConnectionError):
            client.list()
            return client
        time.sleep(0.1)
    raise SystemExit(f"{command} ended at once; run it alone to see why")


def _picture(size: list[int], seed: int) -> bytes:
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    Image.fromarray(coarse).resize((size[0], size[1])).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def _first_token(client: ollama.Client, picture: bytes) -> tuple[float, int]:
    began = time.perf_counter()
    reply = client.generate("race", "What is this?", images=[picture], options={"num_predict": 1})
    return time.perf_counter() - began, reply.prompt_eval_count or 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("projector", type=Path)
    parser.add_argument("entrants", nargs="+")
    parser.add_argument("--size", type=int, nargs=2, default=[1024, 768])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        entrants = (entrant.partition("=") for entrant in arguments.entrants)
        clients = {name: start(command, stack) for name, _, command in entrants}
        for client in clients.values():
            files = {"model.gguf": arguments.model, "mmproj.gguf": arguments.projector}
            client.create("race", files={n: client.create_blob(path) for n, path in files.items()})
        # The first round loads the model and its tower, and is not counted.
        rounds = [
            {name: _first_token(c, _picture(arguments.size, seed)) for name, c in clients.items()}
            for seed in range(arguments.rounds + 1)
        ][1:]
    for name in clients:
        seconds = statistics.median(each[name][0] for each in rounds)
        print(f"{name:12}{seconds:8.2f} s{rounds[0][name][1]:8} tokens")


if __name__ == "__main__":
    main()
