"""Decides which device runs each layer, and how large the cache can be. It touches no device."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import count, takewhile

from wherry.backends.devices import CPU, DeviceInfo, FreeMemory
from wherry.backends.estimate import Cost, Layer, MemoryEstimate, Stepping
from wherry.backends.gpu.fusion import left_to_the_cpu
from wherry.config import EngineConfig
from wherry.errors import NoRoomError, RequestError
from wherry.graph.graph import Graph
from wherry.graph.stages import is_experts, placed_layers
from wherry.protocol.options import Options
from wherry.protocol.step import Capacity, context_within
from wherry.units import format_size

# A model that cannot hold this much of its context is not worth loading.
_LEAST_CONTEXT = 2048
# A model runs whole on GPUs if this much of its context fits beside it.
_WHOLE_CONTEXT = 4096
# A split leaves room for this much.
_USUAL_CONTEXT = 8192
# Experts that do not fit get this part of the memory that is spare, and the cache gets the rest.
_FOR_EXPERTS = 0.85
# With a smaller part of them in memory, every token would wait for all of its experts' reads.
_LEAST_RESIDENT = 1 / 8
# A system refuses a mapping that is as large as its memory.
_MAPPABLE = 0.9


@dataclass(frozen=True)
class LoadOptions:
    # Each is None if the user has left it open.
    context: int | None = None
    gpu_layers: int | None = None
    main_gpu: int | None = None

    @classmethod
    def of(cls, options: Options, config: EngineConfig) -> "LoadOptions":
        layers, main = (None if n < 0 else n for n in (options.num_gpu, options.main_gpu))
        return cls(options.num_ctx or config.context_length, layers, main)


@dataclass(frozen=True)
class Placement:
    # For each layer.
    devices: tuple[str, ...]
    capacity: Capacity
    costs: dict[str, Cost]
    notes: tuple[str, ...] = ()
    # The experts of this many of the first layers run on the processor, wherever the rest does.
    experts_on_host: int = 0
    runtime_bytes: int = 0
    # The cache and the context that there would be with all that is spare on these devices.
    spare_cache_bytes: int = 0
    longest_context: int = 0
    # The devices whose memory is the host's.
    unified: tuple[str, ...] = (CPU,)

    @property
    def least_bytes(self) -> dict[str, int]:
        return {id: cost.total(self.capacity.cache_bytes) for id, cost in self.costs.items()}

    @cached_property
    def pools(self) -> dict[str, Cost]:
        """The costs by the memory that they come out of, with the runtime's on the host."""
        on_host = (self.costs[id] for id in self.unified)
        apart = {id: cost for id, cost in self.costs.items() if id not in self.unified}
        return apart | {CPU: reduce(Cost.plus, on_host, Cost(0, self.runtime_bytes, 0.0))}

    @property
    def devices_in_use(self) -> list[str]:
        return [device for device, size in self.least_bytes.items() if size]

    @property
    def reach(self) -> tuple[int, int]:
        """A rank that is greater the more of the model is on GPUs."""
        return self.gpu_layers, -self.experts_on_host

    @property
    def gpu_layers(self) -> int:
        return len(self.devices) - self.devices.count(CPU)

    def gpu_bytes(self, cache_bytes: int) -> int:
        return sum(cost.total(cache_bytes) for id, cost in self.costs.items() if id != CPU)


def place(
    estimate: MemoryEstimate, memory: FreeMemory, load_options: LoadOptions, label: str
) -> Placement:
    gpus = _in_order(memory.gpus, load_options.main_gpu)
    is_open = load_options.gpu_layers is None and load_options.main_gpu is None
    if slow := [gpu for gpu in gpus if is_open and _is_slower(gpu, estimate)]:
        note = f"the {slow[0].name} is not used, since the CPU is faster; num_gpu overrides that"
        return _without(slow, note, estimate, memory, load_options, label)
    try:
        placement = _place_on(gpus, estimate, memory, load_options, label)
    except NoRoomError:
        # The processor needs less of the same memory, and can leave experts on disk.
        if not (shared := [gpu for gpu in gpus if gpu.is_unified and not gpu.is_required]):
            raise
        note = f"the {shared[0].name} is not used, since too little memory is free"
        return _without(shared, note, estimate, memory, load_options, label)
    total, asked = len(estimate.layers), load_options.gpu_layers
    wanted = total if asked is None else min(asked, total)
    if any(gpu.is_required for gpu in gpus) and placement.reach < (wanted, 0):
        raise NoRoomError(
            f"{wanted} layers of {label} do not fit in the {_free(memory)} that is free on the "
            "GPU; lower num_gpu or num_ctx, or unset WHERRY_BACKEND to let the CPU run the rest"
        )
    return placement


