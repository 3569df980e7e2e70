"""The number formats of GGUF tensors, each described once.

A quantized row is a run of blocks. Weight `i` of a block, which lies in group `g`, stands for

    scale * group_scales[g] * codes[i] + offset - offset_scale * group_offsets[g]

where a format may lack any of the parts but `scale` and `codes`, and may have a `scale` for each
group.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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

    @property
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


RUNNABLE: tuple[FloatFormat | BlockFormat, ...] = (
    *(F32, F16, BF16, FP8),
    *(Q4_0, Q4_1, Q5_0, Q5_1, Q8_0),
    *(Q2_K, Q3_K, Q4_K, Q5_K, Q6_K),
    *(IQ4_NL, IQ4_XS, MXFP4, NVFP4),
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
