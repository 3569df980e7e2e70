"""The memory of one loaded graph, which its launches are bound to."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from wherry.backends.cuda import tiles
from wherry.backends.cuda.arena import Arena
from wherry.backends.cuda.buffers import Buffer, Buffers
from wherry.backends.cuda.device import Device, Launch
from wherry.backends.cuda.inputs import StepInputs
from wherry.backends.cuda.kernels.low_rank import SPAN_ROWS
from wherry.backends.cuda.kernels.rows import elementwise
from wherry.backends.cuda.lower.adapters import HeldAdapters
from wherry.backends.cuda.packing import SLAB
from wherry.backends.gpu.buffers import BufferPlan
from wherry.backends.gpu.fusion import fuse
from wherry.backends.gpu.inputs import BatchBucket, StepLayout
from wherry.graph.graph import Graph
from wherry.graph.ops import Cache, Rows, Tensor
from wherry.graph.stages import Stage, page_layout
from wherry.protocol.step import Capacity
from wherry.units import ceil_div

# An op's launches for a step of that shape. Only their grids and tiles vary.
Launcher = Callable[[BatchBucket], Iterator[Launch]]
Arguments = dict[str, Any]
# That a program has, of a kernel that goes number by number.
PART_COLUMNS = 1024


class LoweringContext:
    def __init__(
        self, graph: Graph, stages: Sequence[Stage], capacity: Capacity, device: Device
    ) -> None:
        own, place = [op for stage in stages for op in stage.ops], device.place
        self.graph, self.capacity, self.gpu = graph, capacity, device.gpu
        self.fused, self.layout = {stage: fuse(stage) for stage in stages}, page_layout(graph, own)
        spans = tiles.span_tokens(device.gpu, own)
        layout = StepLayout(graph, capacity, spans, fewest_rows=8, adapter_rows=SPAN_ROWS.value)
        self.inputs = StepInputs(layout, device)
        self.adapters: HeldAdapters | None = None
        self.buffers = Buffers(graph, BufferPlan(self.fused), capacity, place)
        self.arena = Arena(graph.cache_groups, self.layout.sizes, capacity, device)
        self.given = {
            t: torch.empty((capacity.step_tokens, t.width), device=place)
            for t in graph.inputs.values()
        }
        most_rows = max(graph.max_rows(rows, capacity) for rows in Rows)
        # 0, 1, 2 and so on, for any count of rows.
        self.in_order = torch.arange(most_rows, dtype=torch.int32, device=place)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.in_order.device)

    def pages_of(self, cache: Cache) -> torch.Tensor:
        """The start of the cache's part of the first page, which kernels take as a pointer."""
        return self.arena.view(self.layout.offsets[cache], 4)

    def each_row(self, kernel: object, kind: Rows, parts: int = 1, /, **given: Any) -> Launcher:
        """The launcher for a kernel whose program has one of the `parts` of a few rows."""
        gpu, columns, count = self.gpu, given.get("COLUMNS", SLAB), self.inputs[kind]

        def launcher(bucket: BatchBucket) -> Iterator[Launch]:
            if rows := bucket.count(kind):
                at_once = tiles.rows_at_once(gpu, columns, rows)
                tiling = {"TOKENS": at_once, "num_warps": tiles.warps_for(at_once * columns)}
                grid = ceil_div(rows, at_once), parts
                yield Launch(kernel, grid, given | tiling | {"count": count})

        return launcher

    def elementwise(self, made: Tensor, x: Buffer, **given: object) -> Launcher:
        """The launcher of an elementwise op, which with no more arguments is a copy."""
        usual = {"out": self.buffers.written(made), "x": x, "other": x, "sources": self.in_order}
        plain = {"activation": 0, "before": 1.0, "after": 1.0, "HOW": "alone", "BROADCASTS": False}
        sizes = {"width": made.width, "COLUMNS": PART_COLUMNS}
        parts = ceil_div(made.width, PART_COLUMNS)
        return self.each_row(elementwise, made.rows, parts, **usual | plain | sizes | given)
