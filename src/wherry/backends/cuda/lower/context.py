"""What the parts of a lowering share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from wherry.backends.cuda import tiles
from wherry.backends.cuda.arena import Arena
from wherry.backends.cuda.buffers import Buffer, Buffers
from wherry.backends.cuda.device import Launch
from wherry.backends.cuda.driver import DeviceInfo
from wherry.backends.cuda.inputs import BatchBucket, StepInputs
from wherry.backends.cuda.kernels.rows import elementwise
from wherry.backends.cuda.packing import SLAB
from wherry.backends.cuda.weights import Uploader
from wherry.graph.graph import Graph
from wherry.graph.ops import Cache, Rows, Tensor
from wherry.graph.stages import PageLayout
from wherry.protocol.step import Capacity
from wherry.units import ceil_div

# An op's launches for a step of that shape. Only their grids and tiles vary.
Launcher = Callable[[BatchBucket], Iterator[Launch]]
Arguments = dict[str, Any]
# That a program has, of a kernel that goes number by number.
PART_COLUMNS = 1024


@dataclass(frozen=True)
class LoweringContext:
    graph: Graph
    capacity: Capacity
    layout: PageLayout
    gpu: DeviceInfo
    inputs: StepInputs
    buffers: Buffers
    arena: Arena
    uploader: Uploader
    # 0, 1, 2 and so on, for any count of rows.
    in_order: torch.Tensor

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.in_order.device)

    def pages_of(self, cache: Cache) -> torch.Tensor:
        """Its part of the first page."""
        return self.arena.memory[self.layout.offsets[cache] :]

    def each_row(self, kernel: object, kind: Rows, parts: int = 1, /, **given: Any) -> Launcher:
        """For a kernel whose program has one of the `parts` of a few rows."""
        gpu, columns, count = self.gpu, given.get("COLUMNS", SLAB), self.inputs[kind]

        def launcher(bucket: BatchBucket) -> Iterator[Launch]:
            if rows := bucket.count(kind):
                at_once = tiles.rows_at_once(gpu, columns, rows)
                tiling = {"TOKENS": at_once, "num_warps": tiles.warps_for(at_once * columns)}
                grid = ceil_div(rows, at_once), parts
                yield Launch(kernel, grid, given | tiling | {"count": count})

        return launcher

    def elementwise(self, made: Tensor, x: Buffer, **given: object) -> Launcher:
        """With no more arguments, a copy."""
        usual = {"out": self.buffers.written(made), "x": x, "other": x, "sources": self.in_order}
        plain = {"activation": 0, "before": 1.0, "after": 1.0, "HOW": "alone", "BROADCASTS": False}
        sizes = {"width": made.width, "COLUMNS": PART_COLUMNS}
        parts = ceil_div(made.width, PART_COLUMNS)
        return self.each_row(elementwise, made.rows, parts, **usual | plain | sizes | given)