def _is_slower(gpu: DeviceInfo, estimate: MemoryEstimate) -> bool:
    seconds = [estimate.effort.seconds(speed) for speed in gpu.speeds or ()]
    return bool(seconds) and seconds[0] > seconds[1]


def _without(
    unused: list[DeviceInfo],
    note: str,
    estimate: MemoryEstimate,
    memory: FreeMemory,
    load_options: LoadOptions,
    label: str,
) -> Placement:
    others = replace(memory, gpus=tuple(gpu for gpu in memory.gpus if gpu not in unused))
    placement = place(estimate, others, load_options, label)
    return replace(placement, notes=(note, *placement.notes))


def _free(memory: FreeMemory) -> str:
    return format_size(max(0, sum(gpu.free_bytes for gpu in memory.gpus)))


def _place_on(
    gpus: list[DeviceInfo],
    estimate: MemoryEstimate,
    memory: FreeMemory,
    load_options: LoadOptions,
    label: str,
) -> Placement:
    left = _experts_left(estimate, gpus, load_options)
    experts = [layer.part(of_experts=True) for layer in estimate.layers[:left]]
    estimate = estimate.without_experts(left) if left else estimate
    devices = _devices(estimate, gpus, load_options)
    stepping = estimate.host_stepping if CPU in devices else estimate.gpu_stepping
    used = {id: device for id, device in memory.devices.items() if id in (*devices, CPU)}
    own = {d: [x for x, at in zip(estimate.layers, devices, strict=True) if at == d] for d in used}
    own[CPU] += (*experts, *estimate.host_part)
    costs = {id: estimate.cost(own[id], stepping, device.driver) for id, device in used.items()}
    runtime = estimate.runtime_bytes(device.driver for device in used.values())
    unified = tuple(id for id, device in used.items() if device.is_unified)
    least, notes = (
        estimate.cache_bytes(_LEAST_CONTEXT, stepping),
        _notes(devices, left, memory, load_options),
    )
    if estimate.host_part_names and set(devices) != {CPU}:
        parts = " and ".join(estimate.host_part_names)
        notes += (f"the CPU runs its {parts}, for which the GPU has no kernels",)
    capacity = replace(stepping.capacity, cache_bytes=least)
    placement = Placement(devices, capacity, costs, notes, left, runtime, unified=unified)
    if placement.pools[CPU].total(least) > memory.host_bytes:
        wanted = estimate.cache_bytes(max(load_options.context or 0, _LEAST_CONTEXT), stepping)
        placement = _with_paged_experts(placement, estimate, own[CPU], wanted, memory, label)
    pools = [(cost, used[id]) for id, cost in (*placement.pools.items(), *placement.costs.items())]
    spare = min(cost.cache_within(device.free_bytes) for cost, device in pools)
    ever = _MAPPABLE * min(cost.cache_within(device.total_bytes) for cost, device in pools)
    spare, most = (
        max(least, int(min(n, estimate.ample_cache_bytes))) for n in (spare, max(spare, ever))
    )
    context = context_within(estimate.groups, capacity, most)
    return replace(
        placement,
        capacity=replace(placement.capacity, context=context, max_cache_bytes=most),
        spare_cache_bytes=spare,
        longest_context=context_within(estimate.groups, capacity, spare),
    )


