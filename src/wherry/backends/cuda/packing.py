"""The layout of a matrix in a GPU's memory.

A row is cut into slabs of eight strips, each of 16 columns. A plane has 16 bits for each of a
strip's columns, and as many strips' codes share those bits as fit. So a shift and a mask of one
word move two codes to where they read as two 16-bit floats: tiny ones, since their exponent is
zero. One multiply-add with the group's scale and offset makes them weights.

For that, each row's scales are raised by the power of two that brings the largest near the top of
a 16-bit float's range. The row's sum is lowered again at the end.
"""

import math
from dataclasses import dataclass, replace

from wherry.units import ceil_div, power_of_two
from wherry.weights.formats import E2M1, BlockFormat, FloatFormat, Format
from wherry.weights.widen import WIDER

STRIP, SLAB_STRIPS = 16, 8
SLAB = STRIP * SLAB_STRIPS
STRIP_WORDS = STRIP // 2
# What a matmul reads is kept in 16-bit floats, this many times smaller. Some models' activations
# pass 65504, and none needs the smallest steps.
F16_DIVISOR = 64.0
_MANTISSA_BITS = 10


@dataclass(frozen=True)
class Packing:
    """A format's layout on the GPU. A kernel is compiled for each."""

    # A code's two pieces. Each is 16, 8, 4, 2 or 1 bits wide, and the high one may be absent.
    low_bits: int
    high_bits: int = 0
    # The bit of a 16-bit float to which a code's lowest goes. It then reads as its number times
    # 2 ** -exponent.
    at: int = 0
    exponent: int = 0
    # If the code is a small float, its top bit is a sign that must go on to bit 15.
    has_sign: bool = False
    # If a code is an index: the bytes that it stands for, eight to a number.
    levels: tuple[int, ...] = ()
    zero: int = 0
    group: int = SLAB
    # Factors are floats: `scales` of them for every `span` slabs, and then as many offsets. One
    # of 8 bits is a 16-bit one without its sign and its last 7 bits.
    span: int = 1
    scales: int = 0
    has_offsets: bool = False
    factor_bits: int = 16
    # Numbers are integers that multiply the factors: one for each group's scale in a slab, and
    # then one for each offset.
    number_bits: int = 0
    number_zero: int = 0

    @property
    def factor_words(self) -> int:
        return ceil_div(self.scales * (1 + self.has_offsets) * self.factor_bits, 32)

    @property
    def number_words(self) -> int:
        return SLAB // self.group * (1 + self.has_offsets) * self.number_bits // 32

    def shapes(self, rows: int, columns: int) -> list[tuple[int, int, int]]:
        """The shapes in bytes of the two pieces' planes, the factors and the numbers."""
        slabs = ceil_div(columns, SLAB)
        pieces = (self.low_bits, self.high_bits)
        return [
            # A piece of one bit fills only half of a plane, so its planes are half as deep.
            *((slabs * ceil_div(bits, 2), rows, STRIP * min(2, bits)) for bits in pieces),
            (ceil_div(slabs, self.span) * self.factor_words, rows, 4),
            (slabs * self.number_words, rows, 4),
        ]

    def size(self, rows: int, columns: int) -> int:
        """A matrix's bytes, with a float for each row's power of two, and one for its bias."""
        return sum(map(math.prod, self.shapes(rows, columns))) + 8 * rows


def packing_for(format: Format) -> Packing:
    format = WIDER.get(format.name, format)
    if isinstance(format, FloatFormat):
        if format.scale is None:
            return Packing(16)
        scales = SLAB // format.block
        return Packing(8, at=7, exponent=8, has_sign=True, group=format.block, scales=scales)
    assert isinstance(format, BlockFormat), "the graph admits only formats that can be run"
    numbers = format.group_scales
    return replace(
        _codes(format),
        group=format.group,
        span=format.block // SLAB if numbers else 1,
        scales=1 if numbers else SLAB // format.group,
        has_offsets=bool(format.offset or format.offset_scale),
        factor_bits=8 if format.scales[0].size == 1 else 16,
        number_bits=0 if not numbers else 4 if numbers.bits <= 4 else 8,
        number_zero=numbers.zero if numbers else 0,
    )


def _codes(format: BlockFormat) -> Packing:
    field = format.codes
    values = tuple(level - field.zero for level in field.levels)
    if values == E2M1:
        return Packing(4, at=9, exponent=15, has_sign=True)
    low = 1 << field.bits.bit_length() - 1
    pieces, bits = Packing(low, field.bits - low, zero=field.zero), field.bits
    if values:
        # With a power of two as the zero, the offset that removes it is exact.
        zero = power_of_two(max(map(abs, values)) + 1)
        table = bytes(value + zero for value in values).ljust(16, b"\0")
        halves = (int.from_bytes(table[at : at + 8], "little", signed=True) for at in (0, 8))
        pieces, bits = replace(pieces, levels=tuple(halves), zero=zero), zero.bit_length()
    return replace(pieces, at=_MANTISSA_BITS - bits, exponent=14 + bits)
