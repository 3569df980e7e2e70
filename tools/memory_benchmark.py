"""Measures loads, tight memory and fairness, on servers that it starts itself, on Linux.

An entrant is NAME=COMMAND. The command starts a server of Ollama's API, or else it is a Python
that has llama-cpp-python, which takes part in `load` and `experts`.
"""

import argparse
import json
import os
import random
import shlex
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import ollama
import psutil

from wherry.cli.bench import measure, servers

Figures = dict[str, float]
_WORDS = ("ship", "port", "crane", "river", "cargo", "road", "stone", "light", "water", "night")
_PROMPT, _REPLY = 24, 200
# It prints the seconds from its start to the first token, and the rate of the reply's second half.
_LLAMA_CPP = """
import llama_cpp as api, os, random, sys, time
path, prompt, reply, repacks = sys.argv[1], *map(int, sys.argv[2:])
start, settings = time.perf_counter(), api.llama_model_default_params()
settings.use_extra_bufts = bool(repacks)
model = api.llama_model_load_from_file(path.encode(), settings)
sizes = api.llama_context_default_params()
sizes.n_ctx, sizes.n_threads, sizes.n_threads_batch = 2048, *[len(os.sched_getaffinity(0))] * 2
context, times = api.llama_init_from_model(model, sizes), []
for count in (prompt, *[1] * reply):
    tokens = (api.llama_token * count)(*random.sample(range(100, 40000), count))
    assert not api.llama_decode(context, api.llama_batch_get_one(tokens, count))
    api.llama_synchronize(context)
    times.append(time.perf_counter())
print(times[0] - start, reply // 2 / (times[-1] - times[-1 - reply // 2] or 1))
"""


def _text(words: int) -> str:
    return " ".join(random.choices(_WORDS, k=words))


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


