"""The matmul, which unpacks its weights on their way to the tensor cores.

Weights are the left operand. That one is fed from registers, and the right may be as narrow as 8
tokens, so one kernel serves a single token, a batch and a prompt.
"""

import triton
import triton.language as tl

from wherry.backends.cuda.kernels.experts import TILE_FIELDS
from wherry.backends.cuda.kernels.values import (
    F16_DIVISOR,
    STRIP,
    activated,
    factor,
    get,
    own_tokens,
    put,
)
from wherry.backends.cuda.kernels.weights import SLAB, SLAB_STRIPS, unpacked_strip


@triton.jit(do_not_specialize=["rows", "all_rows", "slabs", "has_residual", "gating"])
def matmul(
    out: tl.tuple,
    gated: tl.tuple,
    x: tl.tuple,
    residual: tl.tuple,
    matrix: tl.tuple,
    row_scales: tl.tensor,
    biases: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    all_rows: tl.tensor,
    slabs: tl.tensor,
    has_residual: tl.tensor,
    gating: tl.tensor,
    P: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`gating` is an activation's number, with which even rows are the gates of odd ones.

    If the matrix has more than `rows`, it holds experts, and `count` is their list of tiles.
    """
    first_row, first_token, tokens = tl.program_id(0) * 0, tl.program_id(0) * TOKENS, tl.load(count)
    if rows < all_rows:
        record, is_listed = count + 1 + tl.program_id(0) * TILE_FIELDS, tl.program_id(0) < tokens
        first_row = tl.load(record, is_listed, other=0) * rows
        first_token = tl.load(record + 1, is_listed, other=0)
        tokens = tl.load(record + 2, is_listed, other=0)
    if first_token < tokens:
        row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        token = first_token + tl.arange(0, TOKENS)
        inside = first_row + tl.minimum(row, rows - 1)
        sums = _sums(x, matrix, inside, token, token < tokens, all_rows, slabs, P, SPLITS, STAGES)
        y = tl.trans(sums) * (tl.load(row_scales + inside) * F16_DIVISOR) + tl.load(biases + inside)
        line, is_token = token[:, None], token[:, None] < tokens
        mask = is_token & (row < rows)
        y += get(residual, line, row, mask & (has_residual != 0))
        if gating != 0:
            gate, up = tl.split(tl.reshape(y, (TOKENS, ROWS // 2, 2)))
            pair = tl.program_id(1) * (ROWS // 2) + tl.arange(0, ROWS // 2)
            put(
                gated,
                line,
                pair,
                activated(gate, gating) * factor(up, gating),
                is_token & (2 * pair < rows),
            )
        else:
            put(out, line, row, y, mask)


@triton.jit
def _sums(
    x: tl.tuple,
    matrix: tl.tuple,
    row: tl.tensor,
    token: tl.tensor,
    is_token: tl.tensor,
    rows: tl.tensor,
    slabs: tl.tensor,
    P: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """A few tokens leave too few tiles to fill a GPU, so then each warp takes its own slabs."""
    strip, stride = x[0] + token * STRIP + tl.arange(0, STRIP)[:, None], x[1]
    if SPLITS == 1:
        sums = tl.zeros((row.shape[0], token.shape[0]), tl.float32)
        for slab in tl.range(0, slabs, num_stages=STAGES):
            sums = _add_slab(
                sums, (strip, stride), is_token[None, :], matrix, rows, row[:, None], slab, P
            )
    else:
        parts = tl.zeros((SPLITS, row.shape[0], token.shape[0]), tl.float32)
        for first in tl.range(0, slabs, SPLITS, num_stages=STAGES):
            own = first + tl.arange(0, SPLITS)[:, None, None]
            mask, own = is_token & (own < slabs), tl.minimum(own, slabs - 1)
            parts = _add_slab(
                parts, (strip[None], stride), mask, matrix, rows, row[None, :, None], own, P
            )
        sums = tl.sum(parts, 0)
    return sums


@triton.jit
def _add_slab(
    sums: tl.tensor,
    x: tl.tuple,
    mask: tl.tensor,
    matrix: tl.tuple,
    rows: tl.tensor,
    row: tl.tensor,
    slab: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    for n in tl.static_range(SLAB_STRIPS):
        columns = tl.load(x[0] + (slab * SLAB_STRIPS + n) * x[1], mask, other=0.0)
        sums = tl.dot(unpacked_strip(matrix, rows, row, slab, n, P), columns, sums)
    return sums


@triton.jit(do_not_specialize=["rows", "width", "takes_given"])
def embed(
    out: tl.tuple,
    matrix: tl.tuple,
    row_scales: tl.tensor,
    ids: tl.tensor,
    has_embedding: tl.tensor,
    given: tl.tuple,
    count: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    takes_given: tl.tensor,
    P: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Looks up rows of a table. A token with its flag set gets its row of `given` instead."""
    token, is_token = own_tokens(count, TOKENS)
    row, slab = tl.load(ids + token, is_token, other=0), tl.program_id(1)
    is_own = tl.load(has_embedding + token, is_token, other=0) * takes_given == 0
    for n in tl.static_range(SLAB_STRIPS):
        column = slab * SLAB + n * STRIP + tl.arange(0, STRIP)
        mask = is_token & (column < width)
        own = unpacked_strip(matrix, rows, row, slab, n, P).to(tl.float32)
        other = get(given, token, column, mask & ~is_own)
        put(out, token, column, tl.where(is_own, own * tl.load(row_scales + row), other), mask)
