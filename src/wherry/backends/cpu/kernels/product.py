"""The matrix product: panels of weights times tiles of tokens.

Each output is one lane's sum over the blocks, first to last, so it does not depend on which tile
or thread computed it.
"""

from collections.abc import Callable
from functools import partial

from wherry.backends.cpu.isa import Group, Isa
from wherry.backends.cpu.kernels.blocks import load_floats
from wherry.backends.cpu.lang import (
    F32,
    I32,
    I64,
    U16,
    U32,
    Index,
    Kernel,
    Pointer,
    Value,
    Variable,
)
from wherry.backends.cpu.panels import STRIP, FloatPanel, IntegerPanel, Panel

# How far ahead of the arithmetic the weights are fetched, in bytes.
_AHEAD = 2048
_LINE = 64


def product(isa: Isa, panel: Panel) -> Kernel:
    """An item is a panel. `bias` and `residual` may be null."""
    k = Kernel(f"product_{panel.format.name}")
    out, weights, tiles, count = k.pointers("out", "weights", "tiles", "count")
    bias, residual = k.pointers("bias", "residual")
    blocks, stride = k.integers("blocks", "stride")
    tokens, record_bytes = count.load(I64), panel.activations.size
    for start in k.loop(0, tokens, isa.tile):
        tile = tiles + start * blocks * record_bytes
        for size in k.cases((tokens - start).min(isa.tile), isa.tile):
            for item in k.items():
                totals = [k.zero(F32[panel.rows]) for _ in range(size)]
                for index in k.loop(0, blocks):
                    block = weights + (item * blocks + index) * panel.block_bytes
                    first = tile + index * isa.tile * record_bytes
                    records = [first + token * record_bytes for token in range(size)]
                    if isinstance(panel, FloatPanel):
                        _add_floats(isa, k, panel, block, records, totals)
                    else:
                        _IntegerBlock(isa, k, panel, block, records).add_to(totals)
                column = item * panel.rows * 4
                places = [(start + token) * stride + column for token in range(size)]
                _add_rows(k, totals, bias, [column] * size)
                _add_rows(k, totals, residual, places)
                for total, place in zip(totals, places, strict=True):
                    out.store(total.value, place)
    return k


def _add_rows(k: Kernel, totals: list[Variable], rows: Pointer, places: list[Value]) -> None:
    with k.when(rows.is_set()):
        for total, place in zip(totals, places, strict=True):
            total.value += rows.load(total.value.type, place)


def _prefetch(weights: Pointer, size: int) -> None:
    for line in range(0, size, _LINE):
        weights.prefetch(_AHEAD + line)


def _add_floats(
    isa: Isa,
    k: Kernel,
    panel: FloatPanel,
    block: Pointer,
    records: list[Pointer],
    totals: list[Variable],
) -> None:
    column_bytes, unrolled = panel.block_bytes // STRIP, 4
    for start in k.loop(0, STRIP, unrolled):
        columns = block + start * column_bytes
        _prefetch(columns, unrolled * column_bytes)
        for column in range(unrolled):
            weights = load_floats(isa, panel.format, columns + column * column_bytes, panel.rows)
            for record, total in zip(records, totals, strict=True):
                x = (record + start * 4).load(F32, column * 4)
                total.value = isa.fma(weights, x, total.value)


