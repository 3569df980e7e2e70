"""What a load would take, from the model's header alone."""

from dataclasses import replace
from typing import Annotated

import msgspec

from wherry import machine, settings
from wherry.backends.cuda.cards import Card, usable_cards
from wherry.backends.placement import HOST, Room, Wishes, device_name, devices_of_ops, place
from wherry.graph.effort import EffortModel
from wherry.graph.memory import workspace_bytes
from wherry.messages import Json
from wherry.models import build_graph
from wherry.runner.profile import Profile
from wherry.step import Chunk
from wherry.text.context import Context
from wherry.weights.gguf_file import open_parts

# The length of the prompt, and the depth of the reply, for which effort is given.
PROMPT_TOKENS = 512


class Question(msgspec.Struct, kw_only=True):
    num_ctx: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0
    parallel: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 1
    # The free bytes of cards to plan for, in place of this machine's.
    vram: list[Annotated[int, msgspec.Meta(ge=0, le=2**50)]] | None = None


def make_plan(profile: Profile, question: Question) -> Json:
    """For the machine as it is now, with the memory that is free."""
    needs, (options, _) = profile.needs, profile.options({"num_ctx": question.num_ctx or None})
    cards, notes = usable_cards() if question.vram is None else ([], [])
    cards += (
        Card(n, "a described card", 0, 1, 0, size, size)
        for n, size in enumerate(question.vram or ())
    )
    room = Room(settings.memory_limit() or machine.available_memory(), tuple(cards))
    placement = place(needs, room, Wishes.of(options), profile.label)
    stepping = needs.host_stepping if placement.grants[HOST] else needs.card_stepping
    context = Context.of(options, profile.needs.trained_context, placement.limits.context).tokens
    each = needs.cache_bytes(context, stepping)
    in_use = min(1.0, question.parallel * each / max(1, placement.limits.cache_bytes))
    graph = build_graph(open_parts(profile.weights, profile.label))
    homes, depth = devices_of_ops(graph, placement), min(PROMPT_TOKENS, context) - 1
    outputs = placement.limits.step_outputs if graph.reads_whole_texts else question.parallel
    touched = workspace_bytes(graph, replace(placement.limits, step_outputs=outputs))
    devices = {}
    for device, use in placement.uses.items():
        effort = EffortModel(
            op for op, home in zip(graph.ops, homes, strict=True) if home == device
        )
        step = min(depth + 1, placement.limits.step_tokens)
        prompt = [effort.of([Chunk([0] * step, at, ())]) for at in range(0, depth + 1, step)]
        reply = effort.of([Chunk([0], depth, (), 1)] * question.parallel)
        devices[device_name(device)] = {
            "layers": placement.devices.count(device),
            "weights": use.weights,
            # The host's rows of output and its pages take memory only once they are used.
            "workspace": min(use.workspace, touched) if device == HOST else use.workspace,
            "cache": round(use.cache * (in_use if device == HOST else 1)),
            "runtime": placement.runtime_bytes if device == HOST else 0,
            "prompt_token": {
                "bytes": sum(part.bytes for part in prompt) // (step * len(prompt)),
                "operations": sum(part.operations for part in prompt) // (step * len(prompt)),
            },
            "decode_step": reply._asdict() | {"ops": homes.count(device)},
        }
    return {
        "model": profile.label,
        "devices": devices,
        "context": context,
        "parallel": question.parallel,
        "full_contexts": placement.limits.cache_bytes // max(1, each),
        "longest_context": placement.longest_possible,
        "trained_context": needs.trained_context,
        "warnings": [*notes, *graph.notes, *placement.notes],
    }
