"""The processor as a device."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING

from wherry.backends.devices import CPU, DeviceInfo, FreeMemory, Roofline
from wherry.backends.split import StageBackend
from wherry.config import EngineConfig
from wherry.graph.graph import Graph
from wherry.graph.ops import Embed, Op
from wherry.graph.stages import Stage
from wherry.protocol.step import Capacity
from wherry.system import machine
from wherry.system.cores import cores
from wherry.system.weight_cache import WeightCache
from wherry.weights.tensor import Weight

if TYPE_CHECKING:
    from wherry.backends.cpu.thread_pool import ThreadPool
    from wherry.backends.cpu.weights import Matrix


class CpuDriver:
    # The interpreter, its libraries and compiled kernels. Machines differ by some 30 MB, so this
    # is the middle of those that were measured.
    runtime_bytes = 145_000_000
    slack_bytes = 0
    widens_grids = False

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._loaded: Mapping[Weight, Matrix] = {}

    def discover(self) -> tuple[list[DeviceInfo], list[str]]:
        free = self._config.memory or machine.available_memory()
        return [
            FreeMemory(free, (), self._config.memory or machine.total_memory()).devices[CPU]
        ], []

    def free_bytes(self, device: DeviceInfo) -> int:
        return machine.available_memory()

    def weight_bytes(self, weight: Weight, op: Op) -> int:
        # Embedding tables stay in the file's mapping, which the system can reclaim.
        return 0 if isinstance(op, Embed) else weight.size

    def open(
        self, device: DeviceInfo, graph: Graph, stages: Sequence[Stage], capacity: Capacity
    ) -> StageBackend:
        from wherry.backends.cpu.backend import CpuBackend

        cache = WeightCache(self._config)
        backend = CpuBackend(graph, capacity, self._pool, stages, cache, self._loaded)
        self._loaded = backend.matrices
        return backend

    def numerics(self, device: DeviceInfo) -> str:
        from wherry.backends.cpu.processor import chosen_isa

        return chosen_isa(self._config.cpu_isa).name

    def report(self) -> list[str]:
        from wherry.backends.cpu.processor import chosen_isa, host_isas

        isa, counts, memory = chosen_isa(self._config.cpu_isa), cores(), self.discover()[0][0]
        return [
            f"{isa.target.cpu or 'a processor'} ({isa.target.triple}), with {counts.physical} "
            f"cores and {counts.logical} threads; {memory.memory_text}",
            f"instruction sets: {', '.join(host_isas())}; in use: {isa.name}",
        ]

    def roofline(self, device: DeviceInfo) -> Roofline:
        from wherry.backends.cpu.roofline import measure_roofline

        with closing(self._pool) as pool:
            return measure_roofline(pool)

    @cached_property
    def _pool(self) -> "ThreadPool":
        """A model and its draft model share one pool, since two would compete for cores."""
        from wherry.backends.cpu.jit import Compiler
        from wherry.backends.cpu.processor import chosen_isa
        from wherry.backends.cpu.thread_pool import ThreadPool
        from wherry.backends.cpu.tuning import thread_counts

        config = self._config
        compiler = Compiler(chosen_isa(config.cpu_isa), config.cache_folder)
        return ThreadPool(compiler, [config.threads] if config.threads else thread_counts(cores()))
