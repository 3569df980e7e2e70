"""Loads a graph onto the devices where it is placed."""

from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import msgspec

from wherry import settings
from wherry.backends.cpu.backend import CpuBackend
from wherry.backends.cpu.processor import chosen_isa, thread_count
from wherry.backends.cpu.thread_pool import ThreadPool
from wherry.backends.cuda.driver import DeviceError, DeviceFullError, DeviceInfo
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.placement import (
    HOST,
    FreeMemory,
    LoadOptions,
    Placement,
    devices_of_ops,
    place,
)
from wherry.backends.split import SplitBackend, StageBackend
from wherry.errors import WherryError
from wherry.graph.graph import Graph
from wherry.graph.stages import Stage, stages_of
from wherry.protocol.phases import timed
from wherry.protocol.step import Backend, Capacity
from wherry.system.disk_cache import source_digest
from wherry.units import format_size

# After a GPU has run out, it is asked for this much of what it could not give.
_RETREAT = 0.8
_ARITHMETIC = ("backends/**/*.py", "graph/*.py", "models/*.py", "weights/*.py", "protocol/step.py")


class LoadedGraph(NamedTuple):
    backend: Backend
    placement: Placement
    draft: Backend | None = None

    def close(self) -> None:
        for backend in filter(None, (self.backend, self.draft)):
            backend.close()


def load_graph(
    graph: Graph,
    estimate: MemoryEstimate,
    memory: FreeMemory,
    load_options: LoadOptions,
    label: str,
    threads: int | None,
    draft: Graph | None = None,
) -> LoadedGraph:
    """A GPU that fails gets a smaller share, or none, and the placement's notes say so."""
    setbacks: dict[int, str] = {}
    while True:
        placement = place(estimate, memory, load_options, label)
        try:
            loaded = load_placed(
                graph, placement, memory.gpus, threads, draft, estimate.draft_capacity
            )
        except DeviceFullError as error:
            full = error.gpu
            free = int(_RETREAT * placement.grants[full.index])
            smaller = msgspec.structs.replace(full, free_bytes=free)
            memory = replace(memory, gpus=tuple(smaller if c == full else c for c in memory.gpus))
            setbacks[full.index] = f"{error} at load, so it gives no more than {format_size(free)}"
        except DeviceError as error:
            if settings.backend() == "cuda":
                raise WherryError(f"WHERRY_BACKEND is cuda, but {error}") from None
            memory, setbacks = (
                replace(memory, gpus=()),
                {HOST: f"the GPU is not used, since {error}"},
            )
        else:
            notes = (*setbacks.values(), *placement.notes)
            return loaded._replace(placement=replace(placement, notes=notes))


def load_placed(
    graph: Graph,
    placement: Placement,
    gpus: tuple[DeviceInfo, ...],
    threads: int | None,
    draft: Graph | None = None,
    draft_capacity: Capacity | None = None,
) -> LoadedGraph:
    devices = devices_of_ops(graph, placement)
    stages = stages_of(graph, devices)
    with ExitStack() as loaded:
        # Two thread pools would take cores from each other while they wait.
        team = ThreadPool(chosen_isa(), thread_count(threads)) if HOST in devices else None
        if team:
            loaded.callback(team.close)

        def load(device: int, graph: Graph, capacity: Capacity, own: list[Stage]) -> StageBackend:
            backend: StageBackend
            if device == HOST:
                backend = CpuBackend(graph, capacity, threads, stages=own, pool=team)
            else:
                backend = _on_gpu(graph, capacity, next(c for c in gpus if c.index == device), own)
            loaded.callback(backend.close)
            return backend

        # GPUs go first, since they are the ones that may turn out too small.
        backends = {
            device: load(
                device, graph, placement.capacity, [s for s in stages if s.device == device]
            )
            for device in sorted(set(devices), reverse=True)
        }
        last = stages[-1].device
        small = load(last, draft, draft_capacity, []) if draft and draft_capacity else None
        loaded.pop_all()
    backend = (
        SplitBackend(graph, placement.capacity, stages, backends)
        if len(backends) > 1
        else backends[last]
    )
    return LoadedGraph(backend, placement, small)


def numerics(placement: Placement, gpus: tuple[DeviceInfo, ...]) -> str:
    """All that decides the bytes of a cache page, but for the weights and the tokens."""
    kinds = {gpu.index: f"sm_{gpu.capability} {gpu.index}" for gpu in gpus}
    devices = [kinds.get(device, chosen_isa().name) for device in placement.devices]
    return repr((source_digest(_ARITHMETIC), settings.cache_format(), devices, placement.reach))


def _on_gpu(graph: Graph, capacity: Capacity, gpu: DeviceInfo, stages: list[Stage]) -> StageBackend:
    try:
        # PyTorch is optional, and takes seconds to import.
        with timed("import PyTorch"):
            from wherry.backends.cuda.backend import CudaBackend
    except (ImportError, OSError) as error:
        raise DeviceError(f"PyTorch or Triton is broken ({error}); install them again") from None
    return CudaBackend(graph, capacity, gpu, stages)
