"""Runs a graph on several devices in turn. What one needs of another goes through the host."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from wherry.backends.batch import Batch
from wherry.graph.graph import Graph
from wherry.graph.ops import Tensor
from wherry.graph.stages import Stage
from wherry.protocol.step import (
    Adapter,
    Capacity,
    Floats,
    Outputs,
    PageEdit,
    ReadableBackend,
    Step,
)


class StageBackend(ReadableBackend, Protocol):
    """A back end that can run some stages of a graph."""

    def page_size(self, group: int) -> int: ...

    def begin(self, batch: Batch) -> None: ...

    def run(self, stage: Stage) -> None: ...

    def write(self, tensor: Tensor, rows: Floats) -> None: ...


@runtime_checkable
class Tunable(Protocol):
    def tune(self, cache_folder: Path) -> int:
        """Finds its fastest way to run, and gives the most of the host's threads that it uses."""


@runtime_checkable
class WeightMapper(Protocol):
    """A back end whose weights can be mapped from the weight cache."""

    @property
    def mapped_bytes(self) -> int: ...

    @property
    def is_unsaved(self) -> bool:
        """True if a later load would gain by `save`."""

    def save(self, may_go_on: Callable[[], bool]) -> None: ...


@runtime_checkable
class AdapterHolder(Protocol):
    """A back end whose kernels cannot read the host's memory."""

    def hold_adapters(self, adapters: Sequence[Adapter]) -> bool:
        """Between steps, takes these in place of any that it had. False if they do not fit."""


@runtime_checkable
class Losable(Protocol):
    """A back end on a device that can fail for good."""

    def synchronize(self) -> None:
        """Waits for the device's work, and raises if it has been lost."""


class SplitBackend:
    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        stages: Sequence[Stage],
        backends: Mapping[str, StageBackend],
    ) -> None:
        self._graph, self._capacity, self._stages, self._backends = (
            graph,
            capacity,
            stages,
            backends,
        )
        self._cache_bytes = capacity.cache_bytes

    def submit(self, step: Step) -> None:
        batch = Batch(step, self._graph, self._capacity)
        self._carried = carried = dict[Tensor, Floats]()
        for backend in self._backends.values():
            backend.begin(batch)
        for stage in self._stages:
            backend = self._backends[stage.device]
            for tensor in stage.imports:
                backend.write(tensor, carried[tensor])
            backend.run(stage)
            for tensor in stage.exports:
                carried[tensor] = backend.read(tensor)

    def collect(self) -> Outputs:
        return self._backends[self._stages[-1].device].collect()

    def read(self, tensor: Tensor) -> Floats:
        return self._carried[tensor]

    def edit(self, edits: Sequence[PageEdit]) -> None:
        for backend in self._backends.values():
            backend.edit(edits)

    def resize_cache(self, cache_bytes: int) -> bool:
        backends = self._backends.values()
        if is_done := all(backend.resize_cache(cache_bytes) for backend in backends):
            self._cache_bytes = cache_bytes
        else:
            for backend in backends:
                backend.resize_cache(self._cache_bytes)
        return is_done

    def read_page(self, group: int, page: int) -> bytes:
        return b"".join(backend.read_page(group, page) for backend in self._backends.values())

    def write_page(self, group: int, page: int, data: memoryview) -> None:
        for backend in self._backends.values():
            backend.write_page(group, page, data[: backend.page_size(group)])
            data = data[backend.page_size(group) :]

    def close(self) -> None:
        for backend in self._backends.values():
            backend.close()
