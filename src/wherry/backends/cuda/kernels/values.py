"""Arithmetic that several kernels share."""

from typing import get_args

import triton
import triton.language as tl

from wherry.backends.cuda import packing
from wherry.graph import ops

STRIP = tl.constexpr(packing.STRIP)
F16_DIVISOR = tl.constexpr(packing.F16_DIVISOR)
# Lower than any score. Infinity would give NaN where two of them are subtracted.
HIDDEN = tl.constexpr(-1e30)
ACTIVATIONS = get_args(ops.ActivationKind)
_SILU, _GELU, _GELU_TANH, _TANH, _SIGMOID, _CAPPED_SILU, _RELU_SQUARED = (
    tl.constexpr(ACTIVATIONS.index(kind))
    for kind in ("silu", "gelu", "gelu_tanh", "tanh", "sigmoid", "capped_silu", "relu_squared")
)
_CAP, _SLOPE = tl.constexpr(ops.SILU_CAP), tl.constexpr(ops.CAPPED_SILU_SLOPE)


@triton.jit
def to_half(values: tl.tensor) -> tl.tensor:
    return tl.clamp(values, -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)


@triton.jit
def put(
    buffer: tl.tuple, token: tl.tensor, column: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    if buffer[0].dtype.element_ty == tl.float16:
        values = to_half(values * (1 / F16_DIVISOR))
    tl.store(_places(buffer, token, column), values, mask)


@triton.jit
def get(buffer: tl.tuple, token: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(_places(buffer, token, column), mask, other=0.0).to(tl.float32)
    if buffer[0].dtype.element_ty == tl.float16:
        values *= F16_DIVISOR
    return values


@triton.jit
def _places(buffer: tl.tuple, token: tl.tensor, column: tl.tensor) -> tl.tensor:
    """An f32 buffer goes row by row. An f16 one goes strip by strip, as a matmul reads it."""
    start, stride = buffer
    if start.dtype.element_ty == tl.float16:
        places = start + column // STRIP * stride + token * STRIP + column % STRIP
    else:
        places = start + token * stride + column
    return places


@triton.jit
def own_tokens(count: tl.tensor, TOKENS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows of the step, as a column, and which of them there are."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    return token, token < tl.load(count)


@triton.jit
def inverse_rms(x: tl.tensor, size: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / size + epsilon)


@triton.jit
def activated(x: tl.tensor, kind: tl.tensor) -> tl.tensor:
    if kind == _SILU:
        x *= sigmoid(x)
    elif kind == _GELU:
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif kind == _GELU_TANH:
        x *= sigmoid((x + 0.044715 * x * x * x) * 1.5957691216057308)
    elif kind == _TANH:
        x = 2 * sigmoid(2 * x) - 1
    elif kind == _SIGMOID:
        x = sigmoid(x)
    elif kind == _CAPPED_SILU:
        x = tl.where(x > _CAP, _CAP, x)
        x *= sigmoid(x * _SLOPE)
    elif kind == _RELU_SQUARED:
        x *= tl.where(x < 0, 0.0, x)
    return x


@triton.jit
def factor(times: tl.tensor, kind: tl.tensor) -> tl.tensor:
    """The value by which an activation of that kind is multiplied."""
    capped = tl.clamp(times, -_CAP, _CAP, tl.PropagateNan.ALL) + 1
    return tl.where(kind == _CAPPED_SILU, capped, times)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(tl.where(x < -80.0, -80.0, x))
