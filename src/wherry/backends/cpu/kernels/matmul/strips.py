"""Blocks and strips of integer weights: how they are read, and their product with a tile."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.blocks import bits_type, group_factors, real_value
from wherry.backends.cpu.kernels.matmul.job import Job, Tile, Totals
from wherry.backends.cpu.lang import (
    F32,
    I16,
    I32,
    U8,
    U32,
    Index,
    Kernel,
    Pointer,
    Type,
    Value,
    Variable,
)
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


class Block(NamedTuple):
    strip: Callable[[Index], Strip]
    # By vector of rows, the float that multiplies integer scales.
    scale: Callable[[int], Value]


class BlockProduct:
    """Adds a block times a tile to the tile's totals: `add` for each strip, and then `finish`.

    Where the instruction that widens a group's sums can also multiply them by its integer scale,
    the block's own scale and the offsets are left to the end. That saves a multiplication a group.
    """

    def __init__(
        self, job: Job, panel: IntegerPanel, block: Block, tile: Tile, totals: Totals
    ) -> None:
        """`tile` counts strips from the block's first."""
        self._job, self._panel, self._block, self._tile = job, panel, block, tile
        self._totals = totals
        self._unscaled = job.zeros(len(totals)) if panel.has_integer_scales else totals

    def add(self, index: Index) -> None:
        isa, panel = self._job.isa, self._panel
        strip, records, groups = (
            self._block.strip(index),
            self._tile(index),
            panel.activations.groups,
        )
        scaled: dict[tuple[int, int], Value] = {}
        for group in range(groups):
            for token, own in enumerate(self._sums(strip, records, group)):
                for vector, sums in enumerate(own):
                    total, factors = self._unscaled[token][vector], strip.factors(vector, group)
                    if not panel.has_integer_scales:
                        dots = isa.finished(panel.codes, sums)
                        add_dots(isa, panel, total, dots, factors, records[token], group)
                        continue
                    dots = isa.scaled(sums, factors[0])
                    scaled[token, vector] = dots = dots + scaled[token, vector] if group else dots
                    if group == groups - 1:
                        scale = records[token].load(F32, SCALE_AT)
                        total.value = isa.fma(dots.to(F32), scale, total.value)

    def finish(self) -> None:
        job, panel, layout = self._job, self._panel, self._panel.activations
        if not panel.has_integer_scales:
            return
        for unscaled, totals in zip(self._unscaled, self._totals, strict=True):
            for vector, (part, total) in enumerate(zip(unscaled, totals, strict=True)):
                total.value = job.isa.fma(part.value, self._block.scale(vector), total.value)
        first = self._tile(0)
        for index in range(job.block_strips * panel.has_offsets):
            for group in range(layout.groups):
                offsets = [self._block.strip(index).factors(v, group)[1] for v in range(VECTORS)]
                at = index * layout.tile * layout.size + layout.scaled_sum_at(group)
                for record, totals in zip(first, self._totals, strict=True):
                    scaled_sum = record.load(F32, at)
                    for offset, total in zip(offsets, totals, strict=True):
                        total.value = job.isa.fma(offset, scaled_sum, total.value)

    def _sums(self, strip: Strip, records: list[Pointer], group: int) -> list[list[Value]]:
        """A group's integer sums, by token and vector."""
        isa, codes, at = (
            self._job.isa,
            self._panel.codes,
            self._panel.activations.first_sum_at(group),
        )
        starts = (r.load(I32, at) if codes.zero else self._job.k.constant(I32, 0) for r in records)
        sums, steps = [[start.splat(isa.lanes)] * VECTORS for start in starts], codes.size // 4
        for step in range(group * steps, (group + 1) * steps):
            weights = [strip.quad(vector, step) for vector in range(VECTORS)]
            for record, own in zip(records, sums, strict=True):
                activations = isa.spread(record, step)
                for vector, quad in enumerate(weights):
                    own[vector] = isa.add_products(codes, own[vector], quad, activations)
        return sums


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
        self._scales: list[Value] = []
        for vector, part in enumerate(self._parts):
            self._work_out_factors(vector, part)

    @property
    def block(self) -> Block:
        return Block(self._strip, self._scales.__getitem__)

    def _strip(self, index: Index) -> Strip:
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

        def integers(field: Field, group: int, type: Type) -> Value:
            index, byte = divmod(panel.group_fields.index(field) * field.count + group, 4)
            numbers, count = quad(index).view(U8), 4 * isa.lanes
            order = [count if n % type.size else n // 4 * 4 + byte for n in range(count)]
            return numbers.shuffle(order, numbers.like(0)).view(type) - field.zero

        def number(field: Field, group: int) -> Value:
            return integers(field, group, I32).to(F32)

        self._scales.append(real(panel.format.scales[0]))
        groups, middle = panel.activations.groups, panel.codes.zero - panel.format.codes.zero
        for group in range(panel.format.groups):
            scale, offset = group_factors(panel.format, group, real, number)
            strip, index = divmod(group, groups)
            places = [self._factor(strip, vector, n) for n in panel.factors_of(index)]
            field = panel.format.group_scales
            places[0].store(
                integers(field, group, I16) if field and panel.has_integer_scales else scale
            )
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
        self._block_strips = panel.columns // STRIP
        self._scales = k.stack(F32[panel.rows], size // (self.strip_bytes * self._block_strips) + 1)

    def keep(self, strip: Value, vector: Index, quads_and_factors: list[Value]) -> None:
        for slot, value in enumerate(quads_and_factors):
            self.slot(strip, vector, slot).store(value)

    def keep_scale(self, block: Value, vector: int, scale: Value) -> None:
        self._scale(block, vector).store(scale)

    def block(self, index: Value) -> Block:
        return Block(
            lambda strip: self.strip(index * self._block_strips + strip),
            lambda vector: self._scale(index, vector).load(F32[self._panel.lanes]),
        )

    def _scale(self, block: Value, vector: int) -> Pointer:
        return self._scales + (block * VECTORS + vector) * self._panel.vector_bytes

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
