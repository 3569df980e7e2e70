"""The number formats of GGUF tensors, each described once.

A quantized row is a run of blocks. Weight `i` of a block, which lies in group `g`, stands for

    scale * group_scales[g] * codes[i] + offset - offset_scale * group_offsets[g]

where a format may lack any of the parts but `scale` and `codes`, and may have a `scale` for each
group.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple


class Bits(NamedTuple):
    """`width` bits of one byte of a block, from bit `shift` up."""

    byte: int
    shift: int
    width: int


class Real(NamedTuple):
    """A float in a block. The two 8-bit kinds are unsigned, and stand for half their number."""

    byte: int
    kind: Literal["float32", "float16", "e8m0", "e4m3"] = "float16"

    @property
    def size(self) -> int:
        return {"float32": 4, "float16": 2}.get(self.kind, 1)


@dataclass(frozen=True)
class Field:
    """`count` small integers in a block. Each is its unsigned code, or its level, less `zero`."""

    count: int
    # Where a code's bits lie, the lowest first.
    locate: Callable[[int], tuple[Bits, ...]] = dataclasses.field(repr=False)
    zero: int = 0
    # Stored in two's complement: flipping the top bit gives the unsigned code.
    signed: bool = False
    # If there are any, a code is an index into these.
    levels: tuple[int, ...] = ()

    @cached_property
    def bits(self) -> int:
        return sum(piece.width for piece in self.locate(0))

    @property
    def top(self) -> int:
        """The largest unsigned number."""
        return max(self.levels, default=(1 << self.bits) - 1)


@dataclass(frozen=True)
class Format:
    """A format known by name and size alone. Only its subclasses can be computed with."""

    name: str
    type_id: int
    block: int
    block_bytes: int

    def row_bytes(self, columns: int) -> int:
        return columns // self.block * self.block_bytes


@dataclass(frozen=True)
class FloatFormat(Format):
    dtype: Literal["float32", "float16", "bfloat16", "e4m3"]
    # It follows the block's values.
    scale: Real | None = None

    @property
    def value_bytes(self) -> int:
        return (self.scale.byte if self.scale else self.block_bytes) // self.block


@dataclass(frozen=True)
class BlockFormat(Format):
    codes: Field
    # One for the block, or one for each group.
    scales: tuple[Real, ...] = (Real(0),)
    offset: Real | None = None
    offset_scale: Real | None = None
    group_scales: Field | None = None
    group_offsets: Field | None = None

    @property
    def groups(self) -> int:
        return self.group_scales.count if self.group_scales else len(self.scales)

    @property
    def group(self) -> int:
        return self.block // self.groups

    @property
    def reals(self) -> list[Real]:
        return [real for real in (*self.scales, self.offset, self.offset_scale) if real]


@dataclass(frozen=True)
class GridFormat(Format):
    """A format whose weights come in entries of a codebook, which llama.cpp calls a grid.

    The codebook gives a weight a rank from 0 to 7, and its flag adds 8. It then stands for

        scale * unit * (2 * group_scales[g] + 1) * levels[rank]

    A field's bits may run on past their byte, but not past a word of four bytes after `head`.
    """

    indexes: Field
    # A number for each eight weights: a bit for each, one for all, or seven and their parity.
    flags: Field
    group_scales: Field
    levels: tuple[int, ...]
    unit: float
    # The bits of a 16-bit float.
    scale: Field = Field(1, lambda _: (Bits(0, 0, 16),))

    @property
    def head(self) -> int:
        return self.block_bytes % 4

    @property
    def entry_size(self) -> int:
        return self.block // self.indexes.count

    @property
    def group(self) -> int:
        return self.block // self.group_scales.count


def _slices(start: int, width: int, run: int) -> Callable[[int], Bits]:
    """`run` codes fill the low bits of `run` bytes, the next ones the bits above, and so on."""
    per_byte = 8 // width

    def locate(index: int) -> Bits:
        layer, place = divmod(index, run)
        return Bits(start + layer // per_byte * run + place, layer % per_byte * width, width)

    return locate


def _field(count: int, *pieces: Callable[[int], Bits], zero: int = 0) -> Field:
    return Field(count, lambda index: tuple(piece(index) for piece in pieces), zero)


def _looked_up(field: Field, numbers: Sequence[int]) -> Field:
    return replace(field, zero=-min(numbers), levels=tuple(n - min(numbers) for n in numbers))


def _signed_bytes(count: int, start: int) -> Field:
    return Field(count, lambda index: (Bits(start + index, 0, 8),), zero=128, signed=True)


def _six_bit_groups(start: int, shift: int) -> Field:
    """The groups' numbers of Q4_K and Q5_K: four lie whole, and four borrow their top two bits."""

    def locate(index: int) -> tuple[Bits, ...]:
        if index < 4:
            return (Bits(start + index, 0, 6),)
        return (Bits(8 + index, shift, 4), Bits(start + index - 4, 6, 2))

    return Field(8, locate)


