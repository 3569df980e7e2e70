"""Shares one step's tokens among the running sequences."""

import math
from collections import Counter

from wherry.engine.cache.manager import KVCacheManager
from wherry.engine.sequence import Sequence, SequenceGroup
from wherry.engine.waiting import WaitingQueue
from wherry.protocol.step import Capacity

# Short prompts are prefilled at once, before any reply streams, if this many steps will do.
_BURST_STEPS = 4
# A request is small, and a step is short, up to this part of a full step.
_SHORT = 4
# One small request is often followed by another, so this many steps after it are short.
_SHORT_STEPS = 8
# Beside more urgent work, the rest gets this part of a full step, which takes hardly any time.
_YIELDING = 64

Shares = dict[Sequence, int]


class TokenShares:
    """Cost is counted in tokens at the start of a context. Later ones cost more, for attention."""

    def __init__(self, cache: KVCacheManager, capacity: Capacity, attention_cost: float) -> None:
        self._cache, self._attention_cost = cache, attention_cost
        self._most = capacity.step_tokens
        self.full_step = min(capacity.batch_tokens, capacity.step_tokens)
        self._short_steps_left = 0
        # By request, the tokens of prompts that it has had. A newcomer starts at the fair share.
        self._served: dict[SequenceGroup, float] = {}
        self._fair_share = 0.0

    def token_cost(self, sequence: Sequence) -> float:
        return 1 + sequence.computed * self._attention_cost

    def share_out(
        self, running: list[Sequence], waiting: WaitingQueue, prefill_budget: float
    ) -> Shares:
        """`running` has the most urgent first. Each of those gets a token if it is decoding."""
        urgent = [s for s in running if s.group.priority == running[0].group.priority]
        shares = {sequence: sequence.backlog for sequence in urgent if sequence.is_decoding}
        if prompts := [sequence for sequence in urgent if sequence not in shares]:
            # Requests sent together arrive a moment apart, and the first should not slow others.
            is_burst = (
                all(len(s.tokens) <= self.full_step and not s.is_streaming for s in urgent)
                and sum(len(s.tokens) for s in urgent) <= _BURST_STEPS * self.full_step
            )
            if is_burst and sum(s.backlog for s in urgent) > self.full_step:
                # A second token would make a stream of it, and the rest would then be paced.
                shares = {}
            budget = math.inf if is_burst or not shares else prefill_budget
            prompts, tokens = self._choose(
                self._by_fair_finish(prompts), waiting, has_company=len(urgent) < len(running)
            )
            self._prefill(
                shares, prompts, min(tokens, self.full_step - sum(shares.values())), budget
            )
        room = min(max(1, self.full_step // _YIELDING), self._most - sum(shares.values()))
        for sequence in running[len(urgent) :]:
            wanted = self._cache.until_checkpoint(sequence)
            is_whole = sequence.needs_single_chunk or sequence.is_decoding
            shares[sequence] = 0 if is_whole and wanted > room else min(wanted, room)
            room -= shares[sequence]
        for sequence in shares:
            if sequence.input.pictures:
                self._keep_blocks_whole(shares, sequence)
        return shares

    def _keep_blocks_whole(self, shares: Shares, sequence: Sequence) -> None:
        """A chunk that would end among tokens that see each other ends before them, or after."""
        start, end = sequence.computed, sequence.computed + shares[sequence]
        for block in sequence.input.blocks(end - 1, end) if end > start else ():
            if end < block.stop:
                fits = sum(shares.values()) + block.stop - end <= self._most
                shares[sequence] = max(0, (block.stop if fits else block.start) - start)

    def _choose(
        self, prompts: list[Sequence], waiting: WaitingQueue, has_company: bool
    ) -> tuple[list[Sequence], int]:
        """The prompts that take part, and their most tokens.

        Beside a large request, small ones get a step of their own, though never two in a row.
        """
        backlogs, short = Counter[SequenceGroup](), max(1, self.full_step // _SHORT)
        for sequence in prompts:
            backlogs[sequence.group] += sequence.backlog
        sizes = {g: math.inf if waiting.first_of(g) else size for g, size in backlogs.items()}
        small = [sequence for sequence in prompts if sizes[sequence.group] <= short]
        is_beside_large = has_company or max(sizes.values()) > self.full_step
        if small and is_beside_large and self._short_steps_left <= _SHORT_STEPS:
            self._short_steps_left = _SHORT_STEPS + 1
            return small, self.full_step
        self._short_steps_left = max(0, self._short_steps_left - 1)
        return prompts, short if self._short_steps_left else self.full_step

    def _by_fair_finish(self, prompts: list[Sequence]) -> list[Sequence]:
        """The order in which prompts would end if every request got the same rate of tokens."""
        self._served = {s.group: self._served.get(s.group, self._fair_share) for s in prompts}
        ahead, finish = dict(self._served), {}
        for sequence in prompts:
            finish[sequence] = ahead[sequence.group] = ahead[sequence.group] + sequence.backlog
        return sorted(prompts, key=finish.__getitem__)

    def _prefill(self, shares: Shares, prompts: list[Sequence], room: int, budget: float) -> None:
        """The oldest long prompt gets half, so that shorter ones cannot hold it up for long."""
        long = (s for s in prompts if s.backlog > self.full_step and not s.needs_single_chunk)
        oldest = [(s, 2) for s in sorted(long, key=lambda s: s.group.rank)[:1]]
        is_first = True
        for sequence, divisor in (*oldest, *((sequence, 1) for sequence in prompts)):
            wanted = self._cache.until_checkpoint(sequence) - shares.get(sequence, 0)
            if sequence.needs_single_chunk:
                count = wanted if wanted <= room or is_first else 0
            else:
                affordable = int(min(room, budget / self.token_cost(sequence))) // divisor
                count = min(wanted, max(affordable, int(is_first)))
            shares[sequence] = shares.get(sequence, 0) + count
            self._served[sequence.group] += count
            self._fair_share += count / len(self._served)
            room, is_first = max(0, room - count), False
            budget = max(0, budget - count * self.token_cost(sequence))
