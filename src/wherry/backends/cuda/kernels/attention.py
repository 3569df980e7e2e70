"""Flash attention over pages.

A program has one head of keys for a span, which is a few of one sequence's tokens. Its rows are
those tokens' queries for all of the heads that share the keys. Where spans are too few to fill the
GPU, as in decoding, each one's keys are split among programs, and `merge_splits` joins their parts.
"""

import math

import triton
import triton.language as tl

from wherry.backends.cuda.kernels.pages import PAGE_TOKENS, read
from wherry.backends.cuda.kernels.values import HIDDEN, put, sigmoid
from wherry.backends.gpu import inputs

_SPAN_FIELDS = tl.constexpr(inputs.SPAN_FIELDS)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(do_not_specialize=["window", "ahead", "sees_block", "is_alone"])
def paged_attention(
    out: tl.tuple,
    partials: tl.tuple,
    queries: tl.tensor,
    sinks: tl.tensor,
    cache: tl.tuple,
    spans: tl.tensor,
    tables: tl.tensor,
    window: tl.tensor,
    ahead: tl.tensor,
    sees_block: tl.tensor,
    is_alone: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    span, head, splits = (
        spans + tl.program_id(0) * _SPAN_FIELDS,
        tl.program_id(1),
        tl.num_programs(2),
    )
    first_token, length, start = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    chunk_end, table = tl.load(span + 3), tables + tl.load(span + 6)
    block_start, block_end = tl.load(span + 4) * is_alone, tl.load(span + 5) * sees_block
    if length > 0:
        row, at = tl.arange(0, ROWS)[:, None], tl.arange(0, H.columns)
        token, index = first_token + row // H.gqa_ratio, start + row // H.gqa_ratio
        column = (head * H.gqa_ratio + row % H.gqa_ratio) * H.size + at
        mask = (row < length * H.gqa_ratio) & (at < H.size)
        query = tl.load(
            queries + token * (H.count * H.gqa_ratio * H.size) + column, mask, other=0.0
        )

        earliest = tl.maximum(start - window + 1, block_start)
        end = tl.minimum(tl.maximum(start + length + ahead, block_end), chunk_end)
        share = tl.cdiv(end - earliest, splits * KEYS) * KEYS
        begin = earliest + tl.program_id(2) * share
        end = tl.minimum(end, begin + share)
        # A head without a sink has one that is hidden.
        peak = tl.load(sinks + head * H.gqa_ratio + row % H.gqa_ratio) * _LOG2_E
        total = tl.where(tl.program_id(2) == 0, tl.full((ROWS, 1), 1.0, tl.float32), 0.0)
        mix = tl.full((ROWS, H.columns), 0.0, tl.float32)
        last = tl.maximum(index + ahead, block_end - 1)
        for first in range(begin, end, KEYS):
            key = first + tl.arange(0, KEYS)
            slot, is_there = key[:, None] % PAGE_TOKENS, key[:, None] < end
            page = tl.load(table + key // PAGE_TOKENS, key < end, other=0)[:, None]
            scores = tl.dot(query, tl.trans(read(cache, page, 2 * head, slot, is_there, H)))
            if CAP != 0:
                scores = (2 * sigmoid(scores * (2 * scale / CAP)) - 1) * (CAP / scale)
            is_seen = (key < end) & (key <= last) & (key > index - window)
            scores = tl.where(is_seen, scores * (scale * _LOG2_E), -math.inf)
            new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            weights, kept = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
            values = read(cache, page, 2 * head + 1, slot, is_there, H)
            mix = tl.dot(weights.to(tl.float16), values, mix * kept)
            peak, total = new_peak, total * kept + tl.sum(weights, 1, keep_dims=True)

        if splits == 1:
            put(out, token, column, mix / total, mask)
        else:
            mixes, peaks, totals = partials
            part = ((tl.program_id(0) * H.count + head) * splits + tl.program_id(2)) * ROWS + row
            tl.store(mixes + part * H.columns + at, mix, mask)
            tl.store(peaks + part, peak)
            tl.store(totals + part, total)


@triton.jit(do_not_specialize=["splits", "rows"])
def merge_splits(
    out: tl.tuple,
    partials: tl.tuple,
    spans: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    H: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A program has one of a span's rows."""
    span, head, row = spans + tl.program_id(0) * _SPAN_FIELDS, tl.program_id(1), tl.program_id(2)
    if row < tl.load(span + 1) * H.gqa_ratio:
        mixes, peaks, totals = partials
        split, at = tl.arange(0, SPLITS)[:, None], tl.arange(0, H.columns)
        part = ((tl.program_id(0) * H.count + head) * splits + split) * rows + row
        peak = tl.load(peaks + part, split < splits, other=HIDDEN)
        share = tl.exp2(peak - tl.max(peak))
        total = tl.sum(share * tl.load(totals + part, split < splits, other=0.0))
        mix = tl.load(mixes + part * H.columns + at, (split < splits) & (at < H.size), other=0.0)
        column = (head * H.gqa_ratio + row % H.gqa_ratio) * H.size + at
        token = tl.load(span) + row // H.gqa_ratio
        put(out, token, column, tl.sum(mix * share, 0) / total, at < H.size)
