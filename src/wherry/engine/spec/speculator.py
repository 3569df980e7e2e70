"""Chooses the draft tokens that a step verifies: as many as raise the tokens a second."""

import heapq
import math
from collections.abc import Iterator
from itertools import chain

from wherry.engine.scheduler import Plan, Scheduler
from wherry.engine.sequence import Sequence
from wherry.engine.spec.proposer import DraftToken, Price, Proposer

# After a draft token that is this likely, a dearer proposer is not worth its time.
_SURE = 0.7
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
    def __init__(self, scheduler: Scheduler, proposers: list[Proposer]) -> None:
        """`proposers` come cheapest first. Each is asked only where those before are unsure."""
        self._scheduler, self._proposers = scheduler, proposers
        self._step_time = StepTime()

    def drafts(self) -> dict[Sequence, list[int]]:
        """Gives none during a prefill, since a prompt's tokens are a surer use of a step."""
        if not (running := self._scheduler.running):
            return {}
        followed = [sequence for sequence in running if sequence.max_draft_tokens]
        asking = list(followed) if all(sequence.is_decoding for sequence in running) else []
        cost = sum(map(self._scheduler.token_cost, running))
        price = Price(self._step_time.of, cost, len(running), cost / len(running))
        offers: dict[Sequence, Iterator[DraftToken]] = {}
        for proposer in self._proposers:
            for sequence, drafts in proposer.propose(followed, asking, price).items():
                if first := next(drafts, None):
                    offers[sequence] = chain([first], drafts)
                    if first.chance >= _SURE:
                        asking.remove(sequence)
        return self._choose(offers, price) if offers else {}

    def share_of(self, cost: float, plan: Plan) -> float:
        """The part of a step's time that a step of that cost alone would have taken."""
        if cost == plan.cost:
            return 1.0
        return self._step_time.of(cost) / self._step_time.of(plan.cost)

    def record(self, plan: Plan, seconds: float) -> None:
        self._step_time.record(plan.cost, seconds)

    def _choose(
        self, offers: dict[Sequence, Iterator[DraftToken]], price: Price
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
        for _ in range(self._scheduler.draft_token_budget):
            if not heap:
                break
            negated, order, token, sequence = heapq.heappop(heap)
            price = price._replace(token_cost=self._scheduler.token_cost(sequence))
            if -negated < price.min_chance():
                break
            chosen.setdefault(sequence, []).append(token)
            price = price.plus(-negated)
            offer_next(order, sequence, -negated)
        return chosen
