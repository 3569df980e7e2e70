"""Layers that carry a state from token to token. A program has a part of one chunk."""

import triton
import triton.language as tl

from wherry.backends import batch
from wherry.backends.cuda.kernels.values import get, put, sigmoid
from wherry.backends.gpu import pages
from wherry.graph import ops

_RUN_FIELDS = tl.constexpr(batch.RUN_FIELDS)
_PAGE_FLOATS = tl.constexpr(pages.PAGE_UNIT // 4)
_EPSILON = tl.constexpr(ops.DELTA_EPSILON)


@triton.jit
def _run(runs: tl.tensor, states: tl.tensor) -> tl.tuple:
    """A chunk's first row, length, known tokens, whether it has a past, and its two states."""
    run = runs + tl.program_id(0) * _RUN_FIELDS
    kept = states + tl.load(run + 4).to(tl.int64) * _PAGE_FLOATS
    tried = states + tl.load(run + 5).to(tl.int64) * _PAGE_FLOATS
    return tl.load(run), tl.load(run + 1), tl.load(run + 2), tl.load(run + 3) > 0, kept, tried


@triton.jit(do_not_specialize=["width"])
def causal_conv1d(
    out: tl.tuple,
    x: tl.tuple,
    taps: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    width: tl.tensor,
    LENGTH: tl.constexpr,
    HAS_SILU: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The state is the last inputs, and `taps` go row by row. `TOKENS` is at least `LENGTH`."""
    first_row, length, known, has_past, kept, tried = _run(runs, states)
    if length > 0:
        column, step = (
            tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS),
            tl.arange(0, TOKENS)[:, None],
        )
        past = x, first_row, kept + (LENGTH - 1) * width, has_past, width
        for first in range(0, length, TOKENS):
            mask = (first + step < length) & (column < width)
            total = tl.full((TOKENS, COLUMNS), 0.0, tl.float32)
            for n in tl.static_range(LENGTH):
                tap = tl.load(taps + n * width + column, column < width, other=0.0)
                total += _input(past, first + step + (n + 1 - LENGTH), column, mask) * tap
            put(
                out,
                first_row + first + step,
                column,
                total * sigmoid(total) if HAS_SILU else total,
                mask,
            )
        mask = (step < LENGTH - 1) & (column < width)
        after_known = _input(past, known + step + (1 - LENGTH), column, mask)
        after_all = _input(past, length + step + (1 - LENGTH), column, mask)
        # Other threads may still be reading the old state.
        tl.debug_barrier()
        tl.store(kept + step * width + column, after_known, mask)
        tl.store(tried + step * width + column, after_all, mask & (known < length))


@triton.jit
def _input(past: tl.tuple, token: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Tokens before the chunk's first are in the state."""
    x, first_row, state_end, has_past, width = past
    earlier = tl.load(state_end + token * width + column, mask & (token < 0) & has_past, other=0.0)
    return earlier + get(x, first_row + token, column, mask & (token >= 0))


@triton.jit(do_not_specialize=["key_heads", "repeats"])
def gated_delta_net(
    out: tl.tuple,
    x: tl.tuple,
    alpha: tl.tuple,
    beta: tl.tuple,
    rates: tl.tensor,
    biases: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    key_heads: tl.tensor,
    repeats: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program keeps some columns of one head's state in registers."""
    first_row, length, known, has_past, kept, tried = _run(runs, states)
    if length > 0:
        head, at = tl.program_id(1), tl.arange(0, ROWS)[:, None]
        column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        places, mask = (head * SIZE + at) * SIZE + column, (at < SIZE) & (column < SIZE)
        state = tl.load(kept + places, mask & has_past, other=0.0)
        rate, bias = tl.load(rates + head), tl.load(biases + head)
        for token in range(length):
            row, own = first_row + token, head // repeats % key_heads * SIZE + at
            query = _unit(get(x, row, own, at < SIZE))
            key = _unit(get(x, row, key_heads * SIZE + own, at < SIZE))
            value = get(x, row, (2 * key_heads + head) * SIZE + column, column < SIZE)
            pace = tl.load(alpha[0] + row * alpha[1] + head) + bias
            state *= tl.exp(rate * (tl.maximum(pace, 0.0) + _log_one_plus(tl.exp(-tl.abs(pace)))))
            share = sigmoid(tl.load(beta[0] + row * beta[1] + head))
            state += key * ((value - tl.sum(state * key, 0, keep_dims=True)) * share)
            answer = tl.sum(state * query, 0, keep_dims=True) * SIZE**-0.5
            put(out, row, head * SIZE + column, answer, column < SIZE)
            if token + 1 == known:
                tl.store(kept + places, state, mask)
        if known < length:
            tl.store(tried + places, state, mask)


@triton.jit
def _unit(vector: tl.tensor) -> tl.tensor:
    return vector * tl.rsqrt(tl.sum(vector * vector) + _EPSILON)


@triton.jit
def _log_one_plus(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 1e-3, x - x * x / 2, tl.log(1 + x))
