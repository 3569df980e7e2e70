"""Brings a graph's weights into the layouts that the kernels read."""

import mmap
from collections.abc import Callable, Iterable
from itertools import starmap
from typing import NamedTuple

import numpy as np

from wherry.backends.cpu.commands import Call, CommandList, Count, Work
from wherry.backends.cpu.kernels.repack import repack
from wherry.backends.cpu.kernels.rows import row_stride
from wherry.backends.cpu.panels import STRIP, FloatPanel, Panel, panel_for
from wherry.backends.cpu.thread_pool import ThreadPool
from wherry.errors import NoRoomError, WherryError
from wherry.protocol.phases import timed
from wherry.protocol.step import Floats
from wherry.system.disk_cache import DiskCache, source_digest
from wherry.system.files import FileStamp
from wherry.system.native import MappedFile, Memory
from wherry.system.weight_cache import Contents, WeightCache
from wherry.units import ceil_div, round_up
from wherry.weights.tensor import Bytes, Weight

# No more than this much of the file is in memory beside its repacked copy.
_SLICE_BYTES = 16 << 20
# The most weights that a thread takes at once. Floats are read again for each tile of tokens, so
# they must stay in its L2 cache. Integers are read once, and long streams are faster.
_MOST_FLOAT_BYTES, _MOST_INTEGER_BYTES = 256 << 10, 4 << 20
# Fewer take hardly longer than claiming them does.
_LEAST_BYTES = 16 << 10
# Fewer are repacked in less time than the rest of a load takes.
_LEAST_CACHED = 100 * 10**6
# Only writes of whole huge pages leave huge pages in the system's cache.
_WRITE_BYTES = 64 << 20
_REPACKING = ("backends/cpu/**/*.py", "graph/*.py", "models/**/*.py", "weights/*.py")

# A layout, and the counts of panels and of their blocks.
_Shape = tuple[Panel, int, int]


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


class Matrices:
    """A graph's matrices, mapped from the weight cache or else repacked into private memory.

    They lie end to end in the order of their use, so that a step reads one stream.
    """

    def __init__(
        self,
        weights: Iterable[Weight],
        pool: ThreadPool,
        sources: tuple[FileStamp, ...],
        cache: WeightCache | None,
        is_paged: bool,
    ) -> None:
        """If `is_paged`, they do not fit in memory, and are repacked straight into the cache."""
        self._pool, self._shapes, offsets = pool, dict[Weight, _Shape](), [0]
        for weight in dict.fromkeys(weights):
            layout = panel_for(weight.format, pool.compiler.isa)
            panels, blocks = (
                ceil_div(weight.rows, layout.rows),
                ceil_div(weight.columns, layout.columns),
            )
            self._shapes[weight] = layout, panels, blocks
            offsets.append(offsets[-1] + _padded_size(self._shapes[weight]))
        described = repr([(w.name, w.shape, shape) for w, shape in self._shapes.items()])
        self._contents = Contents(
            sources, DiskCache.name_of(described), source_digest(_REPACKING), offsets[-1]
        )
        pays = cache and sources and (is_paged or _LEAST_CACHED <= offsets[-1] <= cache.max_bytes)
        self._cache = cache if pays else None
        mapped = self._cache and self._map(self._cache, is_paged)
        self._memory = memory = mapped or Memory(offsets[-1])
        pairs = zip(self._shapes.items(), offsets, strict=False)
        self.by_weight = {weight: Matrix(*shape, memory, at) for (weight, shape), at in pairs}
        if not mapped:
            for weight, matrix in self.by_weight.items():
                with timed("repack"):
                    _repack(weight, matrix, pool)

    @property
    def mapped_bytes(self) -> int:
        return self._contents.size * isinstance(self._memory, MappedFile)

    @property
    def is_unsaved(self) -> bool:
        return bool(self._cache) and not self.mapped_bytes

    def save(self, may_go_on: Callable[[], bool]) -> None:
        """Copies the matrices to the weight cache. Steps may run meanwhile."""
        assert self._cache
        data = self._memory.bytes
        pieces = (data[at : at + _WRITE_BYTES] for at in range(0, len(data), _WRITE_BYTES))
        self._cache.write(self._contents, pieces, may_go_on)

    def _map(self, cache: WeightCache, is_paged: bool) -> MappedFile | None:
        with timed("map"):
            mapped = cache.open(self._contents)
        if mapped and not is_paged:
            with timed("map"):
                mapped.populate()
        if mapped or not is_paged:
            return mapped
        try:
            with timed("repack"):
                cache.write(self._contents, starmap(self._repacked, self._shapes.items()))
        except OSError as error:
            raise NoRoomError(
                f"the repacked weights cannot be written ({error}); set WHERRY_CACHE"
            ) from None
        if not (mapped := cache.open(self._contents)):
            raise WherryError(
                "the repacked weights were changed as soon as they were written; try again"
            )
        return mapped

    def _repacked(self, weight: Weight, shape: _Shape) -> Bytes:
        _repack(weight, matrix := Matrix(*shape, Memory(_padded_size(shape)), 0), self._pool)
        return matrix.memory.bytes


def _padded_size(shape: _Shape) -> int:
    layout, panels, blocks = shape
    return round_up(panels * blocks * layout.block_bytes, 64)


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