class _IntegerBlock:
    """One block of a panel, and each token's record for the same columns."""

    def __init__(
        self, isa: Isa, k: Kernel, panel: IntegerPanel, block: Pointer, records: list[Pointer]
    ) -> None:
        self._isa, self._k, self._panel = isa, k, panel
        self._block, self._records = block, records
        self._format, self._layout = panel.format, panel.activations

    def add_to(self, totals: list[Variable]) -> None:
        if self._format.group_scales:
            self._add_grouped(totals)
        else:
            self._add_strip(totals)

    def _add_strip(self, totals: list[Variable]) -> None:
        isa, layout = self._isa, self._layout
        _prefetch(self._block, self._panel.block_bytes)
        starts = [self._spread(record + layout.zero_sum_at) for record in self._records]
        dots = self._dots(starts, 0, lambda _: None)
        scale, *offset = self._halves()
        for record, dot, total in zip(self._records, dots, totals, strict=True):
            both_scales = scale * record.load(F32, layout.scale_at)
            total.value = isa.fma(dot.to(F32), both_scales, total.value)
            if offset:
                scaled_sum = record.load(F32, layout.sums_at(STRIP))
                total.value = isa.fma(offset[0], scaled_sum, total.value)

    def _add_grouped(self, totals: list[Variable]) -> None:
        isa, k, panel, format = self._isa, self._k, self._panel, self._format
        groups, size = format.block // format.group, panel.vector_bytes
        _prefetch(self._block, panel.codes_at)
        multipliers = k.stack(I32[isa.lanes], groups)
        for group in range(groups):
            multipliers.store(isa.multiplier(self._group_number(0, group)), group * size)
        dots = [k.zero(I32[isa.lanes]) for _ in totals]
        for strip in k.loop(0, format.block // STRIP):
            _prefetch(self._codes(strip), panel.strip_bytes)
            here = multipliers + strip * (STRIP // format.group * size)
            sums = self._dots([dot.value for dot in dots], strip, partial(self._vector, here))
            for dot, grown in zip(dots, sums, strict=True):
                dot.value = grown

        scale, *offset_scale = self._halves()
        scales, offsets = self._group_pairs(0), self._group_pairs(1) if offset_scale else []
        for record, dot, total in zip(self._records, dots, totals, strict=True):
            if format.codes.zero:
                dot.value -= self._times_sums(scales, record) * format.codes.zero
            value = scale * dot.value.to(F32)
            if offset_scale:
                value = isa.fma(-offset_scale[0], self._times_sums(offsets, record).to(F32), value)
            total.value = isa.fma(value, record.load(F32, self._layout.scale_at), total.value)

    def _dots(
        self, totals: list[Value], strip: Index, scale: Callable[[int], Value | None]
    ) -> list[Value]:
        """Add one strip's products, group by group."""
        codes, steps = self._codes(strip), self._format.group // 4
        records = [record + strip * STRIP for record in self._records]

        def group(index: int) -> Group:
            first = index * steps
            return Group(
                steps,
                lambda step: self._panel.code_planes.unpack(self._loader(codes), first + step),
                (1 << self._format.codes.bits) - 1,
                lambda step, token: self._spread(records[token] + 4 * (first + step)),
                scale(index),
            )

        for index in range(STRIP // self._format.group):
            totals = self._isa.add_dots(totals, group(index))
        return totals

    def _group_number(self, field_index: int, group: int) -> Value:
        """Each row's scale (field 0) or offset (field 1) for one group."""
        field = self._panel.group_fields[field_index]
        quad, byte = divmod(field_index * field.count + group, 4)
        load = self._loader(self._block + self._panel.groups_at)
        codes = self._panel.group_planes.unpack(load, quad)
        return (codes >> 8 * byte & 0xFF).view(I32) - field.zero

    def _group_pairs(self, field_index: int) -> list[Value]:
        """The same numbers, two to a lane."""
        number = partial(self._group_number, field_index)
        groups = range(0, self._format.block // self._format.group, 2)
        return [number(group) & 0xFFFF | number(group + 1) << 16 for group in groups]

    def _times_sums(self, pairs: list[Value], record: Pointer) -> Value:
        sums = record + self._layout.sums_at(self._format.group)
        first, *rest = (
            self._isa.dot_pairs(pair, self._spread(sums + 4 * index))
            for index, pair in enumerate(pairs)
        )
        return sum(rest, first)

    def _halves(self) -> list[Value]:
        type = U16[self._isa.lanes]
        places = range(0, self._panel.groups_at, type.size)
        return [self._isa.from_half(self._block.load(type, place)) for place in places]

    def _codes(self, strip: Index) -> Pointer:
        return self._block + self._panel.codes_at + strip * self._panel.strip_bytes

    def _vector(self, start: Pointer, index: int) -> Value:
        return start.load(I32[self._isa.lanes], index * self._panel.vector_bytes)

    def _loader(self, start: Pointer) -> Callable[[int], Value]:
        return lambda index: self._vector(start, index).view(U32)

    def _spread(self, address: Pointer) -> Value:
        return address.load(I32).splat(self._isa.lanes)
