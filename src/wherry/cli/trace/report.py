"""A trace as text: its prompt, its waterfall and its kernels."""

import json
from collections.abc import Iterator

from wherry.cli.client import Json
from wherry.cli.terminal import relative_time, table
from wherry.system.logs import one_line
from wherry.units import format_duration

_BAR = 40


def sections(trace: Json, reply: str) -> Iterator[str]:
    if prompt := trace.get("prompt"):
        yield f"Prompt\n{prompt['text']}"
        pieces = (f"{id}:{json.dumps(text, ensure_ascii=False)}" for id, text in prompt["tokens"])
        yield f"Its {len(prompt['tokens'])} tokens\n{' '.join(pieces)}"
    if reply:
        yield f"Reply\n{reply}"
    total = trace["total_duration"]
    title = f"{trace['method']} {trace['path']} {trace['model']}".rstrip()
    rows = list(_waterfall(trace["phases"], 0, max(1, total), ""))
    outcome = trace["status"] or "under way"
    lines = [f"{title}: {outcome} in {format_duration(total)}, trace {trace['id']}"]
    if first := trace["first_token_duration"]:
        rate = f", and then {rate} tokens a second" if (rate := trace["tokens_per_second"]) else ""
        lines.append(f"The first token came after {format_duration(first)}{rate}.")
    lines += [f"It failed: {trace['cause']}"] if "cause" in trace else []
    lines += [f"Warning: {warning}" for warning in trace.get("warnings", ())]
    yield "\n".join([*map(one_line, lines), table(rows)])
    for phase in trace["phases"]:
        if kernels := phase["facts"].get("kernels"):
            yield f"Kernels of {phase['name']}\n{_kernel_table(kernels)}"


def listing(traces: list[Json]) -> str:
    rows: list[tuple[object, ...]] = [
        ("ID", "WHEN", "MODEL", "STATUS", "IN", "CACHED", "OUT", "FIRST", "TOKENS/S", "TOTAL", "")
    ]
    for trace in traces:
        first, cut = trace["first_token_duration"], trace["truncated_tokens"]
        rows.append(
            (
                *(trace["id"], relative_time(trace["created_at"]), trace["model"] or "-"),
                trace["status"] or "running",
                *(trace[f"{kind}_tokens"] for kind in ("prompt", "cached", "output")),
                format_duration(first) if first else "-",
                trace["tokens_per_second"] or "-",
                format_duration(trace["total_duration"]),
                trace.get("cause") or (f"{cut} tokens were cut" if cut else ""),
            )
        )
    return table(rows)


def _waterfall(
    phases: list[Json], start: int, total: int, indent: str
) -> Iterator[tuple[str, ...]]:
    for phase in phases:
        duration, left = phase["duration"], min(_BAR - 1, _BAR * start // total)
        length = round(_BAR * (start + duration) / total) - left
        bar = " " * left + (
            ("▒" if indent else "█") * length if duration * _BAR * 2 > total else "▏"
        )
        time, share = format_duration(duration).rjust(8), f"{duration / total:4.0%}"
        yield indent + phase["name"], f"{time} {share}", bar.ljust(_BAR), _facts(phase["facts"])
        yield from _waterfall(phase["children"], start, total, indent + "  ")
        start += duration


def _facts(facts: Json) -> str:
    if not facts.get("steps", {}).get("count"):
        return ""
    sizes = sorted(map(int, facts["batch_sizes"]))
    batch = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
    parts = [f"tokens {facts['tokens']}", f"steps {facts['steps']['count']}", f"batch {batch}"]
    parts += [
        f"{name.split('_')[0]} {facts[name]}"
        for name in ("cached_tokens", "preemptions")
        if facts.get(name)
    ]
    if facts.get("draft_tokens"):
        parts.append(f"{facts['accepted_tokens']} of {facts['draft_tokens']} draft tokens accepted")
    return ", ".join(parts)


def _kernel_table(kernels: Json) -> str:
    total = max(1, sum(use["duration"] for use in kernels.values()))
    rows: list[tuple[object, ...]] = [("KERNEL", "CALLS", "TIME", "SHARE", "GB/S", "GOP/S")]
    for name, use in sorted(kernels.items(), key=lambda item: -item[1]["duration"]):
        duration = max(1, use["duration"])
        rates = (
            f"{use[kind] / duration:.1f}" if use[kind] else "-" for kind in ("bytes", "operations")
        )
        rows.append(
            (name, use["calls"], format_duration(duration), f"{duration / total:.0%}", *rates)
        )
    return table(rows)
