"""Sets each GGUF file's plan beside what a request of 500 tokens then takes. It needs a server."""

import argparse
import random
import statistics
from pathlib import Path

from wherry.cli.client import Client, Json, running_server
from wherry.cli.describe import MEMORY_KINDS
from wherry.cli.importing import imported
from wherry.cli.plan import expected_rates

_CONTEXT, _PROMPT, _REPLY, _ROUNDS = 640, 500, 48, 3


def _rates(client: Client, model: str) -> tuple[float, float]:
    tokens = [random.randrange(100, 250) for _ in range(_PROMPT)]
    body = {"model": model, "prompt": tokens, "max_tokens": _REPLY, "ignore_eos": True}
    options = {"num_ctx": _CONTEXT, "draft_num_predict": 0}
    reply = client.call("POST", "/v1/completions", body | {"options": options})
    trace = client.call("GET", f"/api/traces/{reply['id']}")
    prefill = next(phase for phase in trace["phases"] if phase["name"] == "prefill")
    return _PROMPT / prefill["duration"] * 1e9, trace["tokens_per_second"]


def _check(client: Client, model: str) -> str:
    unload: Json = {"model": model, "keep_alive": 0}
    # A load that compiles its kernels holds more.
    _rates(client, model)
    client.call("POST", "/api/generate", unload)
    plan = client.call("POST", "/api/plan", {"model": model, "num_ctx": _CONTEXT})
    expected = expected_rates(plan["devices"], client.call("GET", "/api/limits")["devices"])
    rounds = [_rates(client, model)]
    (loaded,) = client.call("GET", "/api/ps")["models"]
    rounds += [_rates(client, model) for _ in range(_ROUNDS - 1)]
    client.call("POST", "/api/generate", unload)
    planned, held = plan["devices"]["cpu"], loaded["memory"]["cpu"]
    sizes = (
        f"{kind} {planned[kind] / 1e6:.0f} for {held[kind] / 1e6:.0f}" for kind in MEMORY_KINDS
    )
    memory = sum(planned[kind] for kind in MEMORY_KINDS) / loaded["size"] - 1
    measured = map(statistics.median, zip(*rounds, strict=True))
    prefill, decode = (a / b - 1 for a, b in zip(expected, measured, strict=True))
    rates = f"prefill {prefill:+.0%}, decode {decode:+.0%}"
    return f"memory {memory:+.0%} ({', '.join(sizes)} MB), {rates}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    client = running_server()
    for path in parser.parse_args().files:
        print(path.name, _check(client, model := imported(client, path)))
        client.call("DELETE", "/api/delete", {"model": model})


if __name__ == "__main__":
    main()
