"""Kernels in which a token's row depends on no other."""

import math

import triton
import triton.language as tl

from wherry.backends.cuda.kernels.values import activated, factor, get, inverse_rms, own_tokens, put

_TURN = tl.constexpr(math.tau)


@triton.jit(do_not_specialize=["size"])
def norm(
    out: tl.tuple,
    x: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    epsilon: tl.tensor,
    IS_CENTRED: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each `size` values of a row are normalized by themselves. Layer norm is the centred kind."""
    token, is_token = own_tokens(count, TOKENS)
    at = tl.arange(0, COLUMNS)
    column, mask = tl.program_id(1) * size + at, is_token & (at < size)
    values = get(x, token, column, mask)
    if IS_CENTRED:
        values = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / size, 0.0)
    values *= inverse_rms(values, size, epsilon) * tl.load(weight + at, at < size, other=0.0)
    if IS_CENTRED:
        values += tl.load(bias + at, at < size, other=0.0)
    put(out, token, column, values, mask)


@triton.jit(do_not_specialize=["width", "activation"])
def elementwise(
    out: tl.tuple,
    x: tl.tuple,
    other: tl.tuple,
    sources: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    activation: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    HOW: tl.constexpr,
    BROADCASTS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The rows of `x` that `sources` names, perhaps activated, and "plus" or "times" another's.

    With "clamp", they are kept between `before` and `after`.
    """
    token, is_token = own_tokens(count, TOKENS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = is_token & (column < width)
    source = tl.load(sources + token, is_token, other=0)
    values = get(x, source, column * 0 if BROADCASTS else column, mask)
    if HOW == "clamp":
        values = tl.clamp(values, before, after, tl.PropagateNan.ALL)
    else:
        values = activated(values * before, activation) * after
    if HOW == "plus":
        values += get(other, token, column, mask)
    if HOW == "times":
        values *= factor(get(other, token, column, mask), activation)
    put(out, token, column, values, mask)


@triton.jit(do_not_specialize=["pairs", "scale_span"])
def rope_table(
    out: tl.tuple,
    positions: tl.tuple,
    long_rope: tl.tensor,
    frequencies: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    pairs: tl.tensor,
    scale_span: tl.tensor,
    AXES: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each token gets the cosines of its pairs and then their sines."""
    token, is_token = own_tokens(count, TOKENS)
    pair = tl.arange(0, COLUMNS)
    position = tl.load(positions[0] + token, is_token, other=0)
    scale = tl.load(scales + position // scale_span)
    own = frequencies + tl.load(long_rope + token, is_token, other=0) * (AXES * pairs) + pair
    angle = position.to(tl.float32) * tl.load(own, pair < pairs, other=0.0)
    for axis in tl.static_range(1, AXES):
        along = tl.load(positions[axis] + token, is_token, other=0).to(tl.float32)
        angle += along * tl.load(own + axis * pairs, pair < pairs, other=0.0)
    angle = angle.to(tl.float64)
    turn = tl.full((), _TURN, tl.float64)
    x = (angle - tl.floor(angle / turn + 0.5) * turn).to(tl.float32)
    # The library's cosine keeps a table on the stack. Within half a turn, the series is as good.
    cos, sin = tl.full(x.shape, 1.0, tl.float32), tl.full(x.shape, 1.0, tl.float32)
    for n in tl.static_range(18, 0, -2):
        cos = 1 - cos * x * x * (1 / (n * (n - 1)))
        sin = 1 - sin * x * x * (1 / (n * (n + 1)))
    put(out, token, pair, cos * scale, is_token & (pair < pairs))
    put(out, token, pairs + pair, sin * x * scale, is_token & (pair < pairs))