F32 = FloatFormat("F32", 0, 1, 4, "float32")
F16 = FloatFormat("F16", 1, 1, 2, "float16")
BF16 = FloatFormat("BF16", 30, 1, 2, "bfloat16")
Q4_0 = BlockFormat("Q4_0", 2, 32, 18, _field(32, _slices(2, 4, 16), zero=8))
Q4_1 = BlockFormat("Q4_1", 3, 32, 20, _field(32, _slices(4, 4, 16)), offset=Real(2))
Q5_0 = BlockFormat("Q5_0", 6, 32, 22, _field(32, _slices(6, 4, 16), _slices(2, 1, 1), zero=16))
Q5_1 = BlockFormat(
    "Q5_1", 7, 32, 24, _field(32, _slices(8, 4, 16), _slices(4, 1, 1)), offset=Real(2)
)
Q8_0 = BlockFormat("Q8_0", 8, 32, 34, _signed_bytes(32, 2))
Q2_K = BlockFormat(
    *("Q2_K", 10, 256, 84),
    codes=_field(256, _slices(16, 2, 32)),
    scales=(Real(80),),
    offset_scale=Real(82),
    group_scales=_field(16, lambda index: Bits(index, 0, 4)),
    group_offsets=_field(16, lambda index: Bits(index, 4, 4)),
)
Q3_K = BlockFormat(
    *("Q3_K", 11, 256, 110),
    codes=_field(256, _slices(32, 2, 32), _slices(0, 1, 32), zero=4),
    scales=(Real(108),),
    group_scales=_field(16, _slices(96, 4, 8), _slices(104, 2, 4), zero=32),
)
Q4_K = BlockFormat(
    *("Q4_K", 12, 256, 144),
    codes=_field(256, _slices(16, 4, 32)),
    offset_scale=Real(2),
    group_scales=_six_bit_groups(4, 0),
    group_offsets=_six_bit_groups(8, 4),
)
Q5_K = BlockFormat(
    *("Q5_K", 13, 256, 176),
    codes=_field(256, _slices(48, 4, 32), _slices(16, 1, 32)),
    offset_scale=Real(2),
    group_scales=_six_bit_groups(4, 0),
    group_offsets=_six_bit_groups(8, 4),
)
Q6_K = BlockFormat(
    *("Q6_K", 14, 256, 210),
    codes=_field(256, _slices(0, 4, 64), _slices(128, 2, 32), zero=32),
    scales=(Real(208),),
    group_scales=_signed_bytes(16, 192),
)

_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
IQ4_NL = BlockFormat("IQ4_NL", 20, 32, 18, _looked_up(_field(32, _slices(2, 4, 16)), _UNEVEN))
IQ4_XS = BlockFormat(
    *("IQ4_XS", 23, 256, 136),
    codes=_looked_up(_field(256, _slices(8, 4, 16)), _UNEVEN),
    group_scales=_field(8, _slices(4, 4, 1), _slices(2, 2, 1), zero=32),
)

# The 4-bit floats, doubled to make them whole.
E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4 = BlockFormat(
    *("MXFP4", 39, 32, 17),
    codes=_looked_up(_field(32, _slices(1, 4, 16)), E2M1),
    scales=(Real(0, "e8m0"),),
)
NVFP4 = BlockFormat(
    *("NVFP4", 40, 64, 36),
    codes=_looked_up(_field(64, _slices(4, 4, 8)), E2M1),
    scales=tuple(Real(byte, "e4m3") for byte in range(4)),
)


