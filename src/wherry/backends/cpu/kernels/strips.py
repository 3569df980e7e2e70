"""A strip of a panel of integer weights: how it is read, and its product with a tile of tokens."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.blocks import bits_type, group_factors, real_value
from wherry.backends.cpu.lang import F32, I32, U8, U32, Index, Kernel, Pointer, Value, Variable
from wherry.backends.cpu.panels import SCALE_AT, STRIP, STRIP_QUADS, VECTORS, IntegerPanel
from wherry.weights.formats import Field, Real

# By token, and then by vector of rows.
Totals = list[list[Variable]]


class Strip(NamedTuple):
    """A strip's two readers, each of which takes a vector of rows and an index."""

    # Unsigned bytes, four to a lane.
    quad: Callable[[int, int], Value]
    # The groups' scales, and then any offsets.
    factor: Callable[[int, int], Value]


def add_strip(
    isa: Isa, panel: IntegerPanel, strip: Strip, records: list[Pointer], totals: Totals
) -> None:
    layout, codes = panel.activations, panel.codes
    steps, zero = codes.size // 4, totals[0][0].value.view(I32).like(0)
    for group in range(layout.groups):
        sums = [
            [record.load(I32, layout.first_sum_at(group)).splat(isa.lanes) if codes.zero else zero]
            * VECTORS
            for record in records
        ]
        for step in range(group * steps, (group + 1) * steps):
            weights = [strip.quad(vector, step) for vector in range(VECTORS)]
            for record, token_sums in zip(records, sums, strict=True):
                activations = isa.spread(record, step)
                for vector, quad in enumerate(weights):
                    token_sums[vector] = isa.add_products(
                        codes, token_sums[vector], quad, activations
                    )
        for record, token_sums, token_totals in zip(records, sums, totals, strict=True):
            for vector, total in enumerate(token_totals):
                dots = isa.finished(codes, token_sums[vector]).to(F32) * strip.factor(vector, group)
                total.value = isa.fma(dots, record.load(F32, SCALE_AT), total.value)
                if layout.has_offsets:
                    offset = strip.factor(vector, layout.groups + group)
                    total.value = isa.fma(
                        offset, record.load(F32, layout.scaled_sum_at(group)), total.value
                    )


def _factor_count(panel: IntegerPanel) -> int:
    """The number of factors for one vector of rows, in one strip."""
    return panel.activations.groups * (1 + panel.has_offsets)


class PackedBlock:
    """A block as it lies in its panel. Making one works out its groups' scales and offsets."""

    def __init__(self, isa: Isa, k: Kernel, panel: IntegerPanel, parts: list[Pointer]) -> None:
        self._isa, self._panel, self._parts = isa, panel, parts
        count = panel.columns // STRIP * VECTORS * _factor_count(panel)
        self._factors = k.stack(F32[isa.lanes], count)
        for vector, part in enumerate(self._parts):
            self._work_out_factors(vector, part)

    def strip(self, index: Index) -> Strip:
        panel, levels = self._panel, self._panel.format.codes.levels

        def quad(vector: int, step: int) -> Value:
            planes = self._parts[vector] + panel.codes_at + index * panel.strip_bytes
            codes = panel.code_planes.unpack(partial(self._vector, planes), step)
            return self._isa.look_up(levels, codes.view(U8)).view(U32) if levels else codes

        return Strip(quad, lambda vector, n: self._factor(index, vector, n).load(F32[panel.lanes]))

    def _work_out_factors(self, vector: int, part: Pointer) -> None:
        isa, panel = self._isa, self._panel

        @cache
        def real(real: Real) -> Value:
            bits = part.load(bits_type(real.size)[isa.lanes], panel.real_at(real))
            return real_value(isa, real, bits)

        @cache
        def quad(index: int) -> Value:
            return panel.group_planes.unpack(partial(self._vector, part + panel.groups_at), index)

        def number(field: Field, group: int) -> Value:
            index, byte = divmod(panel.group_fields.index(field) * field.count + group, 4)
            numbers, count = quad(index).view(U8), 4 * isa.lanes
            order = [count if lane % 4 else lane + byte for lane in range(count)]
            return (numbers.shuffle(order, numbers.like(0)).view(I32) - field.zero).to(F32)

        groups, middle = panel.activations.groups, panel.codes.zero - panel.format.codes.zero
        for group in range(panel.format.groups):
            scale, offset = group_factors(panel.format, group, real, number)
            strip, index = divmod(group, groups)
            self._factor(strip, vector, index).store(scale)
            if offset is not None:
                offset = isa.fma(scale, scale.like(middle), offset) if middle else offset
                self._factor(strip, vector, groups + index).store(offset)

    def _factor(self, strip: Index, vector: int, index: int) -> Pointer:
        size = self._panel.vector_bytes
        return (
            self._factors
            + strip * (VECTORS * _factor_count(self._panel) * size)
            + (index * VECTORS + vector) * size
        )

    def _vector(self, start: Pointer, index: int) -> Value:
        return start.load(U32[self._panel.lanes], index * self._panel.vector_bytes)


class Unpacked:
    """Strips with a byte for each weight, for many tiles of tokens to read."""

    def __init__(self, k: Kernel, panel: IntegerPanel, strips: int) -> None:
        self._panel = panel
        self._memory = k.stack(U8, strips * self.strip_bytes(panel))

    @staticmethod
    def strip_bytes(panel: IntegerPanel) -> int:
        return (STRIP_QUADS + _factor_count(panel)) * VECTORS * panel.vector_bytes

    def keep(self, index: Value, strip: Strip) -> None:
        for vector in range(VECTORS):
            values = [strip.quad(vector, step) for step in range(STRIP_QUADS)]
            values += [strip.factor(vector, n) for n in range(_factor_count(self._panel))]
            for slot, value in enumerate(values):
                self._slot(index, vector, slot).store(value)

    def strip(self, index: Value) -> Strip:
        lanes = self._panel.lanes
        return Strip(
            lambda vector, step: self._slot(index, vector, step).load(U32[lanes]),
            lambda vector, n: self._slot(index, vector, STRIP_QUADS + n).load(F32[lanes]),
        )

    def _slot(self, index: Value, vector: int, slot: int) -> Pointer:
        start = self._memory + index * self.strip_bytes(self._panel)
        return start + (slot * VECTORS + vector) * self._panel.vector_bytes
