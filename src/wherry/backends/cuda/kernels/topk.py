"""Makes each row's record of its top logits, in two launches."""

import math

import triton
import triton.language as tl

from wherry.backends.cuda.kernels.values import HIDDEN
from wherry.backends.gpu import top_logits

PILES, FROM_A_PILE = tl.constexpr(top_logits.PILES), tl.constexpr(top_logits.FROM_A_PILE)
LENGTH, RECORD = tl.constexpr(top_logits.LENGTH), tl.constexpr(top_logits.RECORD)
FOUND = tl.constexpr(PILES.value * FROM_A_PILE.value)
# A row's scores and ids, then each pile's floor.
FINDINGS = tl.constexpr(2 * FOUND.value + PILES.value)


@triton.jit(do_not_specialize=["width"])
def topk_partial(
    findings: tl.tensor,
    logits: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    DEPTH: tl.constexpr,
    OWN: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row < tl.load(count):
        pile = tl.program_id(1) * OWN + tl.arange(0, OWN)
        ids = tl.arange(0, DEPTH)[:, None] * PILES + pile
        scores = tl.load(logits[0] + row * logits[1] + ids, ids < width, other=HIDDEN)
        # What is not a number comes first, so that the sampler sees it.
        scores = tl.where(scores == scores, tl.maximum(scores, HIDDEN), math.inf)
        out = findings + row * FINDINGS + pile
        peak = tl.max(scores, 0)
        for n in tl.static_range(FROM_A_PILE):
            best = tl.min(tl.where(scores == peak, ids, DEPTH * PILES), 0)
            tl.store(out + n * PILES, peak)
            tl.store(out + FOUND + n * PILES, best.to(tl.float32))
            scores = tl.where(ids == best, -math.inf, scores)
            peak = tl.max(scores, 0)
        tl.store(out + 2 * FOUND, peak)


@triton.jit
def topk_merge(
    records: tl.tensor, findings: tl.tensor, count: tl.tensor, OWN: tl.constexpr
) -> None:
    """A finding's place is the number of those that beat it. Of equals, the lower id wins."""
    row = tl.program_id(0)
    if row < tl.load(count):
        found, out = findings + row * FINDINGS, records + row * RECORD
        own, every = tl.program_id(1) * OWN + tl.arange(0, OWN), tl.arange(0, FOUND)[None, :]
        score, id = tl.load(found + own), tl.load(found + FOUND + own)
        scores, ids = tl.load(found + every), tl.load(found + FOUND + every)
        beats = (scores > score[:, None]) | (scores == score[:, None]) & (ids < id[:, None])
        place = tl.sum(beats.to(tl.int32), 1)
        tl.store(out + place, score, place < LENGTH)
        tl.store(out + LENGTH + place, id, place < LENGTH)
        if tl.program_id(1) == 0:
            tl.store(out + 2 * LENGTH, tl.max(tl.load(found + 2 * FOUND + tl.arange(0, PILES))))
