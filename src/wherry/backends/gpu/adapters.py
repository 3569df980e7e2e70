"""Lays out LoRA adapters in one block of a GPU's memory, and tells which matmuls they change.

Two thin matmuls run before such a one, and what they give takes the place of its residual. So its
own kernel, with any activation that is fused into it, serves every step.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from wherry.backends.adapters import ALIGNMENT, RECORD_BYTES, records_of
from wherry.backends.gpu.fusion import Matmul
from wherry.graph.graph import Graph
from wherry.graph.ops import Rows
from wherry.protocol.step import Adapter, Capacity
from wherry.units import round_up

ADAPTED_ROWS = Rows.TOKENS, Rows.OUTPUTS
# A span has its first row, its count of rows, and the offset of its adapter in the block.
ADAPTER_SPAN_FIELDS = 3
# A matmul's part has its record's offset, its first column, its step between columns, its width.
PART_FIELDS, MOST_PARTS = 4, 3
# The first thin matmul is cut into this many sums, since a few rows would not fill a GPU.
SPLITS = 8
# Offsets are signed and have 32 bits.
MOST_BYTES = (1 << 31) - 1


class AdapterBlock:
    """It starts with blank records, for the rows that have no adapter. It keeps none alive."""

    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        matmuls: Iterable[Matmul],
        adapters: Sequence[Adapter],
    ) -> None:
        sizes = [len(graph.ops) * RECORD_BYTES, *(len(each.packed.bytes) for each in adapters)]
        *starts, self.size = accumulate(round_up(size, ALIGNMENT) for size in sizes)
        self.starts = {each.key: start for each, start in zip(adapters, starts, strict=True)}
        ranks = np.zeros(len(graph.ops), np.int64)
        for each in adapters:
            ranks = np.maximum(ranks, records_of(graph, each.packed)[:, 2])
        self.rank = int(ranks.max())
        self.parts = {
            op: _parts(graph, op)
            for op in matmuls
            if any(ranks[graph.places[part.out]] for part in op.parts)
        }
        # The floats between the two thin matmuls, and after them.
        self.inner_floats = capacity.step_tokens * MOST_PARTS * SPLITS * self.rank
        self.change_floats = max(
            (graph.max_rows(op.out.rows, capacity) * change_stride(op) for op in self.parts),
            default=0,
        )


def change_stride(op: Matmul) -> int:
    return round_up(sum(part.out.width for part in op.parts), 64)


def _parts(graph: Graph, op: Matmul) -> NDArray[np.int32]:
    widths = [part.out.width for part in op.parts]
    fields = [
        (graph.places[part.out] * RECORD_BYTES, *columns, widths[n])
        for n, part in enumerate(op.parts)
        for columns in [(n, len(widths)) if op.gating else (sum(widths[:n]), 1)]
    ]
    return np.array(fields, np.int32)
