"""How matrices and activations lie in memory for the product kernels.

A panel is a few rows of a matrix, interleaved so that each row has one lane of a vector. A *quad*
is a vector with four small integers of each row, one to a byte of the row's 32-bit lane.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.lang import Value
from wherry.units import ceil_div
from wherry.weights.formats import BlockFormat, Field, FloatFormat, Format

# Columns that one round of a product's inner loop covers.
STRIP = 32
STRIP_QUADS = STRIP // 4
_EVERY_BYTE = 0x01010101


def byte_mask(width: int, shift: int = 0) -> int:
    return ((1 << width) - 1 << shift) * _EVERY_BYTE


def shifted(x: Value, left: int) -> Value:
    return x << left if left > 0 else x >> -left if left else x


@dataclass(frozen=True)
class Planes:
    """`quads` quads of `bits`-bit numbers, packed with no waste as planes of 8, 4, 2 and 1 bits."""

    bits: int
    quads: int

    @property
    def vectors(self) -> int:
        return sum(ceil_div(self.quads * width, 8) for width in self._widths)

    @property
    def _widths(self) -> list[int]:
        return [width for width in (8, 4, 2, 1) if self.bits & width]

    def _places(self, quad: int) -> list[tuple[int, int, int, int]]:
        """For each plane: its width, its lowest bit in the number, the vector, the bit there."""
        places, low, first_vector = [], 0, 0
        for width in self._widths:
            vector, shift = divmod(quad * width, 8)
            places.append((width, low, first_vector + vector, shift))
            low += width
            first_vector += ceil_div(self.quads * width, 8)
        return places

    def pack(self, quads: Sequence[Value]) -> list[Value]:
        vectors = [quads[0].like(0)] * self.vectors
        for index, quad in enumerate(quads):
            for width, low, vector, shift in self._places(index):
                vectors[vector] |= shifted(quad, shift - low) & byte_mask(width, shift)
        return vectors

    def unpack(self, load: Callable[[int], Value], quad: int) -> Value:
        first, *others = (
            shifted(load(vector), low - shift) & byte_mask(width, low)
            for width, low, vector, shift in self._places(quad)
        )
        for other in others:
            first |= other
        return first


@dataclass(frozen=True)
class Activations:
    """One token's record for `columns` columns. A tile's records for those columns lie together.

    Floats stay floats. Otherwise there are `columns` signed bytes, their scale, and the sums that
    a weight's offsets multiply: in a strip, one float already scaled and one integer times `-zero`;
    in a longer block, 16-bit sums of every 16 columns and of every 32.
    """

    columns: int
    quantized: bool = True
    zero: int = 0

    @property
    def scale_at(self) -> int:
        return self.columns

    def sums_at(self, group: int) -> int:
        return self.scale_at + 4 + (0 if group == STRIP else 2 * self.columns // STRIP)

    @property
    def zero_sum_at(self) -> int:
        return self.sums_at(STRIP) + 4

    @property
    def size(self) -> int:
        if not self.quantized:
            return 4 * self.columns
        if self.columns == STRIP:
            return self.zero_sum_at + 4
        return self.sums_at(16) + 2 * self.columns // 16


@dataclass(frozen=True)
class FloatPanel:
    """Two vectors of rows, column by column, in the file's own precision."""

    format: FloatFormat
    lanes: int
    activations = Activations(STRIP, quantized=False)

    @property
    def rows(self) -> int:
        return 2 * self.lanes

    @property
    def block_bytes(self) -> int:
        return STRIP * self.rows * self.format.block_bytes


@dataclass(frozen=True)
class IntegerPanel:
    """Per block: its 16-bit floats, its groups' scales and offsets, then its strips of codes."""

    format: BlockFormat
    lanes: int

    @property
    def rows(self) -> int:
        return self.lanes

    @property
    def activations(self) -> Activations:
        block = self.format.block
        return Activations(block, zero=self.format.codes.zero if block == STRIP else 0)

    @property
    def halves(self) -> list[int]:
        """Where the file's block has its floats: the scale, then any offset or offsets' scale."""
        places = (self.format.scale, self.format.offset, self.format.offset_scale)
        return [place for place in places if place is not None]

    @property
    def group_fields(self) -> list[Field]:
        return [field for field in (self.format.group_scales, self.format.group_offsets) if field]

    @property
    def group_planes(self) -> Planes:
        fields = self.group_fields
        return Planes(fields[0].bits if fields else 0, sum(field.count // 4 for field in fields))

    @property
    def code_planes(self) -> Planes:
        return Planes(self.format.codes.bits, STRIP_QUADS)

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def groups_at(self) -> int:
        return len(self.halves) * 2 * self.lanes

    @property
    def codes_at(self) -> int:
        return self.groups_at + self.group_planes.vectors * self.vector_bytes

    @property
    def strip_bytes(self) -> int:
        return self.code_planes.vectors * self.vector_bytes

    @property
    def block_bytes(self) -> int:
        return self.codes_at + self.format.block // STRIP * self.strip_bytes


Panel = FloatPanel | IntegerPanel


def panel_for(format: Format, isa: Isa) -> Panel:
    if isinstance(format, FloatFormat):
        return FloatPanel(format, isa.lanes)
    assert isinstance(format, BlockFormat), "the graph admits only formats that can be run"
    return IntegerPanel(format, isa.lanes)
