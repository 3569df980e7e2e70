"""Ollama's samplers, in its order: penalties, top-k, typical, top-p, min-p, temperature, draw."""

import hashlib
import math
import secrets
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wherry.errors import WherryError
from wherry.protocol.options import Options
from wherry.protocol.step import Floats, Logits, TopLogits

Ids = NDArray[np.intp]
_COLUMNS, _FEW = 512, 128
# Fewer rows are quicker one by one.
_WORTH_A_PASS = 5
_NO_IDS: Ids = np.arange(0)
_NOT_NUMBERS = (
    "the model gave scores that are not numbers, so its weights are likely damaged; "
    "download or convert it again"
)


class Scores(NamedTuple):
    """Log-probabilities as the model gave them, before any sampler."""

    chosen: float
    alternatives: list[tuple[int, float]]

    @classmethod
    def of(cls, logprobs: Floats, token: int, alternatives: int) -> "Scores":
        if math.isnan(chosen := float(logprobs[token])):
            raise WherryError(_NOT_NUMBERS)
        top = best(logprobs, alternatives).tolist() if alternatives else []
        return cls(chosen, [(n, float(logprobs[n])) for n in top])


class Sampler:
    def __init__(
        self, options: Options, bias: Mapping[int, float], banned: Collection[int] = ()
    ) -> None:
        self._options, self._banned = options, np.array(list(banned), np.intp)
        self._seed = secrets.randbits(63) if options.seed == -1 else options.seed
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)
        # Clients that send zeros for unset fields mean no penalty.
        self._repeat = options.repeat_penalty or 1
        # How many of the best tokens can be drawn, or 0 if any token may rise among them.
        penalties = self._repeat - 1, options.presence_penalty, options.frequency_penalty
        self._candidates = 1 if options.temperature == 0 else options.top_k
        self._candidates *= not bias and min(penalties) >= 0
        self._knobs = options.typical_p, options.top_p, options.min_p, options.temperature or 1

    def choose(self, logits: Logits, history: list[int], position: int) -> int:
        """The draw depends on the seed and `position` alone. `logits` is changed."""
        if isinstance(logits, TopLogits):
            if 0 < self._candidates <= len(logits.ids):
                scores = self._listed_scores(logits, history)
                if np.count_nonzero(scores > logits.floor) >= self._candidates:
                    return int(logits.ids[self._draw(scores, position)])
            logits = logits.whole()
        if len(self._biased):
            logits[self._biased] += self._bias
        if len(self._banned):
            logits[self._banned] = -np.inf
        self._penalize(logits, self._repeats(history))
        return self._draw(logits, position)

    def _listed_scores(self, row: TopLogits, history: list[int]) -> Floats:
        """A row's top logits after the bans and the penalties."""
        repeats = self._repeats(history)
        if not (repeats or len(self._banned)):
            return row.scores
        scores, ids = row.scores.copy(), row.ids.tolist()
        if len(self._banned):
            scores[np.isin(row.ids, self._banned)] = -np.inf
        self._penalize(scores, {bisect_left(ids, n): repeats[n] for n in repeats.keys() & ids})
        return scores

    def _draw(self, logits: Floats, position: int) -> int:
        options = self._options
        likeliest = int(logits.argmax())
        if not math.isfinite(logits[likeliest]):
            raise WherryError(_NOT_NUMBERS)
        if options.temperature == 0:
            return likeliest
        ids = best(logits, options.top_k) if options.top_k > 0 else np.arange(len(logits))
        if 0 < options.typical_p < 1:
            ids = ids[_typical(_weights(logits[ids]), options.typical_p)]
        elif 0 < options.top_k <= _FEW:
            return int(ids[self._draw_among_few(logits[ids].tolist(), position)])
        if options.top_p < 1:
            ids = ids[_nucleus(_weights(logits[ids]), options.top_p)]
        scores = logits[ids]
        if options.min_p > 0:
            kept = scores - scores.max() >= np.log(options.min_p)
            ids, scores = ids[kept], scores[kept]
        ladder = _weights(scores, options.temperature).cumsum(dtype=np.float64)
        return int(ids[ladder.searchsorted(self._uniform(position) * ladder[-1], "right")])

    def _draw_among_few(self, scores: list[float], position: int) -> int:
        """The rest of `_draw` for a short falling list, where NumPy's calls would cost the most."""
        options, top = self._options, scores[0]
        if options.top_p < 1:
            ladder = list(accumulate([math.exp(score - top) for score in scores]))
            least = scores[bisect_left(ladder, options.top_p * ladder[-1])]
            scores = [score for score in scores if score >= least]
        floor = top + math.log(options.min_p) if options.min_p > 0 else -math.inf
        divisor = options.temperature
        ladder = list(accumulate([math.exp((s - top) / divisor) for s in scores if s >= floor]))
        return bisect_right(ladder, self._uniform(position) * ladder[-1])

    def _repeats(self, history: list[int]) -> dict[int, int]:
        options, window = self._options, self._options.repeat_last_n
        is_neutral = (
            self._repeat == 1 and options.presence_penalty == options.frequency_penalty == 0
        )
        if not window or is_neutral:
            return {}
        return Counter(history[-window:] if window > 0 else history)

    def _penalize(self, logits: Floats, repeats: dict[int, int]) -> None:
        if repeats:
            options, ids = self._options, np.array(list(repeats))
            scores = logits[ids]
            scores = np.where(scores > 0, scores / self._repeat, scores * self._repeat)
            if options.frequency_penalty or options.presence_penalty:
                times = np.array(list(repeats.values()))
                scores -= times * options.frequency_penalty + options.presence_penalty
            logits[ids] = scores

    def _uniform(self, position: int) -> float:
        digest = hashlib.blake2b(f"{self._seed} {position}".encode(), digest_size=6).digest()
        return int.from_bytes(digest) / 2**48


