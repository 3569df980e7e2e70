"""The layout of matrices and activations for the matmul kernels.

A panel is a few rows of a matrix, interleaved so that each row has one lane of a vector. A *quad*
is a vector with four small integers of each row, one to a byte of the row's 32-bit lane.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from wherry.backends.cpu.isa import Codes, Isa
from wherry.backends.cpu.lang import Index, Pointer, Value
from wherry.units import ceil_div
from wherry.weights.formats import BlockFormat, Field, FloatFormat, Format, GridFormat, Real

# Columns that one round of a matmul's inner loop covers.
STRIP = 32
STRIP_QUADS = STRIP // 4
# Where a record has its scale.
SCALE_AT = STRIP
# Vectors of rows in a panel. They share each load of activations.
VECTORS = 2
_EVERY_BYTE = 0x01010101


def byte_mask(width: int, shift: int = 0) -> int:
    return ((1 << width) - 1 << shift) * _EVERY_BYTE


def shifted(x: Value, left: int) -> Value:
    return x << left if left > 0 else x >> -left if left else x


@dataclass(frozen=True)
class Planes:
    """`quads` quads of `bits`-bit numbers, packed with no waste.

    As many as can lie whole in a byte do, since those are the cheapest to take out. The others are
    spread over the bits that are left at the bytes' tops.
    """

    bits: int
    quads: int

    @property
    def vectors(self) -> int:
        return ceil_div(self.quads * self.bits, 8)

    def _places(self, quad: int) -> list[tuple[int, int, int, int]]:
        """A quad's pieces: each one's width, lowest bit in the number, vector, and bit there."""
        whole, spare = divmod(8, self.bits)
        if quad < whole * self.vectors:
            return [(self.bits, 0, quad // whole, quad % whole * self.bits)]
        places, first, low = [], (quad - whole * self.vectors) * self.bits, 0
        while low < self.bits:
            vector, at = divmod(first + low, spare)
            places.append((min(self.bits - low, spare - at), low, vector, 8 - spare + at))
            low += places[-1][0]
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
    """One token's record for a strip. A tile's records for that strip lie together.

    Floats stay floats. Otherwise there are signed bytes and their scale, then for each group the
    integer that its sums start from, and the scaled sum that a weight's offset multiplies.
    """

    # How many tokens' records lie together.
    tile: int
    codes: Codes | None = None
    has_offsets: bool = False

    @property
    def groups(self) -> int:
        return STRIP // self.codes.size if self.codes else 0

    @property
    def has_first_sums(self) -> bool:
        return bool(self.codes and self.codes.zero)

    def first_sum_at(self, group: int) -> int:
        return SCALE_AT + 4 + 4 * group

    def scaled_sum_at(self, group: int) -> int:
        return self.first_sum_at(self.groups * self.has_first_sums + group)

    @property
    def size(self) -> int:
        return self.scaled_sum_at(self.groups * self.has_offsets) if self.codes else 4 * STRIP


@dataclass(frozen=True)
class FloatPanel:
    """A block holds its columns in the file's own precision, and then any scales."""

    format: FloatFormat
    lanes: int
    tile: int

    @property
    def activations(self) -> Activations:
        return Activations(self.tile)

    @property
    def rows(self) -> int:
        return VECTORS * self.lanes

    @property
    def columns(self) -> int:
        return max(STRIP, self.format.block)

    @property
    def block_bytes(self) -> int:
        return self.rows * self.format.row_bytes(self.columns)


@dataclass(frozen=True)
class IntegerPanel(ABC):
    """A block has a part for each vector of rows."""

    format: BlockFormat | GridFormat
    lanes: int
    tile: int
    # Whether a group's scale is applied to its sums while they are integers.
    has_integer_scales: bool = False

    @property
    @abstractmethod
    def codes(self) -> Codes: ...

    @property
    @abstractmethod
    def part_bytes(self) -> int: ...

    @property
    def has_offsets(self) -> bool:
        return False

    @property
    def rows(self) -> int:
        return VECTORS * self.lanes

    @property
    def columns(self) -> int:
        return self.format.block

    @property
    def activations(self) -> Activations:
        return Activations(self.tile, self.codes, self.has_offsets)

    @property
    def factors(self) -> int:
        """The number of scales and offsets that a row has in a strip."""
        return self.activations.groups * (1 + self.has_offsets)

    def factors_of(self, group: int) -> range:
        return range(group * (1 + self.has_offsets), (group + 1) * (1 + self.has_offsets))

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def block_bytes(self) -> int:
        return VECTORS * self.part_bytes

    def part(
        self,
        matrix: Pointer,
        panels: Value,
        blocks: Value,
        vector: Index,
        panel: Value,
        block: Value,
    ) -> Pointer:
        """Each vector has a half of the matrix, since a core reads two streams faster than one."""
        return matrix + ((panels * vector + panel) * blocks + block) * self.part_bytes


@dataclass(frozen=True)
class GridPanel(IntegerPanel):
    """A part holds words in each row's lane, as `kernels/grids.py` describes."""

    format: GridFormat

    @property
    def levels(self) -> list[int]:
        return [level - min(self.format.levels) for level in self.format.levels]

    @property
    def codes(self) -> Codes:
        return Codes(self.format.group, max(self.levels), -min(self.format.levels))

    @property
    def part_bytes(self) -> int:
        return self.lanes * self.format.block_bytes


@dataclass(frozen=True)
class BlockPanel(IntegerPanel):
    """A part holds floats, groups' numbers, and then strips of codes."""

    format: BlockFormat

    @property
    def has_offsets(self) -> bool:
        return bool(self.format.offset or self.format.offset_scale)

    @property
    def codes(self) -> Codes:
        field = self.format.codes
        # Five-bit codes have sums that fit 16 bits only if they are counted from their middle.
        middle = 16 if self.has_offsets and field.top > 15 else 0
        return Codes(self.format.group, field.top, field.zero + middle)

    def real_at(self, real: Real) -> int:
        reals = self.format.reals
        return self.lanes * sum(other.size for other in reals[: reals.index(real)])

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
    def groups_at(self) -> int:
        return self.lanes * sum(real.size for real in self.format.reals)

    @property
    def codes_at(self) -> int:
        return self.groups_at + self.group_planes.vectors * self.vector_bytes

    @property
    def strip_bytes(self) -> int:
        return self.code_planes.vectors * self.vector_bytes

    @property
    def part_bytes(self) -> int:
        return self.codes_at + self.columns // STRIP * self.strip_bytes


Panel = FloatPanel | IntegerPanel


def panel_step(panel: Panel) -> int:
    """The bytes from one panel to the next, for each of their blocks."""
    return panel.block_bytes if isinstance(panel, FloatPanel) else panel.part_bytes


def panel_for(format: Format, isa: Isa) -> Panel:
    if isinstance(format, FloatFormat):
        return FloatPanel(format, isa.lanes, isa.widest_tile)
    if isinstance(format, GridFormat):
        return GridPanel(format, isa.lanes, isa.stored_tile)
    assert isinstance(format, BlockFormat), "the graph admits only formats that can be run"
    panel = BlockPanel(format, isa.lanes, isa.stored_tile)
    return replace(panel, has_integer_scales=bool(format.group_scales) and isa.scales(panel.codes))
