"""Plans a load from the model's header alone."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Annotated

import msgspec

from wherry.backends.devices import CPU, DeviceInfo
from wherry.backends.drivers import USUAL_GPU_DRIVER, discover
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.placement import LoadOptions, Placement, devices_of_ops, place
from wherry.config import EngineConfig
from wherry.errors import ModelFileError, NoRoomError
from wherry.graph.cost import CostModel
from wherry.graph.graph import Graph
from wherry.graph.ops import Linear
from wherry.models.vision.tower import Tower
from wherry.protocol.messages import Json
from wherry.protocol.options import Options
from wherry.protocol.step import Chunk
from wherry.runner.model_files import ModelFiles, OpenedModel
from wherry.runner.model_spec import ModelSpec
from wherry.text.context import Context
from wherry.weights.formats import FloatFormat

if TYPE_CHECKING:
    from wherry.store.remote import Variant

# The length of the prompt, and the depth of the reply, for which effort is given.
PROMPT_TOKENS = 512
_PICTURE = 1024, 768
# With no context asked for, a model fits if it has this much.
_LEAST_USEFUL_CONTEXT = 4096


class PlanRequest(msgspec.Struct, kw_only=True):
    num_ctx: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0
    parallel: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 1
    # The free bytes of GPUs to plan for, in place of this machine's.
    vram: list[Annotated[int, msgspec.Meta(ge=0, le=2**50)]] | None = None


class Planner:
    """Plans for the memory that is free now, or that the host's cached pages would give up."""

    def __init__(self, config: EngineConfig, request: PlanRequest, cached_bytes: int = 0) -> None:
        self._config, self._request = config, request
        if request.vram is None:
            memory, self._notes = discover(config)
        else:
            memory, self._notes = discover(replace(config, backend=CPU))
            sizes = enumerate(request.vram)
            gpus = (DeviceInfo(USUAL_GPU_DRIVER, n, "a described GPU", s, s) for n, s in sizes)
            memory = replace(memory, gpus=tuple(gpus))
        if not config.memory:
            memory = replace(memory, host_bytes=memory.host_bytes + cached_bytes)
        self._memory = memory

    def of_spec(self, spec: ModelSpec) -> Json:
        spec.require_runnable()
        options, _ = spec.options({"num_ctx": self._request.num_ctx or None})
        return self._plan(spec.files, spec.files.open(self._config), options)

    def of_variants(self, label: str, variants: "list[Variant]") -> Json:
        """The plan for the first, and the largest that fits. Only a few headers are read."""
        files, options = ModelFiles.of(label, []), Options(num_ctx=self._request.num_ctx)

        @cache
        def planned(variant: "Variant") -> Json:
            try:
                return self._plan(files, files.open(self._config, variant.read()), options)
            except NoRoomError as error:
                return {"model": label, "fits": False, "warnings": [str(error)]}

        asked, by_size = planned(variants[0]), sorted(variants, key=lambda variant: variant.size)
        best = None
        if self._memory.gpus:
            best = _largest(by_size, lambda v: planned(v)["fits"] and planned(v)["is_all_on_gpus"])
        best = best or _largest(by_size, lambda variant: planned(variant)["fits"])
        return asked | {
            "quantization": variants[0].tag,
            "quantizations": [{"tag": variant.tag, "size": variant.size} for variant in by_size],
            "best": best.tag if best else None,
        }

    def _plan(self, files: ModelFiles, opened: OpenedModel, options: Options) -> Json:
        config, request, (file, graph, draft, notes) = self._config, self._request, opened
        estimate = MemoryEstimate.of(graph, config, draft)
        placement = place(estimate, self._memory, LoadOptions.of(options, config), files.label)
        stepping = estimate.host_stepping if placement.least_bytes[CPU] else estimate.gpu_stepping
        trained, longest = estimate.trained_context, placement.longest_context
        context = Context.of(options, trained, longest, config.context_length).tokens
        each = estimate.cache_bytes(context, stepping)
        in_use = min(request.parallel * each, placement.spare_cache_bytes)
        wanted = estimate.cache_bytes(options.num_ctx or _LEAST_USEFUL_CONTEXT, stepping)
        has_room = placement.spare_cache_bytes >= min(
            request.parallel * wanted, estimate.ample_cache_bytes
        )
        tower = None
        with suppress(ModelFileError):  # The model runs without it.
            tower = files.open_tower(file, graph)
        return {
            "model": files.label,
            "fits": has_room and not placement.capacity.pages_experts,
            "is_all_on_gpus": placement.reach == (len(placement.devices), 0),
            "devices": _devices(graph, placement, context, in_use, request.parallel),
            **(_tower(tower, placement) if tower else {}),
            "context": context,
            "parallel": request.parallel,
            "full_contexts": placement.spare_cache_bytes // max(1, each),
            "longest_context": longest,
            "trained_context": trained,
            "warnings": [*self._notes, *notes, *placement.notes],
        }


def _largest(by_size: "list[Variant]", fits: "Callable[[Variant], bool]") -> "Variant | None":
    """A search by halves, which passes over those that cannot run."""
    best = None
    while by_size:
        middle = len(by_size) // 2
        try:
            if fits(by_size[middle]):
                best, by_size = by_size[middle], by_size[middle + 1 :]
            else:
                by_size = by_size[:middle]
        except ModelFileError:
            by_size = by_size[:middle] + by_size[middle + 1 :]
    return best


def _devices(graph: Graph, placement: Placement, context: int, cache: int, parallel: int) -> Json:
    homes, depth = devices_of_ops(graph, placement), min(PROMPT_TOKENS, context) - 1
    devices = {}
    for device, use in placement.costs.items():
        own = [op for op, home in zip(graph.ops, homes, strict=True) if home == device]
        cost_model = CostModel(own)
        floats = CostModel(
            op for op in own if isinstance(op, Linear) and isinstance(op.weight.format, FloatFormat)
        )
        step = min(depth + 1, placement.capacity.step_tokens)
        rows = step * graph.reads_whole_texts
        prompt = [
            cost_model.of([Chunk([0] * step, at, (), rows)]) for at in range(0, depth + 1, step)
        ]
        reply = cost_model.of([Chunk([0], depth, (), 1)] * parallel)
        devices[device] = {
            "layers": placement.devices.count(device),
            "weights": use.weights,
            "workspace": use.workspace,
            "cache": round(use.cache_share * cache),
            "runtime": placement.runtime_bytes if device == CPU else 0,
            "prompt_token": {
                "bytes": sum(part.bytes for part in prompt) // (step * len(prompt)),
                "operations": sum(part.operations for part in prompt) // (step * len(prompt)),
                "float_operations": floats.of([Chunk([0], 0, ())]).operations,
            },
            "decode_step": reply._asdict() | {"ops": homes.count(device)},
        }
    return devices


def _tower(tower: Tower, placement: Placement) -> Json:
    """What the first picture will add, if it is of a usual size."""
    from wherry.runner.tower_runner import tower_bytes

    layout = tower.layout(_PICTURE)
    width, height = (layout.tile, layout.tile) if layout.tile else layout.sizes[-1]
    weights, workspace = tower_bytes(tower, width * height // tower.patch**2)
    tokens = sum(part for part in layout.parts if isinstance(part, int))
    sizes = {"weights": weights, "workspace": workspace}
    return {
        "tower": {"device": placement.devices[-1], **sizes, "picture": _PICTURE, "tokens": tokens}
    }
