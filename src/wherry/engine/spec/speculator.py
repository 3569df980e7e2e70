"""Decides how many draft tokens each step checks: as many as raise the tokens expected in a second."""

import heapq
import math
from collections.abc import Iterator
from itertools import chain, islice

from wherry.engine.scheduler import Plan, Scheduler
from wherry.engine.sequence import Sequence
from wherry.engine.spec.draft_model import DraftModelProposer
from wherry.engine.spec.ngram import DraftToken, NgramIndex

# A recalled draft token that is this likely is not worth a draft model's time.
_SURE = 0.7
# A draft token's chance must lie this far from breaking even towards certainty, since it is an estimate.
_MARGIN = 0.2
# Until there are measurements: how many tokens take as long to compute as the weights to read.
_USUAL_BALANCE = 4.0
_LEAST_LEARNING = 0.15


class StepTime:
    """A step takes the time to read the weights or the time to compute, whichever is longer.

    The two are joined smoothly, by their cubes. Each measurement corrects the one that it is about.
    """

    def __init__(self) -> None:
        self._reading, self._per_cost = _USUAL_BALANCE, 1.0
        self._steps = 0

    def of(self, cost: float) -> float:
        return math.cbrt(self._reading**3 + (cost * self._per_cost) ** 3)

    def record(self, cost: float, seconds: float) -> None:
        ratio, computing = seconds / self.of(cost), (cost * self._per_cost / self.of(cost)) ** 3
        self._steps += 1
        rate = max(_LEAST_LEARNING, min(1, 8 / self._steps))
        shares = (1, 1) if self._steps == 1 else (rate * (1 - computing), rate * computing)
        self._reading *= ratio ** shares[0]
        self._per_cost *= ratio ** shares[1]


class Speculator:
    def __init__(self, scheduler: Scheduler, drafter: DraftModelProposer | None = None) -> None:
        self._scheduler, self._drafter = scheduler, drafter
        self._recalls: dict[Sequence, NgramIndex] = {}
        self._step_time = StepTime()

    def draft(self) -> dict[Sequence, list[int]]:
        """None while a prompt is being read, since its tokens are a surer use of a step."""
        running = self._scheduler.running
        drafting = [sequence for sequence in running if sequence.max_draft_tokens]
        is_quiet = all(sequence.is_decoding for sequence in running)
        self._recalls = {
            s: r for s in drafting if (r := self._recalls.get(s)) and r.tokens is s.tokens
        }
        offers: dict[Sequence, Iterator[DraftToken]] = {}
        unsure = []
        for sequence in drafting if is_quiet else ():
            if sequence not in self._recalls:
                self._recalls[sequence] = NgramIndex(sequence.tokens)
            first = list(islice(recalled := self._recalls[sequence].drafts(), 1))
            if first:
                offers[sequence] = chain(first, recalled)
            if not first or first[0].chance < _SURE:
                unsure.append(sequence)
        cost = sum(map(self._scheduler.token_cost, running))
        if self._drafter and running:
            least = self._least_chance(len(running), cost, cost / len(running))
            drafts = self._drafter.draft(drafting, unsure, least, self._step_time.of(cost))
            offers |= {sequence: iter(own) for sequence, own in drafts.items()}
        return self._choose(offers, cost) if offers else {}

    def share_of(self, cost: float, plan: Plan) -> float:
        """The part of a step's time that a step of that cost alone would have taken."""
        if cost == plan.cost:
            return 1.0
        return self._step_time.of(cost) / self._step_time.of(plan.cost)

    def record(self, plan: Plan, seconds: float) -> None:
        self._step_time.record(plan.cost, seconds)

    def _choose(
        self, offers: dict[Sequence, Iterator[DraftToken]], cost: float
    ) -> dict[Sequence, list[int]]:
        chosen: dict[Sequence, list[int]] = {}
        # For each sequence, the chance that its next draft token is accepted, negated.
        heap: list[tuple[float, int, int, Sequence]] = []

        def offer_next(order: int, sequence: Sequence, reached: float) -> None:
            has_room = len(chosen.get(sequence, ())) < sequence.max_draft_tokens
            if has_room and (draft := next(offers[sequence], None)):
                heapq.heappush(heap, (-reached * draft.chance, order, draft.token, sequence))

        for order, sequence in enumerate(offers):
            offer_next(order, sequence, 1.0)
        expected = float(len(self._scheduler.running))
        for _ in range(self._scheduler.draft_token_budget):
            if not heap:
                break
            negated, order, token, sequence = heapq.heappop(heap)
            more = self._scheduler.token_cost(sequence)
            if -negated < self._least_chance(expected, cost, more):
                break
            chosen.setdefault(sequence, []).append(token)
            expected, cost = expected - negated, cost + more
            offer_next(order, sequence, -negated)
        return chosen

    def _least_chance(self, expected: float, cost: float, more: float) -> float:
        """That makes one more draft token pay, in a step which is expected to give that many tokens."""
        longer = self._step_time.of(cost + more) / self._step_time.of(cost) - 1
        return _MARGIN + (1 - _MARGIN) * longer * expected
