"""The form in which every back end's kernels read a LoRA adapter.

It starts with a record for each of the graph's ops: the offsets of its two matrices, and its rank.
Both are in 16-bit floats. The first has a row for each rank. The second is in panels of outputs,
each of which goes rank by rank.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from wherry.graph.adapters import LowRank
from wherry.graph.graph import Graph
from wherry.graph.ops import Linear
from wherry.protocol.step import Floats
from wherry.system.native import Memory
from wherry.units import round_up

RECORD_BYTES, PANEL_OUTPUTS, ALIGNMENT = 24, 32, 64
# Ranks are padded to a multiple of this.
RANK_UNIT = 4


def packed(graph: Graph, changes: Mapping[int, LowRank]) -> Memory:
    records = np.zeros((len(graph.ops), 3), np.int64)
    own = {n: change for n, change in changes.items() if isinstance(graph.ops[n], Linear)}
    end = round_up(records.nbytes, ALIGNMENT)
    for place, change in own.items():
        rank = round_up(change.rank, RANK_UNIT)
        middle = end + round_up(2 * rank * change.down.columns, ALIGNMENT)
        records[place] = end, middle, rank
        end = middle + 2 * rank * round_up(change.up.rows, PANEL_OUTPUTS)
    memory = Memory(end)
    records_of(graph, memory)[:] = records
    for place, change in own.items():
        start, middle, rank = records[place]
        down, up = change.down.floats(), change.scale * change.up.floats()
        up = np.pad(up, ((0, -len(up) % PANEL_OUTPUTS), (0, rank - change.rank)))
        panels = up.reshape(-1, PANEL_OUTPUTS, rank).swapaxes(1, 2)
        for at, floats in (start, down), (middle, panels):
            halves = floats.astype(np.float16).ravel()
            memory.bytes[at : at + halves.nbytes] = halves.view(np.uint8)
        for weight in change.down, change.up:
            weight.release(range(weight.rows))
    return memory


def records_of(graph: Graph, adapter: Memory) -> NDArray[np.int64]:
    return adapter.bytes[: len(graph.ops) * RECORD_BYTES].view(np.int64).reshape(-1, 3)


def low_rank_product(graph: Graph, adapter: Memory, op: Linear, x: Floats) -> Floats:
    """What the adapter adds to a matmul, in plain NumPy."""
    start, middle, rank = records_of(graph, adapter)[graph.places[op.out]].tolist()
    outputs = round_up(op.out.width, PANEL_OUTPUTS)
    down = np.frombuffer(adapter.bytes, np.float16, rank * op.x.width, start)
    up = np.frombuffer(adapter.bytes, np.float16, rank * outputs, middle)
    panels = up.reshape(outputs // PANEL_OUTPUTS, rank, PANEL_OUTPUTS)
    product = x @ down.reshape(rank, op.x.width).T @ np.hstack(list(panels))
    return np.asarray(product[:, : op.out.width], np.float32)
