"""Unpacks quantized weights in registers, as `packing.py` lays them out."""

import triton
import triton.language as tl

from wherry.backends.cuda import packing
from wherry.backends.cuda.kernels.values import STRIP

SLAB_STRIPS = tl.constexpr(packing.SLAB_STRIPS)
SLAB = tl.constexpr(packing.SLAB)
STRIP_WORDS = tl.constexpr(packing.STRIP_WORDS)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Times a 16-bit mask, this makes it one for both halves of a word.
_BOTH = tl.constexpr(0x10001)


@triton.jit
def unpacked_strip(
    matrix: tl.tuple,
    rows: tl.tensor,
    row: tl.tensor,
    slab: tl.tensor,
    N: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """Strip `N` of a slab as 16-bit floats. `row` ends in an axis of one, which becomes 16.

    All of it is worked out from loaded values and plain numbers. With an index among them, Triton
    would send the result through shared memory on its way to the tensor cores.
    """
    low, high, factors, numbers = matrix
    pairs = _piece(low, rows, row, slab, N, P.low_bits, P.at)
    if P.high_bits > 0:
        pairs |= _piece(high, rows, row, slab, N, P.high_bits, P.at + P.low_bits)
    if P.has_sign:
        signs = pairs & (_BOTH << P.at + P.low_bits - 1)
        pairs += signs * ((1 << 16 - P.at - P.low_bits) - 1)
    if len(P.levels) > 0:
        pairs = _level(pairs >> P.at, P) << P.at | _level(pairs >> 16 + P.at, P) << 16 + P.at
    values = _as_floats(pairs)
    if P.scales > 0:
        scale, offset = _factors(factors, numbers, rows, row, slab, N * STRIP // P.group, P)
        values = values * scale + offset
    return values


@triton.jit
def _piece(
    planes: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    slab: tl.tensor,
    N: tl.constexpr,
    BITS: tl.constexpr,
    AT: tl.constexpr,
) -> tl.tensor:
    """Words with some bits of two neighbouring codes, one in each half, from bit `AT` up."""
    plane = slab * ((BITS + 1) // 2) + N * BITS // 16
    places = planes + (plane * rows + row) * STRIP_WORDS + tl.arange(0, STRIP_WORDS)
    words = tl.load(places).to(tl.int32)
    if BITS == 1:
        words = words & 255 | words >> 8 << 16
    if N * BITS % 16 > AT:
        words >>= N * BITS % 16 - AT
    else:
        words <<= AT - N * BITS % 16
    if BITS < 16:
        words &= ((1 << BITS) - 1 << AT) * _BOTH
    return words


@triton.jit
def _level(codes: tl.tensor, P: tl.constexpr) -> tl.tensor:
    first, last = tl.full((), P.levels[0], tl.int64), tl.full((), P.levels[1], tl.int64)
    eight = tl.where(codes & 8 == 0, first, last)
    return (eight >> ((codes & 7) * 8).to(tl.int64)).to(tl.int32) & 255


@triton.jit
def _as_floats(words: tl.tensor) -> tl.tensor:
    if _IS_INTERPRETED:
        low = words.to(tl.int16).to(tl.float16, bitcast=True)
        high = (words >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    else:
        # The same split. Written as above, LLVM would move it ahead of the shift and the mask,
        # and do those twice.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.float16, tl.float16), True, 1
        )
    return tl.interleave(low, high)


@triton.jit
def _factors(
    factors: tl.tensor,
    numbers: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    slab: tl.tensor,
    GROUP: tl.constexpr,
    P: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and the offset of one of the slab's groups."""
    factors += (slab >> P.span - 1) * P.factor_words * rows + row
    numbers += slab * P.number_words * rows + row
    scale = _factor(factors, rows, GROUP % P.scales, P.factor_bits)
    if P.number_bits > 0:
        scale *= _number(numbers, rows, GROUP, P.number_bits, P.number_zero)
    if P.has_offsets:
        offset = _factor(factors, rows, P.scales + GROUP % P.scales, P.factor_bits)
        if P.number_bits > 0:
            offset *= _number(numbers, rows, SLAB // P.group + GROUP, P.number_bits, 0)
    else:
        offset = scale * tl.full((), -P.zero / (1 << P.exponent), tl.float16)
    return scale, offset


@triton.jit
def _part(words: tl.tensor, rows: tl.tensor, INDEX: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    return tl.load(words + INDEX * BITS // 32 * rows) >> INDEX * BITS % 32 & (1 << BITS) - 1


@triton.jit
def _factor(
    words: tl.tensor, rows: tl.tensor, INDEX: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    bits = _part(words, rows, INDEX, BITS)
    if BITS == 8:
        bits <<= 7
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _number(
    words: tl.tensor, rows: tl.tensor, INDEX: tl.constexpr, BITS: tl.constexpr, ZERO: tl.constexpr
) -> tl.tensor:
    # The last bits of the float 1024 count in ones, and converting an integer is slow.
    raised = (_part(words, rows, INDEX, BITS) | 0x6400).to(tl.int16).to(tl.float16, bitcast=True)
    return raised - tl.full((), 1024 + ZERO, tl.float16)
