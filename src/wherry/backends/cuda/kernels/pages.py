"""Reads and writes keys and values in their pages, as `heads.py` lays them out."""

import triton
import triton.language as tl

from wherry.backends.cuda.kernels.values import get, inverse_rms, own_tokens, to_half
from wherry.backends.gpu.pages import PAGE_UNIT
from wherry.protocol import step

PAGE_TOKENS = tl.constexpr(step.PAGE_TOKENS)
_BLOCK = tl.constexpr(step.CACHE_BLOCK)
_PAGE_UNIT = tl.constexpr(PAGE_UNIT)
# Adding this leaves a float no room for a fraction.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def store_kv(
    queries_out: tl.tensor,
    cache: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    weights: tl.tuple,
    epsilons: tl.tuple,
    angles: tl.tuple,
    pages: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    H: tl.constexpr,
    NORMS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Normalizes and rotates queries and keys, and writes the keys and values to the cache.

    A program has one head: first those of the queries, then those of the keys and values.
    """
    token, is_token = own_tokens(count, TOKENS)
    at, head = tl.arange(0, H.columns), tl.program_id(1)
    mask = is_token & (at < H.size)
    if head < H.count * H.gqa_ratio:
        shaping = weights[0], epsilons[0], angles[0]
        query = _shaped(queries, token, head, mask, shaping, H, NORMS[0], PAIRS, INTERLEAVED)
        places = queries_out + (token * H.count * H.gqa_ratio + head) * H.size + at
        tl.store(places, to_half(query), mask)
    else:
        own = head - H.count * H.gqa_ratio
        shaping = weights[1], epsilons[1], angles[1]
        key = _shaped(keys, token, own, mask, shaping, H, NORMS[1], PAIRS, INTERLEAVED)
        page = tl.load(pages + token, is_token, other=0)
        slot = tl.load(slots + token, is_token, other=0)
        _write(cache, page, 2 * own, slot, key, is_token, H)
        value = get(values, token, own * H.size + at, mask)
        _write(cache, page, 2 * own + 1, slot, value, is_token, H)


@triton.jit
def _shaped(
    source: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    mask: tl.tensor,
    shaping: tl.tuple,
    H: tl.constexpr,
    HAS_NORM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    weight, epsilon, angles = shaping
    at = tl.arange(0, H.columns)
    if INTERLEAVED:
        pair, partner, is_first = at // 2, at ^ 1, at % 2 == 0
    else:
        is_first = at < PAIRS
        pair = tl.where(is_first, at, at - PAIRS)
        partner = tl.where(is_first, at + PAIRS, pair)
    turns = mask & (at < 2 * PAIRS)
    x = get(source, token, head * H.size + at, mask)
    other = get(source, token, head * H.size + partner, turns)
    if HAS_NORM:
        factor = inverse_rms(x, H.size, epsilon)
        x *= factor * tl.load(weight + at, at < H.size, other=0.0)
        other *= factor * tl.load(weight + partner, at < 2 * PAIRS, other=0.0)
    cos, sin = get(angles, token, pair, turns), get(angles, token, PAIRS + pair, turns)
    return tl.where(turns, x * cos + other * tl.where(is_first, -sin, sin), x)


@triton.jit
def _write(
    cache: tl.tuple,
    page: tl.tensor,
    half: tl.tensor,
    slot: tl.tensor,
    x: tl.tensor,
    is_token: tl.tensor,
    H: tl.constexpr,
) -> None:
    numbers, scales = _places(cache, page, half, slot, H)
    at, block = tl.arange(0, H.columns), tl.arange(0, H.columns // _BLOCK)
    if H.is_bytes:
        blocks = tl.reshape(x, (x.shape[0], H.columns // _BLOCK, _BLOCK))
        step = tl.maximum(tl.max(tl.abs(blocks), 2), 1e-30) / 127
        whole = tl.reshape(blocks / step[:, :, None] + _ROUNDER - _ROUNDER, x.shape)
        tl.store(numbers + at, whole.to(tl.int8), is_token & (at < H.size))
        tl.store(scales + block, to_half(step), is_token & (block < H.blocks))
    else:
        tl.store(numbers + at, to_half(x), is_token & (at < H.size))


@triton.jit
def read(
    cache: tl.tuple,
    page: tl.tensor,
    half: tl.tensor,
    slot: tl.tensor,
    is_there: tl.tensor,
    H: tl.constexpr,
) -> tl.tensor:
    """A row for each slot. A head's keys are half `2 * head`, and its values the next."""
    numbers, scales = _places(cache, page, half, slot, H)
    at, block = tl.arange(0, H.columns), tl.arange(0, H.columns // _BLOCK)
    stored = tl.load(numbers + at, is_there & (at < H.size), other=0)
    if H.is_bytes:
        steps = tl.load(scales + block, is_there & (block < H.blocks), other=0.0)
        blocks = tl.reshape(stored.to(tl.float16), (page.shape[0], H.columns // _BLOCK, _BLOCK))
        stored = tl.reshape(blocks * steps[:, :, None], stored.shape)
    return stored


@triton.jit
def _places(
    cache: tl.tuple, page: tl.tensor, half: tl.tensor, slot: tl.tensor, H: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of a slot's numbers and its scales. `cache` is one address, in two types."""
    as_bytes, as_floats = cache
    floats = as_floats + page.to(tl.int64) * (_PAGE_UNIT // 2) + half * (H.half_bytes // 2)
    if H.is_bytes:
        numbers = as_bytes + page.to(tl.int64) * _PAGE_UNIT + half * H.half_bytes + slot * H.size
    else:
        numbers = floats + slot * H.size
    return numbers, floats + PAGE_TOKENS * H.size // 2 + slot * H.blocks
