"""Runs a vision tower on a device: from a view's pixels to rows for the text model."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from wherry.backends.batch import Batch
from wherry.backends.devices import CPU, DeviceFullError, DeviceInfo
from wherry.backends.drivers import drivers_for, require_fallback
from wherry.backends.split import StageBackend
from wherry.config import EngineConfig
from wherry.errors import NoRoomError
from wherry.graph.graph import Graph
from wherry.graph.memory import workspace_bytes
from wherry.graph.ops import Tensor
from wherry.graph.stages import Stage
from wherry.models.vision.tower import Tower
from wherry.protocol.step import (
    PAGE_TOKENS,
    Capacity,
    Chunk,
    Floats,
    PageTable,
    Step,
    cache_bytes_for,
)
from wherry.runner.decoding import View
from wherry.runner.tower_memory import TowerMemory
from wherry.system import cancellation
from wherry.units import ceil_div, format_size
from wherry.weights.tensor import Weight

_log = logging.getLogger(__name__)
# Calls a function, perhaps on another thread, and gives its result.
Caller = Callable[[Callable[[], Any]], Any]


def tower_bytes(tower: Tower, patches: int) -> tuple[int, int]:
    """The memory of its weights, and of its buffers for a view of that many patches."""
    graphs = {tower.encoder: patches, tower.projector: patches // tower.merge**2}
    weights = {weight for graph in graphs for op in graph.ops for weight in op.parts(Weight)}
    capacities = {graph: _capacity(graph, rows) for graph, rows in graphs.items()}
    buffers = sum(workspace_bytes(graph, c) + c.cache_bytes for graph, c in capacities.items())
    return sum(weight.size for weight in weights), buffers


class TowerRunner:
    """It is loaded for the first view, and again if a larger one comes. One thread may use it."""

    def __init__(
        self,
        tower: Tower,
        devices: list[DeviceInfo],
        memory: TowerMemory,
        config: EngineConfig,
        between_steps: Caller,
    ) -> None:
        """It runs on the first of the `devices` that it fits on, and the last is the CPU.

        A GPU is used from the engine's thread, a layer at a time, since drivers need that.
        """
        self._tower, self._devices, self._config = tower, devices, config
        self._memory, self._between_steps = memory, between_steps
        self._loaded: list[_LoadedGraph] = []
        self._patches = self.host_bytes = self.layers_run = 0

    def rows(self, view: View) -> Floats:
        tower, side = self._tower, self._tower.merge
        height, width = (pixels // tower.patch for pixels in view.shape[:2])
        self._load_for(height * width)
        encoder, projector = self._loaded
        # The squares that are merged, in the order of their windows.
        squares = np.arange(height * width // side**2)
        rows, columns = np.divmod(squares, width // side)
        span = tower.window or max(height, width)
        windows = rows // span * width + columns // span
        order = np.argsort(windows, kind="stable")
        inner_rows, inner_columns = np.divmod(np.arange(side**2), side)
        rows = (rows[order, None] * side + inner_rows).ravel()
        columns = (columns[order, None] * side + inner_columns).ravel()
        ends = (np.unique(windows, return_counts=True)[1].cumsum() * side**2).tolist()
        patches = view.reshape(height, tower.patch, width, tower.patch, 3)[rows, :, columns]
        colours = patches.transpose(0, 3, 1, 2).reshape(len(rows), 3, -1) / np.float32(255)
        mean, deviation = (np.array(x, np.float32)[:, None] for x in (tower.mean, tower.deviation))
        x = np.asarray((colours - mean) / deviation, np.float32).reshape(len(rows), -1)
        if tower.positions:
            x = np.hstack([x, tower.positions(rows, columns)])
        blocks = list(map(range, [0, *ends], ends)) if tower.window else []
        encoded = encoder.run(
            x, self._after_layer, grid=(rows.tolist(), columns.tolist()), blocks=blocks
        )
        joined = [tower.join(output.reshape(len(squares), side**2, -1)) for output in encoded]
        projected: Floats = np.hstack(projector.run(np.hstack(joined), self._after_layer))[
            np.argsort(order)
        ]
        return projected

    def close(self) -> None:
        loaded, self._loaded, self._patches, self.host_bytes = self._loaded, [], 0, 0
        for graph in loaded:
            graph.close()
        self._memory.release()

    def _after_layer(self) -> None:
        self.layers_run += 1
        cancellation.check()

    def _load_for(self, patches: int) -> None:
        if patches <= self._patches:
            return
        self.close()
        try:
            self._load(max(1024, 1 << (patches - 1).bit_length()))
        except BaseException:
            self.close()
            raise

    def _load(self, patches: int) -> None:
        tower, device = self._tower, self._devices[0]
        needed = sum(tower_bytes(tower, patches))
        if (spare := self._memory.claim(device.id, needed)) < needed and device.is_unified:
            raise NoRoomError(
                f"the vision tower needs {format_size(needed)} for this picture and only "
                f"{format_size(spare)} is available; scale the picture down, or free some memory"
            )
        call = self._between_steps if device.driver != CPU else _now
        graphs = (tower.encoder, patches), (tower.projector, patches // tower.merge**2)
        try:
            for graph, rows in graphs:
                self._loaded.append(_LoadedGraph(graph, rows, device, self._config, call))
        except DeviceFullError as error:
            if device.is_required:
                require_fallback(self._config, error)
            _log.warning("the CPU runs the vision tower, since %s", error)
            self.close()
            self._devices = self._devices[1:]
            self._load(patches)
        else:
            self._patches, self.host_bytes = patches, needed * device.is_unified
            self._memory.keep()


class _LoadedGraph:
    def __init__(
        self, graph: Graph, rows: int, device: DeviceInfo, config: EngineConfig, call: Caller
    ) -> None:
        self._graph, self._capacity, self._call = graph, _capacity(graph, rows), call
        outputs = set(graph.outputs.values())
        self._stages = [
            Stage(device.id, ops, (), tuple(op.out for op in ops if op.out in outputs))
            for ops in graph.layers
        ]
        opening = drivers_for(config)[device.driver].open
        self._backend: StageBackend = call(
            partial(opening, device, graph, self._stages, self._capacity)
        )

    def run(self, x: Floats, after_layer: Callable[[], None], **fields: Any) -> list[Floats]:
        """Takes the graph's inputs side by side, and gives its outputs."""
        backend, graph, call = self._backend, self._graph, self._call
        tables = [PageTable(0, range(ceil_div(len(x), PAGE_TOKENS)))] * len(graph.cache_groups)
        chunk = Chunk([0] * len(x), 0, tables, embeddings=[(0, x)], **fields)
        call(partial(backend.begin, Batch(Step([chunk]), graph, self._capacity)))
        outputs: dict[Tensor, Floats] = {}
        for stage in self._stages:
            call(partial(backend.run, stage))
            outputs |= {tensor: call(partial(backend.read, tensor)) for tensor in stage.exports}
            after_layer()
        return [outputs[tensor] for tensor in graph.outputs.values()]

    def close(self) -> None:
        self._call(self._backend.close)


def _capacity(graph: Graph, rows: int) -> Capacity:
    return Capacity(rows, 1, 1, rows, cache_bytes_for(graph.cache_groups, rows, rows))


def _now(function: Callable[[], Any]) -> Any:
    return function()