class Draw(NamedTuple):
    sampler: Sampler
    row: TopLogits
    history: list[int]
    position: int


def draw_together(draws: Sequence[Draw]) -> list[int | None]:
    """Gives the token that each whole row would, or None where `Sampler.choose` must tell.

    It is `Sampler._draw_among_few` for all rows in one pass, since a GPU waits meanwhile.
    """
    if len(draws) < _WORTH_A_PASS:
        return [None] * len(draws)
    scores = np.array([own._listed_scores(row, history) for own, row, history, _ in draws], float)
    facts = [
        (own._candidates, row.floor, own._uniform(at), *own._knobs) for own, row, _, at in draws
    ]
    counts, floors, uniforms, typical_p, top_p, min_p, temperatures = np.array(facts).T[..., None]
    rows, order = np.arange(len(draws))[:, None], (-scores).argsort(1, kind="stable")
    falling = scores[rows, order[:, : max(1, int(counts.max()))]]
    is_known = (counts > 0) & ((falling > floors).sum(1, keepdims=True) >= counts)
    is_known &= np.isfinite(falling[:, :1]) & ~((typical_p > 0) & (typical_p < 1))
    with np.errstate(all="ignore"):
        below = falling - falling[:, :1]
        below[np.arange(below.shape[1]) >= counts] = -np.inf
        ladder = np.exp(below).cumsum(1)
        last = (ladder < top_p * ladder[:, -1:]).sum(1, keepdims=True)
        least = np.where(top_p < 1, below[rows, last.clip(max=below.shape[1] - 1)], -np.inf)
        ladder = (np.exp(below / temperatures) * (below >= np.fmax(least, np.log(min_p)))).cumsum(1)
        chosen = order[rows, (ladder <= uniforms * ladder[:, -1:]).argmin(1, keepdims=True)]
    found = zip(draws, chosen.ravel().tolist(), is_known.ravel().tolist(), strict=True)
    return [int(draw.row.ids[n]) if is_sure else None for draw, n, is_sure in found]


def best(scores: Floats, count: int) -> Ids:
    """The ids of the highest scores, highest first, and the lowest id first among equals."""
    ids = _NO_IDS
    if count <= _COLUMNS <= len(scores):
        # Each column's peak is a score of its own, so none of the best is below the count-th peak.
        peaks = scores[: len(scores) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(0)
        peaks.partition(-count)
        ids = (scores >= peaks[-count]).nonzero()[0]
    if len(ids) < count:
        ids = np.arange(len(scores))
    return ids[(-scores[ids]).argsort(kind="stable")[:count]]


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    return shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))


def _weights(scores: Floats, temperature: float = 1.0) -> Floats:
    """Numbers in proportion to the probabilities."""
    below: Floats = scores - scores.max()
    if temperature != 1:
        # Lower ones come to nothing anyway, and could overflow.
        divisor = max(temperature, 1e-30)
        np.maximum(below, -200 * divisor, out=below)
        below /= divisor
    weights: Floats = np.exp(below)
    return weights


def _nucleus(weights: Floats, mass: float) -> Ids:
    # Sorting the numbers alone is many times faster than sorting their ids.
    falling = np.sort(weights)[::-1]
    ladder = falling.cumsum(dtype=np.float64)
    kept: Ids = (weights >= falling[ladder.searchsorted(mass * ladder[-1])]).nonzero()[0]
    return kept


def _typical(weights: Floats, mass: float) -> Ids:
    probabilities = weights / weights.sum()
    ids = np.flatnonzero(probabilities)
    surprise = -np.log(probabilities[ids])
    distance = np.abs(surprise - probabilities[ids] @ surprise)
    order = ids[np.argsort(distance, kind="stable")]
    return order[: probabilities[order].cumsum(dtype=np.float64).searchsorted(mass) + 1]