class Server:
    """Its models are named by their place among the files: m0, m1 and so on."""

    def __init__(self, command: list[str], home: str, stack: ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.host = f"127.0.0.1:{probe.getsockname()[1]}"
        own = {"HOME": home, "OLLAMA_HOST": self.host, "OLLAMA_NO_CLOUD": "1"}
        self.process = stack.enter_context(
            psutil.Popen(
                command, env=os.environ | own, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
        )
        stack.callback(self.process.terminate)
        self.client = ollama.Client(host=self.host, timeout=900, trust_env=False)
        for _ in range(600):
            with suppress(ConnectionError):
                self.client.list()
                break
            time.sleep(0.1)

    def add(self, files: list[Path]) -> None:
        for number, path in enumerate(files):
            self.client.create(f"m{number}", files={"m.gguf": self.client.create_blob(path)})

    def reply(self, model: str, tokens: int) -> list[float]:
        """The seconds from the request to each token."""
        options, start = {"num_predict": tokens, "temperature": 1.0}, time.perf_counter()
        parts = self.client.generate(model, _text(_PROMPT), raw=True, stream=True, options=options)
        return [time.perf_counter() - start for _ in parts][:tokens]


@contextmanager
def _serving(command: list[str], files: list[Path], cap: list[str]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as home, ExitStack() as stack:
        with ExitStack() as importing:
            Server(command, home, importing).add(files)
        if cap:
            _forget([*files, *Path(home).rglob("sha256-*")])
        server = Server(cap + command, home, stack)
        # A server has usually been up for a while when its first request comes.
        time.sleep(3)
        yield server


def _forget(files: list[Path]) -> None:
    """Drops files from the system's cache, since pages that are there count against no cap."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _llama_cpp(command: list[str], path: Path, reply: int, repacks: bool) -> list[float]:
    arguments = map(str, (path, _PROMPT, reply, int(repacks)))
    done = subprocess.run([*command, "-c", _LLAMA_CPP, *arguments], capture_output=True, check=True)
    return list(map(float, done.stdout.split()))


def load(server: Server) -> Figures:
    """Seconds to the first token: with nothing cached, and then after an unload. MODEL."""
    first, later = server.reply("m0", 1)[0], []
    # The first unload may have a file to finish.
    for pause in (8, 2, 2):
        server.client.generate("m0", keep_alive=0)
        time.sleep(pause)
        later.append(server.reply("m0", 1)[0])
    return {"very_first_s": first, "again_s": statistics.median(later)}


def retrieval(server: Server) -> Figures:
    """Twenty times an embedding and then a chat, by turns. EMBEDDER CHAT CHAT, with --cap."""
    runners, start = set[int](), time.perf_counter()
    for turn in range(20):
        server.client.embed("m0", _text(12))
        runners |= _holding_models(server)
        messages = [{"role": "user", "content": _text(300)}]
        server.client.chat(f"m{1 + turn % 2}", messages, options={"num_predict": 8})
        runners |= _holding_models(server)
    return {"reloads": len(runners) - 3, "all_s": time.perf_counter() - start}


def _holding_models(server: Server) -> set[int]:
    found = set()
    for child in server.process.children():
        with suppress(psutil.Error):
            if "--model" in child.cmdline() or any(
                "/blobs/" in m.path for m in child.memory_maps()
            ):
                found.add(child.pid)
    return found


def query(server: Server) -> Figures:
    """Milliseconds for one line, alone and during a batch of 5,000 sentences. EMBEDDER."""

    def one() -> float:
        time.sleep(random.uniform(0.02, 0.2))
        return 1e3 * _seconds(lambda: server.client.embed("m0", _text(10)))

    alone, beside = [one() for _ in range(30)], []
    texts = [_text(random.randint(6, 24)) for _ in range(5000)]
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(_seconds, lambda: server.client.embed("m0", texts))
        while not batch.done():
            beside.append(one())
    return {
        "alone_ms": statistics.median(alone),
        "beside_ms": statistics.median(beside),
        "beside_p90_ms": sorted(beside)[len(beside) * 9 // 10],
        "longest_ms": max(beside),
        "batch_s": batch.result(),
    }


def stream(server: Server) -> Figures:
    """A prompt of 2,048 tokens beside a stream, by its time alone, and the stream's gaps. MODEL."""
    workload = measure.Workload((1,), _PROMPT, _REPLY, 1, 2048)
    client = servers.Server(server.host, "m0", None, workload.context)
    measure.ask(client, _PROMPT, 8)
    # The system's work on the files that were just written would take a core now and then.
    time.sleep(5)
    os.sync()
    time.sleep(30)
    alone = measure.ask(client, workload.long_prompt, 1)
    found: dict[str, Any] = measure.run_beside_long_prompt(client, workload)
    return {
        "prompt_slowdown": found["long_prompt_s"] / (alone.first - alone.start),
        "median_gaps": found["median_gap_s"] / found["usual_gap_s"],
        "longest_gaps": found["longest_gap_s"] / found["usual_gap_s"],
    }


def experts(server: Server) -> Figures:
    """Tokens a second in the second half of a reply. MODEL, with --cap."""
    first = server.reply("m0", 1)[0]
    while len(times := server.reply("m0", _REPLY)) < _REPLY:
        pass
    return {"very_first_s": first, "decode": _REPLY // 2 / (times[-1] - times[-1 - _REPLY // 2])}


CASES = {case.__name__: case for case in (load, retrieval, query, stream, experts)}


def run(case: str, command: list[str], files: list[Path], cap: list[str]) -> Figures:
    if "serve" in command:
        with _serving(command, files, cap) as server:
            return CASES[case](server)
    if case == "load":
        return {"again_s": min(_llama_cpp(command, files[0], 0, each)[0] for each in (True, False))}
    _forget(files)
    # Repacked weights would be private memory, which the cap does not hold.
    first, rate = _llama_cpp(cap + command, files[0], _REPLY, repacks=False)
    return {"very_first_s": first, "decode": rate}


def main() -> None:
    cases = "\n".join(f"{name}: {case.__doc__}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=cases, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("case", choices=CASES)
    parser.add_argument("files", nargs="+", type=Path, metavar="MODEL.gguf")
    parser.add_argument("--entrant", action="append", required=True, metavar="NAME=COMMAND")
    parser.add_argument(
        "--cap",
        type=shlex.split,
        default=[],
        help="what to put before a command, such as 'systemd-run --user --scope -p MemoryMax=3G'",
    )
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    commands = {
        name: shlex.split(line) for name, _, line in (e.partition("=") for e in given.entrant)
    }
    rounds: dict[str, list[Figures]] = {name: [] for name in commands}
    for _ in range(given.rounds):
        for name, command in commands.items():
            try:
                rounds[name].append(run(given.case, command, given.files, given.cap))
            except (ollama.ResponseError, subprocess.CalledProcessError) as error:
                print(f"{name} failed: {str(error)[-300:]}")
    for name, own in rounds.items():
        medians = (
            {key: round(statistics.median(r[key] for r in own), 2) for key in own[0]} if own else {}
        )
        print(name, json.dumps(medians))


if __name__ == "__main__":
    main()