def _with_paged_experts(
    placement: Placement,
    estimate: MemoryEstimate,
    layers: list[Layer],
    cache_bytes: int,
    memory: FreeMemory,
    label: str,
) -> Placement:
    """The placement with only some of the host's experts in memory. Raises if that cannot be."""
    cost, host = placement.costs[CPU], placement.pools[CPU]
    experts = sum(sum(layer.part(of_experts=True).weights[CPU].values()) for layer in layers)
    whole, fewest = host.total(placement.capacity.cache_bytes), int(_LEAST_RESIDENT * experts)
    spare, remedy = memory.host_bytes - whole + experts, "use a smaller model or quantization"
    if spare >= fewest and cost.weights > estimate.weight_cache_bytes:
        size = format_size(cost.weights)
        remedy = f"raise WHERRY_WEIGHT_CACHE above {size} to have its experts read from disk"
    elif spare >= fewest:
        beside_cache = memory.host_bytes - host.total(cache_bytes) + experts
        resident = max(fewest, min(int(_FOR_EXPERTS * spare), beside_cache))
        note = (
            f"only about {format_size(resident)} of its {format_size(experts)} of experts fit in "
            "memory, and the others are read from disk; a smaller quantization would be faster"
        )
        return replace(
            placement,
            capacity=replace(placement.capacity, pages_experts=True),
            costs=placement.costs | {CPU: cost._replace(weights=cost.weights - experts + resident)},
            notes=(*placement.notes, note),
        )
    needed = whole if spare >= fewest else whole - experts + fewest
    raise NoRoomError(
        f"{label} needs {format_size(needed)} of memory and only "
        f"{format_size(max(0, memory.host_bytes))} is available; {remedy}, or free some memory"
    )


def devices_of_ops(graph: Graph, placement: Placement) -> list[str]:
    left = left_to_the_cpu(graph)
    return [
        CPU if op.out in left or (n < placement.experts_on_host and is_experts(op)) else device
        for n, (ops, device) in enumerate(zip(placed_layers(graph), placement.devices, strict=True))
        for op in ops
    ]


def _in_order(gpus: tuple[DeviceInfo, ...], main: int | None) -> list[DeviceInfo]:
    if gpus and main is not None and all(gpu.index != main for gpu in gpus):
        listed = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in gpus)
        raise RequestError(f"option main_gpu cannot be {main}; choose among {listed}")
    return sorted(gpus, key=lambda gpu: (gpu.index != main, -gpu.free_bytes))


def _experts_left(
    estimate: MemoryEstimate, gpus: list[DeviceInfo], load_options: LoadOptions
) -> int:
    """The number of layers whose experts stay on the processor. A token reads few of those."""
    total = len(estimate.layers)
    if (
        not gpus
        or load_options.gpu_layers is not None
        or not any(x.experts for x in estimate.layers)
    ):
        return 0
    if CPU not in _devices(estimate, gpus, load_options):
        return 0
    roomy = replace(load_options, context=load_options.context or _USUAL_CONTEXT)
    return bisect_left(
        range(total),
        True,
        1,
        key=lambda n: CPU not in _devices(estimate.without_experts(n), gpus, roomy),
    )


def _devices(
    estimate: MemoryEstimate, gpus: list[DeviceInfo], load_options: LoadOptions
) -> tuple[str, ...]:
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
                return (CPU,) * (total - wanted) + found
    context = least if load_options.context or asked is not None else _USUAL_CONTEXT
    found = _fill(estimate, gpus, min(wanted, total - 1), context, estimate.host_stepping)
    return (CPU,) * (total - len(found)) + found


def _fill(
    estimate: MemoryEstimate, gpus: list[DeviceInfo], most: int, context: int, stepping: Stepping
) -> tuple[str, ...]:
    """The GPUs of the last layers. From the end, each GPU takes as many as it can hold."""
    found: tuple[str, ...] = ()
    cache = estimate.cache_bytes(context, stepping)
    for gpu in gpus:
        left = estimate.layers[: len(estimate.layers) - len(found)]
        counts = range(1, most - len(found) + 1)
        sizes = [estimate.cost(left[-n:], stepping, gpu.driver).total(cache) for n in counts]
        found = (gpu.id,) * bisect_right(sizes, gpu.free_bytes) + found
    return found


def _notes(
    devices: tuple[str, ...], left: int, memory: FreeMemory, load_options: LoadOptions
) -> tuple[str, ...]:
    placed, asked, total = len(devices) - devices.count(CPU), load_options.gpu_layers, len(devices)
    if not memory.gpus or (placed == min(total, total if asked is None else asked) and not left):
        return ()
    what = f"only {placed} of the {total} layers fit" if placed < total else "not all of it fits"
    rest = "the rest" if placed < total else f"the experts of {left} of its {total} layers"
    return (
        f"{what} in the {_free(memory)} that is free on the GPU, and the CPU runs {rest}; a "
        "smaller quantization or num_ctx would be faster",
    )
