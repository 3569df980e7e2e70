"""Decides which device runs each layer, and how large the cache is. It touches no device."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile
from typing import NamedTuple

from wherry import settings
from wherry.backends.cuda.driver import DeviceInfo
from wherry.backends.estimate import CUDA_RUNTIME_BYTES, MemoryEstimate, Stepping
from wherry.errors import NoRoomError, RequestError
from wherry.graph.graph import Graph
from wherry.graph.stages import is_experts, layers_of
from wherry.protocol.options import Options
from wherry.protocol.step import Capacity
from wherry.units import format_size

# The processor's number, among those of the GPUs.
HOST = -1
# A model that cannot hold this much of its context is not worth loading.
_LEAST_CONTEXT = 2048
# A model runs whole on GPUs if this much of its context fits beside it.
_WHOLE_CONTEXT = 4096
# A GPU's memory is taken at load. A split leaves room for this much, and so does any placement
# on a GPU that can.
_USUAL_CONTEXT = 8192


@dataclass(frozen=True)
class FreeMemory:
    host_bytes: int
    gpus: tuple[DeviceInfo, ...] = ()


@dataclass(frozen=True)
class LoadOptions:
    # Each is None if the user has left it open.
    context: int | None = None
    gpu_layers: int | None = None
    main_gpu: int | None = None

    @classmethod
    def of(cls, options: Options) -> "LoadOptions":
        layers, main = (None if n < 0 else n for n in (options.num_gpu, options.main_gpu))
        return cls(options.num_ctx or settings.context_length(), layers, main)


class Use(NamedTuple):
    """The bytes that a device gives to its layers."""

    weights: int
    workspace: int
    cache: int


@dataclass(frozen=True)
class Placement:
    # For each layer.
    devices: tuple[int, ...]
    capacity: Capacity
    uses: dict[int, Use]
    notes: tuple[str, ...] = ()
    # The experts of this many of the first layers run on the processor, wherever the rest does.
    experts_on_host: int = 0
    runtime_bytes: int = 0
    # The context that there would be if the cache took all that is spare on these devices.
    longest_possible: int = 0

    @property
    def grants(self) -> dict[int, int]:
        return {device: sum(use) for device, use in self.uses.items()}

    @property
    def reach(self) -> tuple[int, int]:
        """The more of the model is on GPUs, the greater."""
        return self.gpu_layers, -self.experts_on_host

    @property
    def gpu_layers(self) -> int:
        return len(self.devices) - self.devices.count(HOST)

    @property
    def gpu_bytes(self) -> int:
        return sum(self.grants.values()) - self.grants[HOST]

    @property
    def host_bytes(self) -> int:
        return self.grants[HOST] + self.runtime_bytes


def place(
    estimate: MemoryEstimate, memory: FreeMemory, load_options: LoadOptions, label: str
) -> Placement:
    gpus = _in_order(memory.gpus, load_options.main_gpu)
    left = _experts_left(estimate, gpus, load_options)
    experts = [layer.part(of_experts=True) for layer in estimate.layers[:left]]
    estimate = estimate.without_experts(left) if left else estimate
    devices = _devices(estimate, gpus, load_options)
    stepping = estimate.host_stepping if HOST in devices else estimate.gpu_stepping
    free = {gpu.index: gpu.free_bytes for gpu in memory.gpus if gpu.index in devices}
    runtime = estimate.runtime_bytes + CUDA_RUNTIME_BYTES * bool(free)
    free[HOST] = memory.host_bytes - runtime
    own = {
        d: [layer for layer, at in zip(estimate.layers, devices, strict=True) if at == d]
        for d in free
    }
    own[HOST] += experts
    costs = {device: estimate.cost(own[device], stepping, is_gpu=device != HOST) for device in free}
    least = estimate.cache_bytes(_LEAST_CONTEXT, stepping)
    if costs[HOST].total(least) > free[HOST]:
        raise NoRoomError(
            f"{label} needs {format_size(costs[HOST].total(least) + runtime)} of "
            f"memory and only {format_size(memory.host_bytes)} is available; use a smaller model or "
            "quantization, or free some memory"
        )
    spare = min(cost.cache_within(free[d]) for d, cost in costs.items() if d in devices)
    context = max(load_options.context or 0, _USUAL_CONTEXT if len(free) > 1 else _LEAST_CONTEXT)
    # Unless the context needs it, half of what is spare stays free for other models.
    wanted = max(
        min(estimate.ample_cache_bytes, spare / 2), estimate.cache_bytes(context, stepping)
    )
    cache = int(min(spare, wanted))
    lengths, size_of = (
        range(1, estimate.trained_context + 1),
        partial(estimate.cache_bytes, stepping=stepping),
    )
    return Placement(
        devices,
        replace(
            stepping.capacity, context=bisect_right(lengths, cache, key=size_of), cache_bytes=cache
        ),
        {d: Use(c.weights, c.workspace, c.total(cache) - c.fixed_bytes) for d, c in costs.items()},
        _notes(devices, left, memory, load_options),
        left,
        runtime,
        bisect_right(lengths, spare, key=size_of),
    )


def devices_of_ops(graph: Graph, placement: Placement) -> list[int]:
    return [
        HOST if n < placement.experts_on_host and is_experts(op) else device
        for n, (ops, device) in enumerate(zip(layers_of(graph), placement.devices, strict=True))
        for op in ops
    ]


def device_name(device: int) -> str:
    return "cpu" if device == HOST else f"cuda:{device}"


def _in_order(gpus: tuple[DeviceInfo, ...], main: int | None) -> list[DeviceInfo]:
    if gpus and main is not None and all(gpu.index != main for gpu in gpus):
        listed = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in gpus)
        raise RequestError(f"option main_gpu cannot be {main}; choose among {listed}")
    return sorted(gpus, key=lambda gpu: (gpu.index != main, -gpu.free_bytes))


def _experts_left(
    estimate: MemoryEstimate, gpus: list[DeviceInfo], load_options: LoadOptions
) -> int:
    """A token reads few of them, so they are what the processor is least slow at."""
    total = len(estimate.layers)
    if (
        not gpus
        or load_options.gpu_layers is not None
        or not any(x.experts for x in estimate.layers)
    ):
        return 0
    if HOST not in _devices(estimate, gpus, load_options):
        return 0
    roomy = replace(load_options, context=load_options.context or _USUAL_CONTEXT)
    return bisect_left(
        range(total),
        True,
        1,
        key=lambda n: HOST not in _devices(estimate.without_experts(n), gpus, roomy),
    )


def _devices(
    estimate: MemoryEstimate, gpus: list[DeviceInfo], load_options: LoadOptions
) -> tuple[int, ...]:
    total, asked = len(estimate.layers), load_options.gpu_layers
    wanted = total if asked is None else min(asked, total)
    stepping = estimate.gpu_stepping if wanted == total else estimate.host_stepping
    # One who names a number of layers would rather have those than a long context.
    least = max(_LEAST_CONTEXT, load_options.context or (_WHOLE_CONTEXT if asked is None else 0))
    contexts = [
        least,
        *takewhile(lambda n: n <= estimate.trained_context, (least << n for n in count(1))),
    ]
    for used in range(1, len(gpus) + 1):
        # The longest context that fits shares the layers out most evenly.
        for context in reversed(contexts):
            if len(found := _fill(estimate, gpus[:used], wanted, context, stepping)) == wanted:
                return (HOST,) * (total - wanted) + found
    context = least if load_options.context or asked is not None else _USUAL_CONTEXT
    found = _fill(estimate, gpus, min(wanted, total - 1), context, estimate.host_stepping)
    return (HOST,) * (total - len(found)) + found


def _fill(
    estimate: MemoryEstimate, gpus: list[DeviceInfo], most: int, context: int, stepping: Stepping
) -> tuple[int, ...]:
    """The GPUs of the last layers. From the end, each GPU takes as many as it can hold."""
    found: tuple[int, ...] = ()
    cache = estimate.cache_bytes(context, stepping)
    for gpu in gpus:
        left = estimate.layers[: len(estimate.layers) - len(found)]
        counts = range(1, most - len(found) + 1)
        sizes = [estimate.cost(left[-n:], stepping, is_gpu=True).total(cache) for n in counts]
        found = (gpu.index,) * bisect_right(sizes, gpu.free_bytes) + found
    return found


def _notes(
    devices: tuple[int, ...], left: int, memory: FreeMemory, load_options: LoadOptions
) -> tuple[str, ...]:
    placed, asked, total = len(devices) - devices.count(HOST), load_options.gpu_layers, len(devices)
    if not memory.gpus or (placed == min(total, total if asked is None else asked) and not left):
        return ()
    free = format_size(max(0, sum(gpu.free_bytes for gpu in memory.gpus)))
    what = f"only {placed} of the {total} layers fit" if placed < total else "not all of it fits"
    rest = "the rest" if placed < total else f"the experts of {left} of its {total} layers"
    return (
        f"{what} in the {free} that is free on the GPU, and the CPU runs {rest}; a smaller "
        "quantization or num_ctx would be faster",
    )
