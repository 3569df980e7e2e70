"""Plans a load from the model's header alone."""

from dataclasses import replace
from typing import Annotated

import msgspec

from wherry.backends.devices import CPU, DeviceInfo
from wherry.backends.drivers import USUAL_GPU_DRIVER, discover
from wherry.backends.placement import LoadOptions, Placement, devices_of_ops, place
from wherry.graph.cost import CostModel
from wherry.graph.memory import workspace_bytes
from wherry.models.vision.tower import Tower
from wherry.protocol.messages import Json
from wherry.protocol.step import Chunk
from wherry.runner.model_spec import ModelSpec
from wherry.text.context import Context

# The length of the prompt, and the depth of the reply, for which effort is given.
PROMPT_TOKENS = 512
_PICTURE = 1024, 768


class PlanRequest(msgspec.Struct, kw_only=True):
    num_ctx: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0
    parallel: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 1
    # The free bytes of GPUs to plan for, in place of this machine's.
    vram: list[Annotated[int, msgspec.Meta(ge=0, le=2**50)]] | None = None


def make_plan(spec: ModelSpec, request: PlanRequest, cached_bytes: int = 0) -> Json:
    """A plan for the memory that is free now, or that the host's cached pages would give up."""
    estimate, (options, _) = spec.estimate, spec.options({"num_ctx": request.num_ctx or None})
    config = spec.config
    if request.vram is None:
        memory, notes = discover(config)
    else:
        memory, notes = discover(replace(config, backend=CPU))
        sizes = enumerate(request.vram)
        gpus = (DeviceInfo(USUAL_GPU_DRIVER, n, "a described GPU", size, size) for n, size in sizes)
        memory = replace(memory, gpus=tuple(gpus))
    if not config.memory:
        memory = replace(memory, host_bytes=memory.host_bytes + cached_bytes)
    placement = place(estimate, memory, LoadOptions.of(options, config), spec.label)
    stepping = estimate.host_stepping if placement.least_bytes[CPU] else estimate.gpu_stepping
    context = Context.of(
        options, estimate.trained_context, placement.longest_context, config.context_length
    ).tokens
    each = estimate.cache_bytes(context, stepping)
    in_use = min(request.parallel * each, placement.spare_cache_bytes)
    file, graph, *_ = spec.files.open(config)
    homes, depth = devices_of_ops(graph, placement), min(PROMPT_TOKENS, context) - 1
    outputs = placement.capacity.step_outputs if graph.reads_whole_texts else request.parallel
    touched = workspace_bytes(graph, replace(placement.capacity, step_outputs=outputs))
    devices = {}
    for device, use in placement.costs.items():
        cost_model = CostModel(
            op for op, home in zip(graph.ops, homes, strict=True) if home == device
        )
        step = min(depth + 1, placement.capacity.step_tokens)
        rows = step * graph.reads_whole_texts
        prompt = [
            cost_model.of([Chunk([0] * step, at, (), rows)]) for at in range(0, depth + 1, step)
        ]
        reply = cost_model.of([Chunk([0], depth, (), 1)] * request.parallel)
        devices[device] = {
            "layers": placement.devices.count(device),
            "weights": use.weights,
            # The host's rows of output and its pages take memory only once they are used.
            "workspace": min(use.workspace, touched) if device == CPU else use.workspace,
            "cache": round(use.cache_share * in_use),
            "runtime": placement.runtime_bytes if device == CPU else 0,
            "prompt_token": {
                "bytes": sum(part.bytes for part in prompt) // (step * len(prompt)),
                "operations": sum(part.operations for part in prompt) // (step * len(prompt)),
            },
            "decode_step": reply._asdict() | {"ops": homes.count(device)},
        }
    return {
        "model": spec.label,
        "devices": devices,
        **(_tower(spec.files.open_tower(file, graph), placement) if spec.header.sees else {}),
        "context": context,
        "parallel": request.parallel,
        "full_contexts": placement.spare_cache_bytes // max(1, each),
        "longest_context": placement.longest_context,
        "trained_context": estimate.trained_context,
        "warnings": [*notes, *graph.notes, *placement.notes],
    }


def _tower(tower: Tower | None, placement: Placement) -> Json:
    """What the first picture will add, if it is of a usual size."""
    from wherry.runner.tower_runner import tower_bytes

    assert tower
    layout = tower.layout(_PICTURE)
    width, height = (layout.tile, layout.tile) if layout.tile else layout.sizes[-1]
    weights, workspace = tower_bytes(tower, width * height // tower.patch**2)
    tokens = sum(part for part in layout.parts if isinstance(part, int))
    sizes = {"weights": weights, "workspace": workspace}
    return {
        "tower": {"device": placement.devices[-1], **sizes, "picture": _PICTURE, "tokens": tokens}
    }
