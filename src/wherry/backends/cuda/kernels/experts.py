"""Sends tokens to their experts, and brings the results back.

An *assignment* is one expert for one token. Assignments are sorted by expert, and a matmul's tile
of rows never spans two experts.
"""

import math

import triton
import triton.language as tl

from wherry.backends.cuda.kernels.values import get, own_tokens, put, sigmoid

# After their number, a record for each tile: its expert, its first row, and that expert's end.
TILE_FIELDS = tl.constexpr(3)


@triton.jit(do_not_specialize=["experts", "used", "normalizes"])
def route(
    chosen: tl.tensor,
    shares: tl.tensor,
    scores: tl.tuple,
    bias: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    used: tl.tensor,
    normalizes: tl.tensor,
    IS_SIGMOID: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """Chooses each token's experts. Of equal scores, the lower expert wins."""
    token, is_token = own_tokens(count, TOKENS)
    expert, rank = tl.arange(0, COLUMNS), tl.arange(0, RANKS)
    own = get(scores, token, expert, is_token & (expert < experts))
    left = tl.where(expert < experts, own, -math.inf)
    if IS_SIGMOID:
        own, total = sigmoid(own), tl.full((TOKENS, 1), 1.0, tl.float32)
        left = own + tl.load(bias + expert, expert < experts, other=-math.inf)
    else:
        own = tl.exp(left - tl.max(left, 1, keep_dims=True))
        total = tl.sum(own, 1, keep_dims=True)
    weights = tl.full((TOKENS, RANKS), 0.0, tl.float32)
    for n in range(used):
        peak = tl.max(left, 1, keep_dims=True)
        best = tl.min(tl.where(left == peak, expert, experts - 1), 1, keep_dims=True)
        tl.store(chosen + token * used + n, best, is_token)
        weights = tl.where(
            rank == n, tl.sum(tl.where(expert == best, own, 0.0), 1, keep_dims=True), weights
        )
        left = tl.where(expert == best, -math.inf, left)
    total = tl.where(normalizes != 0, tl.sum(weights, 1, keep_dims=True) + 1e-20, total)
    tl.store(shares + token * used + rank, weights / total, is_token & (rank < used))


@triton.jit(do_not_specialize=["used", "tile"])
def sort_by_expert(
    tokens: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    used: tl.tensor,
    tile: tl.tensor,
    BINS: tl.constexpr,
    ASSIGNMENTS: tl.constexpr,
) -> None:
    """A program has one expert. It gives each assignment a row, and each row its token."""
    own, assignments, every = tl.program_id(0), tl.load(count), tl.arange(0, BINS)
    sizes = tl.full((BINS,), 0, tl.int32)
    for first in range(0, assignments, ASSIGNMENTS):
        assignment = first + tl.arange(0, ASSIGNMENTS)
        # The last bin is no expert's.
        sizes += tl.histogram(
            tl.load(chosen + assignment, assignment < assignments, other=BINS - 1), BINS
        )
    counts = tl.where(every < BINS - 1, (sizes + tile - 1) // tile, 0)
    start, size = tl.sum(tl.where(every < own, sizes, 0)), tl.sum(tl.where(every == own, sizes, 0))
    if own == 0:
        tl.store(tiles, tl.sum(counts))
    records = tiles + 1 + tl.sum(tl.where(every < own, counts, 0)) * TILE_FIELDS
    for n in range(tl.cdiv(size, tile)):
        tl.store(records + n * TILE_FIELDS, own)
        tl.store(records + n * TILE_FIELDS + 1, start + n * tile)
        tl.store(records + n * TILE_FIELDS + 2, start + size)
    for first in range(0, assignments, ASSIGNMENTS):
        assignment = first + tl.arange(0, ASSIGNMENTS)
        is_own = tl.load(chosen + assignment, assignment < assignments, other=BINS - 1) == own
        row = start + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(rows + assignment, row, is_own)
        tl.store(tokens + row, assignment // used, is_own)
        start += tl.sum(is_own.to(tl.int32))


@triton.jit(do_not_specialize=["width", "used"])
def moe_combine(
    out: tl.tuple,
    x: tl.tuple,
    rows: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    used: tl.tensor,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, is_token = own_tokens(count, TOKENS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask, total = is_token & (column < width), tl.full((TOKENS, COLUMNS), 0.0, tl.float32)
    for n in range(used):
        row = tl.load(rows + token * used + n, is_token, other=0)
        total += get(x, row, column, mask) * tl.load(shares + token * used + n, is_token, other=0.0)
    put(out, token, column, total, mask)