def _packed(
    start: int, width: int, count: int, stride: int, shift: int = 0
) -> Callable[[int], Bits]:
    """`count` numbers lie side by side from bit `shift` on, and the next `stride` bytes on."""
    return lambda n: Bits(start + n // count * stride, shift + n % count * width, width)


def _signed(*magnitudes: int) -> tuple[int, ...]:
    return tuple(sign * n for sign in (1, -1) for n in (*magnitudes, *[0] * 8)[:8])


_IQ2_LEVELS = _signed(8, 25, 43)
# -1, 0 and 1 in eighths, moved up by an eighth, or with the flag down.
_IQ1_LEVELS = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)
IQ1_S = GridFormat(
    *("IQ1_S", 19, 256, 50),
    indexes=_field(32, _slices(2, 8, 1), _packed(34, 3, 4, 2)),
    flags=_field(32, lambda n: Bits(34 + n // 4 * 2, 15, 1)),
    group_scales=_field(8, _packed(34, 3, 1, 2, 12)),
    levels=_IQ1_LEVELS,
    unit=1 / 8,
)
IQ1_M = GridFormat(
    *("IQ1_M", 29, 256, 56),
    indexes=_field(32, _slices(0, 8, 1), lambda n: Bits(32 + n // 2, n % 2 * 4, 3)),
    flags=_field(32, lambda n: Bits(32 + n // 2, n % 2 * 4 + 3, 1)),
    group_scales=_field(16, _packed(48, 3, 4, 2)),
    levels=_IQ1_LEVELS,
    unit=1 / 8,
    scale=Field(1, lambda _: tuple(Bits(byte, 4, 4) for byte in (49, 51, 53, 55))),
)
IQ2_XXS = GridFormat(
    *("IQ2_XXS", 16, 256, 66),
    indexes=_field(32, _packed(2, 8, 4, 8)),
    flags=_field(32, _packed(6, 7, 4, 8)),
    group_scales=_field(8, _packed(6, 4, 1, 8, 28)),
    levels=_IQ2_LEVELS,
    unit=1 / 8,
)
IQ2_XS = GridFormat(
    *("IQ2_XS", 17, 256, 74),
    indexes=_field(32, _packed(2, 9, 1, 2)),
    flags=_field(32, _packed(2, 7, 1, 2, 9)),
    group_scales=_field(16, _slices(66, 4, 1)),
    levels=_IQ2_LEVELS,
    unit=1 / 8,
)
IQ2_S = GridFormat(
    *("IQ2_S", 22, 256, 82),
    indexes=_field(32, _slices(2, 8, 1), _slices(66, 2, 1)),
    flags=_field(32, _slices(34, 8, 1)),
    group_scales=_field(16, _slices(74, 4, 1)),
    levels=_IQ2_LEVELS,
    unit=1 / 8,
)
IQ3_XXS = GridFormat(
    *("IQ3_XXS", 18, 256, 98),
    indexes=_field(64, _slices(2, 8, 1)),
    flags=_field(32, _packed(66, 7, 4, 4)),
    group_scales=_field(8, _packed(66, 4, 1, 4, 28)),
    levels=_signed(4, 12, 20, 28, 36, 44, 52, 62),
    unit=1 / 4,
)
IQ3_S = GridFormat(
    *("IQ3_S", 21, 256, 110),
    indexes=_field(64, _slices(2, 8, 1), _slices(66, 1, 1)),
    flags=_field(32, _slices(74, 8, 1)),
    group_scales=_field(8, _slices(106, 4, 1)),
    levels=_signed(*range(1, 16, 2)),
    unit=1,
)
GRIDS = (IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S)

# GGUF has no type for these, so the id is ours, far above those in use. A block of 64 divides the
# usual widths, and the blocks of 128 by which checkpoints scale them.
FP8 = FloatFormat("FP8", 1000, 64, 68, "e4m3", Real(64, "float32"))


def table_format(name: str, group: int, numbers: Sequence[int]) -> BlockFormat:
    """A format for memory only: each group is a float times any of up to 16 numbers."""
    groups, bits = 32 // group, max(2, (len(numbers) - 1).bit_length())
    planes = [_slices(0, 2, 8), _slices(8, 1, 4)][: bits - 1] if bits < 4 else [_slices(0, 4, 16)]
    scales = tuple(Real(4 * (bits + n), "float32") for n in range(groups))
    codes = _looked_up(_field(32, *planes), numbers)
    return BlockFormat(name, -1, 32, 4 * (bits + groups), codes, scales)


Runnable = FloatFormat | BlockFormat | GridFormat
RUNNABLE: tuple[Runnable, ...] = (
    *(F32, F16, BF16, FP8),
    *(Q4_0, Q4_1, Q5_0, Q5_1, Q8_0),
    *(Q2_K, Q3_K, Q4_K, Q5_K, Q6_K),
    *(IQ4_NL, IQ4_XS, MXFP4, NVFP4),
    *GRIDS,
)
# Ollama's first files of gpt-oss took a retired id, and kept neighbours in one byte.
PAIRED_MXFP4 = Format("paired MXFP4", 4, MXFP4.block, MXFP4.block_bytes)
_BY_ID = {format.type_id: format for format in (*RUNNABLE, PAIRED_MXFP4)}


def format_with_id(type_id: int) -> Format | None:
    if type_id in _BY_ID:
        return _BY_ID[type_id]
    import gguf  # Slow to import, and only needed to name a format that cannot be run.

    for known, (block, size) in gguf.GGML_QUANT_SIZES.items():
        if known == type_id:
            return Format(known.name, type_id, block, size)
    return None
