"""Runs a benchmark from start to end."""

import json
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

from wherry.cli.bench import measure, report
from wherry.cli.bench.limits import shares_of_limits
from wherry.cli.bench.measure import Figures, Workload
from wherry.cli.bench.servers import Server
from wherry.cli.client import Json, any_server
from wherry.cli.finding import find_model
from wherry.cli.terminal import note, say
from wherry.errors import RequestError
from wherry.system.files import check_writable, write_atomically

_MOST_PARALLEL = 1024
# A server keeps only its latest.
_MOST_TRACES = 50


def workload(
    parallel: str, prompt_tokens: int, tokens: int, rounds: int, long_prompt: int
) -> Workload:
    words = [word.strip() for word in parallel.split(",")]
    if not all(word.isdecimal() and 0 < int(word) <= _MOST_PARALLEL for word in words):
        raise RequestError(f"--parallel takes numbers from 1 to {_MOST_PARALLEL}, such as 1,4,16")
    # Scaling is measured from a single request.
    return Workload(
        tuple(sorted({1, *map(int, words)})), prompt_tokens, tokens, rounds, long_prompt
    )


def bench(
    model: str,
    urls: list[str],
    api_key: str | None,
    work: Workload,
    json_path: Path | None,
    chart_path: Path | None,
) -> None:
    for path in filter(None, (json_path, chart_path)):
        check_writable(path)
    with ExitStack() as stack:
        places = [(url, name or model) for url, _, name in (u.partition("#") for u in urls)]
        if not places:
            client = stack.enter_context(any_server())
            places = [(client.address.url, find_model(client, model)[0])]
            api_key = client.key or api_key
        servers = [stack.enter_context(closing(Server(*p, api_key, work.context))) for p in places]
        results = {"model": model, "workload": asdict(work), "servers": _measured(servers, work)}
    say(report.as_text(results))
    if json_path:
        write_atomically(json_path, json.dumps(results, indent=2).encode())
    if chart_path:
        write_atomically(chart_path, report.as_svg(results).encode())


def _measured(servers: list[Server], work: Workload) -> list[Json]:
    def in_turns(title: str, run: Callable[[Server], Figures]) -> list[Figures]:
        note(title)
        rounds = [list(map(run, servers)) for _ in range(work.rounds)]
        return [measure.medians(list(figures)) for figures in zip(*rounds, strict=True)]

    note("loading")
    for server in servers:
        measure.ask(server, 0, 2)
    results: list[Json] = [
        {"label": s.label, "url": s.url, "model": s.model, "loads": []} for s in servers
    ]
    for count in work.parallel:
        found = in_turns(
            f"{count} at once", partial(measure.run_together, workload=work, count=count)
        )
        for server, result, figures in zip(servers, results, found, strict=True):
            alone = (result["loads"] or [figures])[0]["total_tokens_per_s"]
            scaling = figures["total_tokens_per_s"] / alone if alone else None
            result["loads"].append({"parallel": count, **figures, "scaling": scaling})
            # Measured now, since a machine's limits drift.
            if count == 1 and server.kind == "wherry":
                latest = server.request_ids[-min(work.rounds, _MOST_TRACES) :]
                result["limits"] = shares_of_limits(server, latest)
    if work.long_prompt:
        found = in_turns(
            "beside a long prompt", partial(measure.run_beside_long_prompt, workload=work)
        )
        for result, figures in zip(results, found, strict=True):
            result["beside_long_prompt"] = figures
    return results
