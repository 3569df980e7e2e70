"""A trace in the JSON format of trace events, which Perfetto opens."""

from collections.abc import Iterator

from wherry.cli.client import Json

_PHASES, _KERNELS = 1, 2


def perfetto_events(trace: Json) -> Json:
    facts = {key: value for key, value in trace.items() if key not in ("phases", "prompt")}
    whole = {
        "name": trace["path"],
        "duration": trace["total_duration"],
        "children": trace["phases"],
    }
    names = {_PHASES: "phases", _KERNELS: "kernels, summed by phase"}
    events = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
        for track, name in names.items()
    ]
    return {"traceEvents": [*events, *_events([whole | {"facts": facts}], 0, _PHASES)]}


def _events(phases: list[Json], start: int, track: int) -> Iterator[Json]:
    for phase in phases:
        facts, duration = dict(phase["facts"]), phase["duration"]
        kernels = [
            {"name": name, "duration": use["duration"], "children": [], "facts": use}
            for name, use in facts.pop("kernels", {}).items()
        ]
        # Whole microseconds, so that rounding never makes a child outlast its parent.
        times = {"ts": start // 1000, "dur": (start + duration) // 1000 - start // 1000}
        yield {"ph": "X", "name": phase["name"], "pid": 1, "tid": track, **times, "args": facts}
        yield from _events(phase["children"], start, track)
        yield from _events(kernels, start, _KERNELS)
        start += duration
