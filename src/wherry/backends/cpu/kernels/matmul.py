"""The matmul: panels of weights times tiles of tokens.

Each output is one lane's sum over the columns, first to last, so it does not depend on which path,
tile or thread computed it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.blocks import E4M3_SHORTFALL, load_floats
from wherry.backends.cpu.kernels.experts import GROUP_BYTES, GROUP_FIELDS
from wherry.backends.cpu.kernels.strips import PackedBlock, Totals, Unpacked, add_strip
from wherry.backends.cpu.lang import F32, I64, Index, Kernel, Pointer, Value, Variable
from wherry.backends.cpu.panels import STRIP, VECTORS, FloatPanel, IntegerPanel, Panel
from wherry.units import ceil_div

# How far ahead of the arithmetic the weights are fetched, in bytes.
_AHEAD = 2048
_LINE = 64
# For this many tiles of tokens, weights are unpacked in registers as they are used.
_FEW_TILES = 2
# For more, about this many bytes are unpacked at a time, and stay in the nearest cache.
_UNPACKED_BYTES = 12 << 10


class _Job(NamedTuple):
    """Panels `first` to `last` of one matrix. `bias` and `residual` may be null."""

    out: Pointer
    weights: Pointer
    tiles: Pointer
    tokens: Value
    bias: Pointer
    residual: Pointer
    scale: Value
    first: Value
    last: Value


def matmul(isa: Isa, panel: Panel) -> Kernel:
    """An item is a panel."""
    k = Kernel(f"matmul_{panel.format.name}")
    out, weights, tiles, count = k.pointers("out", "weights", "tiles", "count")
    bias, residual = k.pointers("bias", "residual")
    job = _Job(
        out, weights, tiles, count.load(I64), bias, residual, k.real("scale"), k.first, k.last
    )
    _Matmul(isa, k, panel, job, k.integers("blocks", "panels", "stride")).write()
    return k


def experts_matmul(isa: Isa, panel: Panel) -> Kernel:
    """An item is a panel of one of the experts in use. All of them are stored as one matrix."""
    k = Kernel(f"experts_{panel.format.name}")
    out, weights, tiles, groups = k.pointers("out", "weights", "tiles", "groups")
    bias, expert_scales, null = k.pointers("bias", "expert_scales", "residual")
    blocks, _, stride = sizes = k.integers("blocks", "panels", "stride")
    (each,) = k.integers("expert_panels")
    stored = panel.block_bytes if isinstance(panel, FloatPanel) else panel.part_bytes
    for index in k.loop(k.first // each, ((k.last - 1) // each + 1).min(groups.load(I64))):
        record = groups + index * GROUP_BYTES + 8
        expert, row, count, tile_row = (record.load(I64, 8 * n) for n in range(GROUP_FIELDS))
        job = _Job(
            out + row * stride,
            weights + expert * each * blocks * stored,
            tiles + tile_row * blocks * (panel.columns // STRIP * panel.activations.size),
            count,
            bias + bias.is_set().select(expert * each * (panel.rows * 4), 0),
            null,
            expert_scales.load(F32, expert * 4),
            (k.first - index * each).max(0),
            (k.last - index * each).min(each),
        )
        _Matmul(isa, k, panel, job, sizes).write()
    return k


class _Matmul:
    def __init__(self, isa: Isa, k: Kernel, panel: Panel, job: _Job, sizes: list[Value]) -> None:
        self._isa, self._k, self._panel, self._job = isa, k, panel, job
        self._blocks, self._panels, self._stride = sizes
        self._block_strips = panel.columns // STRIP

    def write(self) -> None:
        k, panel = self._k, self._panel
        if isinstance(panel, FloatPanel):
            self._floats(panel)
        else:
            with k.when(self._job.tokens <= _FEW_TILES * self._isa.tile):
                self._few_tiles(panel)
            with k.when(self._job.tokens > _FEW_TILES * self._isa.tile):
                self._many_tiles(panel)
        self._finish()

    def _floats(self, panel: FloatPanel) -> None:
        k = self._k
        for start, size in self._each_tile():
            for item in self._items():
                totals = self._zeros(size)
                for index in k.loop(0, self._blocks):
                    self._add_floats(panel, self._block(item, index), start, index, totals)
                self._store(totals, item, start)

    def _add_floats(
        self, panel: FloatPanel, block: Pointer, start: Value, index: Value, totals: Totals
    ) -> None:
        isa, k, format = self._isa, self._k, panel.format
        column_bytes, unrolled = panel.rows * format.value_bytes, 4
        sums = self._zeros(len(totals)) if format.scale else totals
        for strip in k.loop(0, self._block_strips):
            records = self._records(start, index * self._block_strips + strip, len(totals))
            for first in k.loop(0, STRIP, unrolled):
                columns = block + (strip * STRIP + first) * column_bytes
                if len(totals) >= isa.reading.prefetches_from:
                    _prefetch(columns + _AHEAD, unrolled * column_bytes)
                for column in range(unrolled):
                    weights = self._halves(
                        load_floats(isa, format, columns + column * column_bytes, panel.rows)
                    )
                    for record, token_sums in zip(records, sums, strict=True):
                        x = (record + first * 4).load(F32, column * 4)
                        for vector, total in zip(weights, token_sums, strict=True):
                            total.value = isa.fma(vector, x, total.value)
        if format.scale:
            scales = block.load(F32[panel.rows], format.scale.byte * panel.rows) * E4M3_SHORTFALL
            for token_sums, token_totals in zip(sums, totals, strict=True):
                for scale, part, total in zip(
                    self._halves(scales), token_sums, token_totals, strict=True
                ):
                    total.value = isa.fma(part.value, scale, total.value)

    def _few_tiles(self, panel: IntegerPanel) -> None:
        """Memory is read in order, and a later tile finds the panel in cache."""
        k, job, rest = self._k, self._job, self._job.first
        if self._isa.reading.pairs_panels:
            # Only one token leaves the registers for a second panel.
            pairs = job.tokens.equals(1).select((job.last - job.first) // 2, 0)
            for item in k.loop(job.first, job.first + pairs):
                self._packed(panel, [item, item + pairs], 0, 1)
            rest += 2 * pairs
        for item in k.loop(rest, job.last):
            for start, size in self._each_tile():
                self._packed(panel, [item], start, size)

    def _packed(self, panel: IntegerPanel, items: list[Value], start: Index, size: int) -> None:
        """Multiplies whole panels, side by side, with one tile."""
        isa, k, ahead = self._isa, self._k, _AHEAD // len(items)
        strip_share = ceil_div(panel.part_bytes, self._block_strips)
        totals = [self._zeros(size) for _ in items]
        for index in k.loop(0, self._blocks):
            parts = [self._parts(panel, item, index) for item in items]
            blocks = [PackedBlock(isa, k, panel, own) for own in parts]
            for strip in self._each_strip():
                records = self._records(start, index * self._block_strips + strip, size)
                for own_parts, block, own_totals in zip(parts, blocks, totals, strict=True):
                    if size >= isa.reading.prefetches_from:
                        for part in own_parts:
                            _prefetch(part + ahead + strip * strip_share, strip_share)
                    add_strip(isa, panel, block.strip(strip), records, own_totals)
        for item, own_totals in zip(items, totals, strict=True):
            self._store(own_totals, item, start)

    def _many_tiles(self, panel: IntegerPanel) -> None:
        """A run of columns is done for all of the panels, while its activations are in cache."""
        isa, k = self._isa, self._k
        run = max(1, _UNPACKED_BYTES // (Unpacked.strip_bytes(panel) * self._block_strips))
        unpacked = Unpacked(k, panel, run * self._block_strips)
        # The next run's weights are fetched during the first two tiles of this one.
        fetched_per_strip = _LINE * ceil_div(panel.part_bytes, 2 * _LINE * self._block_strips)
        for first in k.loop(0, self._blocks, run):
            blocks = (self._blocks - first).min(run)
            for item in self._items():
                for index in k.loop(0, blocks):
                    block = PackedBlock(isa, k, panel, self._parts(panel, item, first + index))
                    for strip in self._each_strip():
                        unpacked.keep(index * self._block_strips + strip, block.strip(strip))
                is_last = (item + 1).equals(self._job.last)
                coming = self._parts(
                    panel,
                    is_last.select(self._job.first, item + 1),
                    is_last.select(first + run, first),
                )
                for start, size in self._each_tile():
                    totals = self._zeros(size)
                    with k.when(first > 0):
                        self._load(totals, item, start)
                    share = start.min(isa.tile) // isa.tile * blocks * self._block_strips
                    for strip in k.loop(0, blocks * self._block_strips):
                        for part in coming:
                            _prefetch(
                                part + (share + strip) * fetched_per_strip,
                                fetched_per_strip,
                                near=False,
                            )
                        records = self._records(start, first * self._block_strips + strip, size)
                        add_strip(isa, panel, unpacked.strip(strip), records, totals)
                    self._store(totals, item, start)

    def _finish(self) -> None:
        k, type = self._k, F32[self._panel.rows]
        for token in k.loop(0, self._job.tokens):
            for item in self._items():
                place = self._place(item, token)
                total = Variable(self._job.out.load(type, place) * self._job.scale)
                for rows, at in ((self._job.bias, item * type.size), (self._job.residual, place)):
                    with k.when(rows.is_set()):
                        total.value += rows.load(type, at)
                self._job.out.store(total.value, place)

    def _items(self) -> Iterator[Value]:
        return self._k.loop(self._job.first, self._job.last)

    def _each_tile(self) -> Iterator[tuple[Value, int]]:
        k, tile = self._k, self._isa.tile
        for start in k.loop(0, self._job.tokens, tile):
            yield from (
                (start, size) for size in k.cases((self._job.tokens - start).min(tile), tile)
            )

    def _each_strip(self) -> Iterator[Index]:
        yield from self._k.loop(0, self._block_strips) if self._block_strips > 1 else [0]

    def _block(self, item: Value, index: Value) -> Pointer:
        return self._job.weights + (item * self._blocks + index) * self._panel.block_bytes

    def _parts(self, panel: IntegerPanel, item: Value, index: Value) -> list[Pointer]:
        return [
            panel.part(self._job.weights, self._panels, self._blocks, n, item, index)
            for n in range(VECTORS)
        ]

    def _records(self, start: Index, strip: Value, size: int) -> list[Pointer]:
        """The records of the tile whose first token is `start`."""
        record_bytes, strips = self._panel.activations.size, self._blocks * self._block_strips
        first = self._job.tiles + (strips * start + strip * self._isa.tile) * record_bytes
        return [first + token * record_bytes for token in range(size)]

    def _place(self, item: Value, token: Index) -> Value:
        return self._stride * token + item * self._panel.rows * 4

    def _halves(self, rows: Value) -> list[Value]:
        lanes = self._isa.lanes
        return [rows.shuffle(range(n * lanes, (n + 1) * lanes)) for n in range(VECTORS)]

    def _zeros(self, size: int) -> Totals:
        return [[self._k.zero(F32[self._isa.lanes]) for _ in range(VECTORS)] for _ in range(size)]

    def _outputs(
        self, totals: Totals, item: Value, start: Index
    ) -> Iterator[tuple[Variable, Pointer]]:
        for token, token_totals in enumerate(totals):
            row = self._job.out + self._place(item, start + token)
            yield from (
                (total, row + n * 4 * self._isa.lanes) for n, total in enumerate(token_totals)
            )

    def _load(self, totals: Totals, item: Value, start: Index) -> None:
        for total, address in self._outputs(totals, item, start):
            total.value = address.load(F32[self._isa.lanes])

    def _store(self, totals: Totals, item: Value, start: Index) -> None:
        for total, address in self._outputs(totals, item, start):
            address.store(total.value)


def _prefetch(start: Pointer, size: int, near: bool = True) -> None:
    for line in range(0, size, _LINE):
        start.prefetch(line, near=near)
