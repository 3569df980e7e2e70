"""Says what bounds each phase that matters, and what would help."""

from collections.abc import Iterator

from wherry.cli.client import Json
from wherry.units import format_duration

# A shorter phase gets no verdict, unless the model ran in it.
_LEAST_SHARE = 0.05
# Of a limit, for a phase to count as bound by it. A quantized matmul spends about half of its
# instructions on unpacking and scaling.
_NEAR = {"bytes": 0.6, "operations": 0.3}
_CAUSES = {
    "turn": "waiting for other loads, or for a model to finish and make room",
    "spawn": "starting its process",
    "read": "reading the file; a faster disk, or a longer keep_alive, would help",
    "map": "reading the repacked weights; a faster disk, or a longer keep_alive, would help",
    "repack": "repacking the weights, which a later load is spared if WHERRY_WEIGHT_CACHE has room",
    "upload": "sending the weights to the GPU; a longer keep_alive would spare the load",
    "self-check": "checking the GPU's kernels, which only a model's first load does",
    "compile": "compiling kernels, which later loads find in the cache",
    "tokenizer": "building the tokenizer",
    "other requests": "other requests' work in the same steps",
    "sample": "sampling, with any grammar",
    "plan": "planning steps, drafting, or reading the disk cache",
}
_ALONE = {
    "queue": "it waited for a step to end, a place in the batch, or cache; see wherry ps -v",
    "template": "the chat template is slow on this conversation",
    "tokenize": "the text is long",
    "adapter": "its adapter was read, which later requests are spared",
    "pictures": "a picture's file is large",
    "tower": "the vision tower read a new picture; most models read a smaller one sooner",
    "prepare": "a template was parsed, or a grammar built",
}


def verdicts(trace: Json, limits: Json | None) -> Iterator[str]:
    for phase in trace["phases"]:
        name, duration = phase["name"], phase["duration"]
        largest = max(phase["children"], key=lambda child: child["duration"], default=None)
        if limits and phase["facts"].get("steps", {}).get("count"):
            yield f"{name} {_bound(phase['facts']['steps'], trace['devices'], limits['devices'])}"
        if duration < _LEAST_SHARE * trace["total_duration"]:
            continue
        if largest and largest["name"] in _CAUSES:
            part = f"{format_duration(largest['duration'])} of its {format_duration(duration)}"
            yield f"{name} spent {part} on {_CAUSES[largest['name']]}"
        elif name in _ALONE:
            yield f"{name} took {format_duration(duration)}: {_ALONE[name]}"
    if limits and limits["was_busy"]:
        yield "other requests were running as the limits were measured, so those are too low"


def _bound(steps: Json, devices: list[str], limits: Json) -> str:
    rates = {kind: steps[kind] / max(1, steps["duration"]) for kind in _NEAR}
    if len(devices) != 1 or devices[0] not in limits:
        where = " and ".join(devices)
        return f"ran on {where}, at {rates['bytes']:.1f} GB/s and {rates['operations']:.0f} GOP/s"
    most = {kind: limits[devices[0]][f"{kind}_per_s"] / 1e9 for kind in _NEAR}
    reading = f"{rates['bytes']:.0f} of {most['bytes']:.0f} GB/s"
    computing = f"{rates['operations']:.0f} of {most['operations']:.0f} GOP/s"
    nearness = {kind: rates[kind] / most[kind] / _NEAR[kind] for kind in _NEAR}
    if max(nearness.values()) < 1:
        return (
            f"is bound by neither memory ({reading}) nor arithmetic ({computing}): the model or "
            "the step is small, or another program had the processor"
        )
    if nearness["bytes"] >= min(nearness["operations"], 1.2):
        return f"is bound by memory bandwidth: {reading}"
    return f"is bound by arithmetic: {computing}"
