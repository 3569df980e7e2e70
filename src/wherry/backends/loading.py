"""Loads a graph onto the devices where it is placed."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from wherry.backends.devices import CPU, DeviceError, DeviceFullError, DeviceLostError, FreeMemory
from wherry.backends.drivers import drivers_for, require_fallback
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.gpu.fusion import left_to_the_cpu
from wherry.backends.placement import LoadOptions, Placement, devices_of_ops, place
from wherry.backends.split import (
    AdapterHolder,
    Losable,
    SplitBackend,
    StageBackend,
    Tunable,
    WeightMapper,
)
from wherry.config import EngineConfig
from wherry.graph.graph import Graph
from wherry.graph.stages import Stage, stages_of
from wherry.protocol.step import Adapter, Capacity, ReadableBackend
from wherry.system.cores import cores
from wherry.system.disk_cache import source_digest
from wherry.units import format_size
from wherry.weights.formats import GRIDS
from wherry.weights.tensor import Weight
from wherry.weights.widen import widened, widening_notes

# After a GPU has run out, it is asked for this much of what it could not give.
_RETREAT = 0.8
_ARITHMETIC = (
    "backends/**/*.py",
    "graph/*.py",
    "models/**/*.py",
    "weights/*.py",
    "protocol/step.py",
)


class LoadedGraph(NamedTuple):
    backend: ReadableBackend
    placement: Placement
    draft: ReadableBackend | None
    tunables: list[Tunable]
    mappers: list[WeightMapper]
    gpus: list[Losable]
    holders: Sequence[AdapterHolder]
    # For each device with memory of its own, a function that gives its free bytes.
    gauges: dict[str, Callable[[], int]]

    def free_bytes(self) -> dict[str, int]:
        return {id: measure() for id, measure in self.gauges.items()}

    def loss(self) -> DeviceLostError | None:
        """After a failed step, tells whether a GPU can no longer run anything."""
        try:
            for backend in self.gpus:
                backend.synchronize()
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            return DeviceLostError(f"the GPU was lost ({cause}); load the model again")
        return None

    def hold_adapters(self, held: list[Adapter], new: Adapter) -> bool:
        """Between steps, has the GPUs take those that they hold, and the new one if it fits."""
        if not (fits := all(gpu.hold_adapters([*held, new]) for gpu in self.holders)):
            for gpu in self.holders:
                if not gpu.hold_adapters(held):
                    raise DeviceError("the GPU ran out of memory for its adapters; free some")
        return fits

    def tune(self, config: EngineConfig) -> int:
        """Gives the number of threads. Back ends time themselves, so the process must be idle."""
        counts = [backend.tune(config.cache_folder) for backend in self.tunables]
        return max(counts, default=config.threads or cores().physical)

    def close(self) -> None:
        for backend in filter(None, (self.backend, self.draft)):
            backend.close()


def load_graph(
    graph: Graph,
    estimate: MemoryEstimate,
    memory: FreeMemory,
    load_options: LoadOptions,
    label: str,
    config: EngineConfig,
    draft: Graph | None = None,
) -> LoadedGraph:
    """A GPU that fails gets a smaller share, or none, and the placement's notes say so."""
    setbacks: dict[str, str] = {}
    while True:
        placement = place(estimate, memory, load_options, label)
        try:
            loaded = load_placed(graph, placement, memory, config, draft, estimate.draft_capacity)
        except DeviceFullError as error:
            if (full := error.gpu).is_required:
                require_fallback(config, error)
            free = int(_RETREAT * placement.least_bytes[full.id])
            gpus = (gpu.with_free(free) if gpu == full else gpu for gpu in memory.gpus)
            memory = replace(memory, gpus=tuple(gpus))
            setbacks[full.id] = f"{error} at load, so it gives no more than {format_size(free)}"
        except DeviceError as error:
            require_fallback(config, error)
            memory = replace(memory, gpus=())
            setbacks = {CPU: f"the GPU is not used, since {error}"}
        else:
            homes = zip(graph.ops, devices_of_ops(graph, placement), strict=True)
            wide = {gpu.id for gpu in memory.gpus if estimate.drivers[gpu.driver].widens_grids}
            weights = {weight for op, home in homes if home in wide for weight in op.parts(Weight)}
            grids = (widened(weight) for weight in weights if weight.format in GRIDS)
            notes = (*setbacks.values(), *placement.notes, *widening_notes(grids))
            return loaded._replace(placement=replace(placement, notes=notes))


def load_placed(
    graph: Graph,
    placement: Placement,
    memory: FreeMemory,
    config: EngineConfig,
    draft: Graph | None = None,
    draft_capacity: Capacity | None = None,
) -> LoadedGraph:
    stages, drivers = stages_of(graph, devices_of_ops(graph, placement)), drivers_for(config)
    with ExitStack() as loaded:

        def load(id: str, graph: Graph, own: list[Stage], capacity: Capacity) -> StageBackend:
            device = memory.devices[id]
            backend = drivers[device.driver].open(device, graph, own, capacity)
            return loaded.enter_context(closing(backend))

        # GPUs go first, since they are the ones that may turn out too small.
        backends = {
            id: load(id, graph, own, placement.capacity)
            for id in memory.devices
            if (own := [stage for stage in stages if stage.device == id])
        }
        last, small = stages[-1].device, None
        if draft and draft_capacity:
            home = CPU if left_to_the_cpu(draft) else last
            small = load(home, draft, stages_of(draft, [home] * len(draft.ops)), draft_capacity)
        loaded.pop_all()
    whole = (
        backends[last]
        if len(backends) == 1
        else SplitBackend(graph, placement.capacity, stages, backends)
    )
    parts: list[object] = [*backends.values(), small]
    tunables = [part for part in parts if isinstance(part, Tunable)]
    mappers = [part for part in parts if isinstance(part, WeightMapper)]
    gpus = [part for part in parts if isinstance(part, Losable)]
    holders = [part for part in backends.values() if isinstance(part, AdapterHolder)]
    apart = (gpu for gpu in memory.gpus if gpu.id in backends and not gpu.is_unified)
    gauges = {gpu.id: partial(drivers[gpu.driver].free_bytes, gpu) for gpu in apart}
    return LoadedGraph(whole, placement, small, tunables, mappers, gpus, holders, {**gauges})


def numerics(placement: Placement, memory: FreeMemory, config: EngineConfig) -> str:
    """A text of all that decides the bytes of a cache page, but for the weights and the tokens."""
    drivers, devices = drivers_for(config), map(memory.devices.__getitem__, placement.devices)
    kinds = [drivers[device.driver].numerics(device) for device in devices]
    return repr((source_digest(_ARITHMETIC), config.kv_format, kinds, placement.reach))
