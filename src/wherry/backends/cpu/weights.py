"""Brings a graph's weights into the layouts that the kernels read."""

import mmap
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from wherry.backends.cpu.commands import Call, CommandList, Count, Work
from wherry.backends.cpu.kernels.repack import repack
from wherry.backends.cpu.kernels.rows import row_stride
from wherry.backends.cpu.panels import STRIP, FloatPanel, Panel, panel_for
from wherry.backends.cpu.thread_pool import ThreadPool
from wherry.protocol.phases import timed
from wherry.protocol.step import Floats
from wherry.system.native import Memory
from wherry.units import ceil_div, round_up
from wherry.weights.tensor import Weight

# No more than this much of the file is in memory beside its repacked copy.
_SLICE_BYTES = 16 << 20
# The most weights that a thread takes at once. Floats are read again for each tile of tokens, so
# they must stay in its L2 cache. Integers are read once, and long streams are faster.
_MOST_FLOAT_BYTES, _MOST_INTEGER_BYTES = 256 << 10, 4 << 20
# Fewer take hardly longer than claiming them does.
_LEAST_BYTES = 16 << 10


class Matrix(NamedTuple):
    layout: Panel
    panels: int
    blocks: int
    memory: Memory
    offset: int

    @property
    def panel_bytes(self) -> int:
        return self.blocks * self.layout.block_bytes

    @property
    def size(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def strips(self) -> int:
        return self.blocks * self.layout.columns // STRIP

    @property
    def address(self) -> int:
        return self.memory.address + self.offset

    @property
    def arguments(self) -> dict[str, int]:
        """The matrix as a matmul's arguments."""
        return {"weights": self.address, "blocks": self.blocks, "panels": self.panels}

    def work(self, count: Count, panels: int) -> Work:
        most = _MOST_FLOAT_BYTES if isinstance(self.layout, FloatPanel) else _MOST_INTEGER_BYTES
        least, most = (max(1, size // self.panel_bytes) for size in (_LEAST_BYTES, most))
        return Work(count, panels, least, most)


def load_matrices(weights: Iterable[Weight], pool: ThreadPool) -> dict[Weight, Matrix]:
    """The matrices lie end to end in the order of their use, so that a step reads one stream."""
    shapes: dict[Weight, tuple[Panel, int, int]] = {}
    offsets, size = [], 0
    for weight in dict.fromkeys(weights):
        layout = panel_for(weight.format, pool.compiler.isa)
        panels = ceil_div(weight.rows, layout.rows)
        blocks = ceil_div(weight.columns, layout.columns)
        shapes[weight] = layout, panels, blocks
        offsets.append(size)
        size = round_up(size + panels * blocks * layout.block_bytes, 64)
    memory = Memory(size)
    matrices = {w: Matrix(*shapes[w], memory, at) for w, at in zip(shapes, offsets, strict=True)}
    for weight, matrix in matrices.items():
        with timed("repack"):
            _repack(weight, matrix, pool)
    return matrices


def _repack(weight: Weight, matrix: Matrix, pool: ThreadPool) -> None:
    code, rows = pool.compiler.compiled(repack, matrix.layout), matrix.layout.rows
    with timed("read"):
        source = weight.raw()
    at_once = max(1, _SLICE_BYTES // matrix.panel_bytes)
    for start in range(0, matrix.panels, at_once):
        count = min(at_once, matrix.panels - start)
        with timed("read"):
            # Otherwise the disk's time would count as repacking.
            source[start * rows : (start + count) * rows].reshape(-1)[:: mmap.PAGESIZE].max()
        arguments = {
            "out": matrix.address,
            "source": source.ctypes.data,
            "start": start,
            "rows": weight.rows,
            "columns": weight.columns,
            "panel_bytes": matrix.panel_bytes,
        }
        pool.run(CommandList([Call(code, Work(Count(count)), matrix.memory, arguments)]))
        weight.release(range(start * rows, min((start + count) * rows, weight.rows)))


def padded_vector(values: Floats) -> Memory:
    memory = Memory(row_stride(len(values)))
    memory.bytes.view(np.float32)[: len(values)] = values
    return memory
