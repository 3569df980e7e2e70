"""Times what agents do, through the Ollama API of running servers, in alternating rounds."""

import argparse
import inspect
import random
import statistics
import textwrap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx

Json = dict[str, Any]
_GREEDY = {"temperature": 0, "repeat_penalty": 1, "num_ctx": 4096}
# Real code, for files that a tool returns or that the model rewrites.
_CODE = inspect.getsource(statistics) + inspect.getsource(textwrap)
_FILE = '''def load_scores(path):
    """Read one name and one score from each line of a file."""
    scores = {}
    with open(path, encoding="utf-8") as source:
        for number, line in enumerate(source, start=1):
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            name, _, value = line.partition(",")
            try:
                scores[name.strip()] = float(value)
            except ValueError:
                raise SystemExit(f"line {number} of {path} has no score")
    return scores


def best_players(scores, count=3):
    """The names with the highest scores, best first."""
    ranked = sorted(scores.items(), key=lambda item: item[1], reverse=True)
    return [name for name, _ in ranked[:count]]


def print_report(path):
    scores = load_scores(path)
    average = sum(scores.values()) / len(scores)
    print(f"{len(scores)} players, with an average of {average:.1f}")
    for place, name in enumerate(best_players(scores), start=1):
        print(f"{place}. {name}: {scores[name]:.1f}")
'''
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "born": {"type": "integer"},
        "works": {"type": "array", "items": {"type": "string"}, "minItems": 20},
    },
    "required": ["name", "born", "works"],
}


class Server:
    def __init__(self, url: str, model: str) -> None:
        self._http, self._model = httpx.Client(base_url=url, timeout=None, trust_env=False), model

    def chat(self, messages: list[Json], options: Json, **fields: object) -> Json:
        body = {"model": self._model, "messages": messages, "stream": False, **fields}
        reply = self._http.post("/api/chat", json=body | {"options": _GREEDY | options})
        return dict(reply.raise_for_status().json())


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _excerpt(chance: random.Random, length: int) -> str:
    start = chance.randrange(len(_CODE) - length)
    return _CODE[start : start + length]


def conversations(server: Server, round: int) -> float:
    """Four at once, of four turns each, with one system prompt. Gives the seconds for all."""
    rules = f"You are coding agent {time.time_ns()}. The project's notes:\n"
    system = {"role": "system", "content": rules + _excerpt(random.Random(round), 2400)}

    def converse(number: int) -> None:
        chance, messages = random.Random(f"{round} {number}"), [system]
        for _ in range(4):
            found = f"read_file gave:\n{_excerpt(chance, 400)}\nExplain it in detail."
            messages.append(_user(found))
            messages.append(server.chat(messages, {"num_predict": 32})["message"])

    start = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, range(4)))
    return time.perf_counter() - start


def seconds_a_token(
    server: Server, text: str, options: Json, round: int, **fields: object
) -> float:
    reply = server.chat([_user(text)], options | {"seed": round}, **fields)
    return float(reply["eval_duration"] / 1e9 / (reply["eval_count"] - 1))


def _cases(servers: list[Server]) -> dict[str, list[Callable[[int], float]]]:
    """In each, the first is ours and the second is what it is compared with."""
    ours, off = partial(seconds_a_token, servers[0]), {"draft_num_predict": 0}
    rewrite = (
        f"```python\n{_FILE}```\nRename the variable `scores` to `results`. Give the whole file."
    )
    story = "Write a long story about a ferryman."
    free, short = {"temperature": 1, "repeat_penalty": 1.1, "num_predict": 96}, {"num_predict": 96}
    code = "Write a Python class for an LRU cache, with docstrings."
    person = "Describe Mozart as JSON on one line, with name, born, and a list of 30 works."
    return {
        "conversations": [partial(conversations, server) for server in servers],
        "rewrite": [partial(ours, rewrite, {"num_predict": 300} | more) for more in ({}, off)],
        "story": [partial(ours, story, free | more) for more in ({}, off)],
        "prose": [partial(ours, story, short | more) for more in ({}, off)],
        "code": [partial(ours, code, short | more) for more in ({}, off)],
        "schema": [partial(ours, person, short | off, format=form) for form in (_PERSON, None)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name that each server has")
    parser.add_argument("urls", nargs="+", help="wherry's, and for the conversations a peer's")
    parser.add_argument("--cases", default="conversations,rewrite,story,prose,code,schema")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    servers = [Server(url, given.model) for url in given.urls]
    for server in servers:
        server.chat([_user("Hello")], {"num_predict": 2})
    for name in given.cases.split(","):
        rounds = [[run(n) for run in _cases(servers)[name]] for n in range(given.rounds)]
        seconds = ", ".join(f"{statistics.median(each):.4g}" for each in zip(*rounds, strict=True))
        ratios = sorted(round(each[-1] / each[0], 3) for each in rounds)
        print(
            f"{name}: {seconds} s; {statistics.median(ratios):.3f} times as fast, of {ratios}",
            flush=True,
        )


if __name__ == "__main__":
    main()
