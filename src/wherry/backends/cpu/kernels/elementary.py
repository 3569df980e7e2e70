"""Elementary functions on vectors. They call no library, so every system gives the same bits."""

import math

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.lang import F32, F64, I32, I64, Value
from wherry.graph.ops import CAPPED_SILU_SLOPE, SILU_CAP

# Adding this leaves the nearest integer in a float's lowest bits.
_ROUNDER_32, _ROUNDER_64 = 1.5 * 2**23, 1.5 * 2**52
# ln 2 in two parts. The first is short, so that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Below this, results would soon become subnormal, which some processors compute very slowly.
_EXP_FLOOR, _EXP_CEILING = -60.0, 80.0
# Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7.
_ERFC_SLOPE = 0.3275911
_ERFC_TERMS = [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]


def _nearest_integer(x: Value) -> Value:
    """Rounds numbers whose magnitudes are below 2 ** 22."""
    return (x + _ROUNDER_32).view(I32) - x.like(_ROUNDER_32).view(I32)


def to_bytes(values: Value, limits_pairs: bool = False) -> tuple[Value, Value]:
    """Whole numbers that fit a signed byte, as may the sums of neighbours, and their one scale."""
    # Compared as integers, a NaN is the largest of all, so it reaches the scale and the result.
    magnitudes = values.view(I32) & 0x7FFFFFFF
    if limits_pairs:
        pairs = values + values.shuffle([lane ^ 1 for lane in range(values.type.lanes)])
        magnitudes = magnitudes.max(pairs.view(I32) & 0x7FFFFFFF)
    largest = magnitudes.fold(Value.max).view(F32)
    inverse = (largest > 1e-30).select(largest.like(127) / largest, 0)
    # The bounds let the compiler narrow them with one instruction.
    return _nearest_integer(values * inverse).max(-128).min(127), largest * (1 / 127)


def exp(isa: Isa, x: Value) -> Value:
    """The result is exactly 1 at 0, exactly 0 below -60, and constant above 80."""
    return decay(isa, x.min(_EXP_CEILING))


def decay(isa: Isa, x: Value) -> Value:
    """`exp` of numbers that are known to be below its ceiling."""
    bounded = x.max(_EXP_FLOOR)
    # The lowest bits become the exponent of a float, with its bias.
    rounded = isa.fma(bounded, x.like(1 / math.log(2)), x.like(_ROUNDER_32 + 127))
    twos = rounded - (_ROUNDER_32 + 127)
    rest = isa.fma(twos, x.like(-_LN2_LOW), isa.fma(twos, x.like(-_LN2_HIGH), bounded))
    power = (rounded.view(I32) << 23).view(F32)
    result = _polynomial(isa, rest, [1 / math.factorial(n) for n in range(7)]) * power
    return (x < _EXP_FLOOR).select(x.like(0), result)


def silu(isa: Isa, x: Value) -> Value:
    return x / (exp(isa, -x) + 1)


def sigmoid(isa: Isa, x: Value) -> Value:
    return x.like(1) / (exp(isa, -x) + 1)


def capped_silu(isa: Isa, x: Value) -> Value:
    return silu(isa, x.min(SILU_CAP) * CAPPED_SILU_SLOPE) * (1 / CAPPED_SILU_SLOPE)


def relu_squared(isa: Isa, x: Value) -> Value:
    return x.max(0) * x.max(0)


def gelu_tanh(isa: Isa, x: Value) -> Value:
    return x * sigmoid(isa, (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))


def softplus(isa: Isa, x: Value) -> Value:
    """log(1 + y) is twice the inverse hyperbolic tangent of y / (2 + y)."""
    y = exp(isa, x.min(-x))
    ratio = y / (y + 2)
    return x.max(0) + ratio * _polynomial(isa, ratio * ratio, [2 / (2 * n + 1) for n in range(8)])


def tanh(isa: Isa, x: Value) -> Value:
    return 1 - x.like(2) / (exp(isa, x + x) + 1)


def gelu(isa: Isa, x: Value) -> Value:
    t = x.like(1) / (x.max(-x) * (_ERFC_SLOPE / math.sqrt(2)) + 1)
    tail = _polynomial(isa, t, _ERFC_TERMS) * t * exp(isa, x * x * -0.5) * 0.5
    return x * (x < 0).select(tail, 1 - tail)


def cos_and_sin(isa: Isa, angle: Value) -> tuple[Value, Value]:
    """Both are worked out in double precision, since a rotary angle grows with the position."""
    wide = angle.to(F64)
    rounded = wide * (1 / math.pi) + _ROUNDER_64
    rest = wide - (rounded - _ROUNDER_64) * math.pi
    sign = (rounded.view(I64) & 1).equals(1).select(wide.like(-1), 1)
    cos, sin = (
        _polynomial(isa, rest * rest, [(-1) ** n / math.factorial(2 * n + odd) for n in range(8)])
        for odd in (0, 1)
    )
    return (cos * sign).to(F32), (sin * rest * sign).to(F32)


def sqrt(x: Value) -> Value:
    return x.function.call(f"llvm.sqrt.{x.type.suffix}", x.type, x)


def _polynomial(isa: Isa, x: Value, coefficients: list[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = isa.fma(total, x, x.like(coefficient))
    return total
