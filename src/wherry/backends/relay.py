"""Runs a graph on several devices in turn. What one needs of another goes through the host."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from wherry.backends.batch import Batch
from wherry.graph.graph import Graph
from wherry.graph.ops import Tensor
from wherry.graph.stages import Stage
from wherry.step import Backend, Floats, Limits, Outputs, PageEdit, Step


class Leg(Backend, Protocol):
    """A back end that can run some stages of a graph."""

    def page_size(self, group: int) -> int: ...

    def begin(self, batch: Batch) -> None: ...

    def run(self, stage: Stage) -> None: ...

    def read(self, tensor: Tensor) -> Floats: ...

    def write(self, tensor: Tensor, rows: Floats) -> None: ...


class Relay:
    def __init__(
        self, graph: Graph, limits: Limits, stages: Sequence[Stage], legs: Mapping[int, Leg]
    ) -> None:
        self._graph, self._limits, self._stages, self._legs = graph, limits, stages, legs

    def submit(self, step: Step) -> None:
        batch = Batch(step, self._graph, self._limits)
        carried: dict[Tensor, Floats] = {}
        for leg in self._legs.values():
            leg.begin(batch)
        for stage in self._stages:
            leg = self._legs[stage.device]
            for tensor in stage.imports:
                leg.write(tensor, carried[tensor])
            leg.run(stage)
            for tensor in stage.exports:
                carried[tensor] = leg.read(tensor)

    def collect(self) -> Outputs:
        return self._legs[self._stages[-1].device].collect()

    def edit(self, edits: Sequence[PageEdit]) -> None:
        for leg in self._legs.values():
            leg.edit(edits)

    def read_page(self, group: int, page: int) -> bytes:
        return b"".join(leg.read_page(group, page) for leg in self._legs.values())

    def write_page(self, group: int, page: int, data: memoryview) -> None:
        for leg in self._legs.values():
            leg.write_page(group, page, data[: leg.page_size(group)])
            data = data[leg.page_size(group) :]

    def close(self) -> None:
        for leg in self._legs.values():
            leg.close()
