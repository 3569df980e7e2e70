"""A strip of a panel of integer weights: how it is read, and its product with a tile of tokens."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.blocks import bits_type, group_factors, real_value
from wherry.backends.cpu.kernels.matmul.job import Totals
from wherry.backends.cpu.lang import F32, I32, U8, U32, Index, Kernel, Pointer, Value, Variable
from wherry.backends.cpu.panels import (
    SCALE_AT,
    STRIP,
    STRIP_QUADS,
    VECTORS,
    BlockPanel,
    IntegerPanel,
)
from wherry.weights.formats import Field, Real


class Strip(NamedTuple):
    """A strip's two readers, each of which takes a vector of rows and an index."""

    # Unsigned bytes, four to a lane.
    quad: Callable[[int, int], Value]
    # A group's scale, and any offset.
    factors: Callable[[Index, int], list[Value]]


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
            for record, own in zip(records, sums, strict=True):
                activations = isa.spread(record, step)
                for vector, quad in enumerate(weights):
                    own[vector] = isa.add_products(codes, own[vector], quad, activations)
        for record, token_sums, token_totals in zip(records, sums, totals, strict=True):
            for vector, total in enumerate(token_totals):
                dots = isa.finished(codes, token_sums[vector])
                add_dots(isa, panel, total, dots, strip.factors(vector, group), record, group)


def add_dots(
    isa: Isa,
    panel: IntegerPanel,
    total: Variable,
    dots: Value,
    factors: list[Value],
    record: Pointer,
    group: int,
) -> None:
    """Adds a group's integer sums to a total."""
    total.value = isa.fma(dots.to(F32) * factors[0], record.load(F32, SCALE_AT), total.value)
    for offset in factors[1:]:
        scaled_sum = record.load(F32, panel.activations.scaled_sum_at(group))
        total.value = isa.fma(offset, scaled_sum, total.value)


class PackedBlock:
    """A block as it lies in its panel. Making one works out its groups' scales and offsets."""

    def __init__(self, isa: Isa, k: Kernel, panel: BlockPanel, parts: list[Pointer]) -> None:
        self._isa, self._panel, self._parts = isa, panel, parts
        count = panel.columns // STRIP * VECTORS * panel.factors
        self._factors = k.stack(F32[isa.lanes], count)
        for vector, part in enumerate(self._parts):
            self._work_out_factors(vector, part)

    def strip(self, index: Index) -> Strip:
        panel, levels = self._panel, self._panel.format.codes.levels

        def quad(vector: int, step: int) -> Value:
            planes = self._parts[vector] + panel.codes_at + index * panel.strip_bytes
            codes = panel.code_planes.unpack(partial(self._vector, planes), step)
            return self._isa.look_up(levels, codes.view(U8)).view(U32) if levels else codes

        def factors(vector: Index, group: int) -> list[Value]:
            return [
                self._factor(index, vector, n).load(F32[panel.lanes])
                for n in panel.factors_of(group)
            ]

        return Strip(quad, factors)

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
            places = [self._factor(strip, vector, n) for n in panel.factors_of(index)]
            places[0].store(scale)
            if offset is not None:
                offset = isa.fma(scale, scale.like(middle), offset) if middle else offset
                places[1].store(offset)

    def _factor(self, strip: Index, vector: Index, index: int) -> Pointer:
        size = self._panel.vector_bytes
        return (
            self._factors
            + strip * (VECTORS * self._panel.factors * size)
            + (index * VECTORS + vector) * size
        )

    def _vector(self, start: Pointer, index: int) -> Value:
        return start.load(U32[self._panel.lanes], index * self._panel.vector_bytes)


class Unpacked:
    """Strips with a byte for each weight, for many tiles of tokens to read."""

    def __init__(self, k: Kernel, panel: IntegerPanel, size: int) -> None:
        self._panel, self._memory = panel, k.stack(U8, size)
        self.strip_bytes = (STRIP_QUADS + panel.factors) * VECTORS * panel.vector_bytes

    def keep(self, strip: Value, vector: Index, quads_and_factors: list[Value]) -> None:
        for slot, value in enumerate(quads_and_factors):
            self.slot(strip, vector, slot).store(value)

    def strip(self, index: Value) -> Strip:
        panel, slot = self._panel, partial(self.slot, index)
        return Strip(
            lambda vector, step: slot(vector, step).load(U32[panel.lanes]),
            lambda vector, group: [
                slot(vector, STRIP_QUADS + n).load(F32[panel.lanes])
                for n in panel.factors_of(group)
            ],
        )

    def slot(self, strip: Value, vector: Index, slot: int) -> Pointer:
        size = self._panel.vector_bytes
        return self._memory + strip * self.strip_bytes + vector * size + slot * VECTORS * size
