"""Decides what each step computes. It touches no device and no clock."""

from collections import deque
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from wherry.engine.cache.manager import KVCacheManager
from wherry.engine.cache.prefix import common_length
from wherry.engine.sequence import Sequence
from wherry.graph.graph import Graph
from wherry.protocol.sequence_input import SequenceInput
from wherry.protocol.step import PAGE_TOKENS, Capacity, Chunk, Step

# Short prompts are prefilled at once, before any reply streams, if this many steps will do.
_BURST_STEPS = 4


class Plan(NamedTuple):
    step: Step
    # The sequence of each of the step's chunks.
    sequences: list[Sequence]
    cost: float
    is_decode_only: bool = True
    # The tokens at the end of a sequence's chunk that may be wrong.
    drafts: Mapping[Sequence, list[int]] = MappingProxyType({})


class Scheduler:
    """A scheduler for continuous batching.

    Cost is counted in tokens at the start of a context. Later ones cost more, for attention.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        capacity: Capacity,
        attention_cost: float,
        long_after: int | None = None,
    ) -> None:
        """A sequence that grows beyond `long_after` tokens is computed afresh, as a long one."""
        self._long_after = long_after
        self.cache = cache
        # Both in the order in which they would be given memory.
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        # They hold no pages and no place, until they are resumed.
        self.paused: set[Sequence] = set()
        self._capacity = capacity
        self._attention_cost = attention_cost

    @classmethod
    def for_graph(cls, graph: Graph, capacity: Capacity) -> "Scheduler":
        cache = KVCacheManager(graph.cache_groups, capacity)
        return cls(cache, capacity, graph.attention_cost, graph.long_after)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.cache.detach(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.paused.discard(sequence)

    def pause(self, sequence: Sequence) -> None:
        if sequence.is_running or sequence in self.waiting:
            self.remove(sequence)
            self.paused.add(sequence)

    def resume(self, sequence: Sequence) -> None:
        if sequence in self.paused:
            self.restart(sequence, sequence.input)

    def restart(self, sequence: Sequence, input: SequenceInput) -> None:
        """Queues a sequence to go on with another input, ahead of those that are waiting."""
        self.remove(sequence)
        sequence.input, sequence.repeats = input, 0
        self.waiting.appendleft(sequence)

    @property
    def draft_token_budget(self) -> int:
        capacity, tokens = self._capacity, sum(sequence.backlog for sequence in self.running)
        # The next step may have to repeat them, beside a token of every other sequence.
        tokens = max(tokens, capacity.sequences)
        return min(capacity.step_outputs - len(self.running), capacity.step_tokens - tokens)

    def plan(
        self, prefill_budget: float, drafts: Mapping[Sequence, list[int]] | None = None
    ) -> Plan:
        """Plans a step. `prefill_budget` bounds the cost of prompts while any sequence is decoding.

        Draft tokens are for a step in which every sequence is decoding.
        """
        shares = self._share_out(prefill_budget)
        # Preemption shortens this list from its end, where nothing is planned yet.
        sequences = [s for s in self.running if shares.get(s) and self._reserve(s, shares[s])]
        # They get only the pages that are left over.
        tried = {
            sequence: tokens
            for sequence, tokens in (drafts or {}).items()
            if sequence in sequences
            and self._is_long(sequence, len(tokens)) == self._is_long(sequence)
            and self.cache.reserve(sequence, shares[sequence], len(tokens))
        }
        chunks, cost = [], 0.0
        for sequence in sequences:
            count, start, drafted = shares[sequence], sequence.computed, tried.get(sequence, [])
            tokens = sequence.tokens[start : start + count] + drafted
            outputs = count if sequence.needs_single_chunk else int(count == sequence.backlog)
            chunks.append(self._chunk(sequence, tokens, outputs, len(drafted)))
            cost += len(tokens) * self.token_cost(sequence)
        step = Step(chunks, self.cache.pool.take_edits())
        return Plan(step, sequences, cost, all(s.is_decoding for s in sequences), tried)

    def prepare_next(self) -> Plan | None:
        """The next plan, if each sequence only awaits a token. They are filled in by `confirm`."""
        cache, context = self.cache, self._capacity.context
        chunks = []
        for sequence in self.running:
            if (
                sequence.backlog
                or sequence.computed in (context, self._long_after)
                or not cache.reserve(sequence, 1)
            ):
                return None
            chunks.append(self._chunk(sequence, [0], 1))
        cost = sum(map(self.token_cost, self.running))
        is_sound = chunks and not cache.pool.edits
        return Plan(Step(chunks), list(self.running), cost) if is_sound else None

    def confirm(self, prepared: Plan) -> bool:
        """Fills in a prepared plan's tokens, and returns whether the plan still holds."""
        if self.cache.pool.edits or prepared.sequences != self.running:
            return False
        for sequence, chunk in zip(self.running, prepared.step.chunks, strict=True):
            assert isinstance(chunk.tokens, list)
            chunk.tokens[:] = sequence.tokens[-1:]
        return True

    def commit(self, plan: Plan) -> None:
        """Draft tokens count as far as the sequences have taken them up."""
        for sequence, chunk in zip(plan.sequences, plan.step.chunks, strict=True):
            if sequence.is_running:
                own = sequence.tokens[chunk.start : chunk.start + len(chunk.tokens)]
                right = count = common_length(chunk.tokens, own)
                if chunk.drafts and self.cache.is_recurrent:
                    self.cache.resolve_drafts(sequence, all_accepted=right == len(chunk.tokens))
                    count = (
                        right if right == len(chunk.tokens) else len(chunk.tokens) - chunk.drafts
                    )
                sequence.repeats = right - count
                self.cache.commit(sequence, count)

    def admit(self, restore: Callable[[Sequence, int], None] | None = None) -> None:
        """Starts sequences in order, as long as each can be prefilled without preempting.

        `restore` may add to the cache first, within the bytes that it is given.
        """
        cache = self.cache
        for sequence in [s for s in self.running if self._is_long(s) and not s.long_rope]:
            self.restart(sequence, sequence.input)
        for sequence in list(self.waiting):
            if len(self.running) == self._capacity.sequences:
                return
            if self._long_after:
                sequence.long_rope = self._is_long(sequence)
            hit = cache.find(sequence)
            if any(self._will_compute(other, sequence, hit.tokens) for other in self.running):
                continue
            promised = sum(map(cache.bytes_to_finish, self.running))
            if promised + cache.bytes_to_start(sequence, hit) > cache.pool.available_bytes:
                return
            if restore and not sequence.needs_single_chunk:
                restore(sequence, cache.pool.available_bytes - promised)
                hit = cache.find(sequence)
            self.waiting.remove(sequence)
            self.running.append(sequence)
            cache.attach(sequence, hit)
            if sequence.cached_tokens is None:
                unit = PAGE_TOKENS if sequence.input.scope.is_shared else 1
                sequence.cached_tokens = hit.tokens // unit * unit

    def _chunk(self, sequence: Sequence, tokens: list[int], outputs: int, drafts: int = 0) -> Chunk:
        return Chunk(
            tokens,
            sequence.computed,
            self.cache.tables(sequence),
            outputs + drafts,
            token_type_split=sequence.input.token_type_split,
            long_rope=sequence.long_rope,
            drafts=drafts,
        )

    def _share_out(self, prefill_budget: float) -> dict[Sequence, int]:
        """Each decode gets its token. The oldest prefill gets half the rest, then short ones."""
        shares = {sequence: sequence.backlog for sequence in self.running if sequence.is_decoding}
        prompts = [sequence for sequence in self.running if sequence not in shares]
        if not prompts:
            return shares
        # Requests sent together arrive a moment apart, and the first should not slow the others.
        step_tokens = self._capacity.step_tokens
        is_burst = (
            all(len(s.tokens) <= step_tokens and not s.is_streaming for s in self.running)
            and sum(len(s.tokens) for s in self.running) <= _BURST_STEPS * step_tokens
        )
        if is_burst and sum(s.backlog for s in self.running) > step_tokens:
            # A second token would make a stream of it, and the rest would then be paced.
            shares = {}
        room = step_tokens - sum(shares.values())
        budget = float("inf") if is_burst or not shares else prefill_budget
        turns = [(prompts[0], 2), *((s, 1) for s in sorted(prompts, key=lambda s: s.backlog))]
        for sequence, divisor in turns:
            affordable = int(min(room, budget / self.token_cost(sequence))) // divisor
            wanted = self.cache.until_checkpoint(sequence) - shares.get(sequence, 0)
            count = min(wanted, max(affordable, divisor - 1))
            if sequence.needs_single_chunk:
                count = wanted if wanted <= room else 0
            shares[sequence] = shares.get(sequence, 0) + count
            room -= count
            budget = max(0, budget - count * self.token_cost(sequence))
        return shares

    def _reserve(self, sequence: Sequence, count: int) -> bool:
        """Finds pages by preempting the newest sequences, this one last of all."""
        while not self.cache.reserve(sequence, count):
            newest = self.running[-1]
            newest.preemptions += 1
            self.restart(newest, newest.input)
            if newest is sequence:
                return False
        return True

    def token_cost(self, sequence: Sequence) -> float:
        return 1 + sequence.computed * self._attention_cost

    def _is_long(self, sequence: Sequence, more: int = 0) -> bool:
        return len(sequence.tokens) + more > (self._long_after or self._capacity.context + 1)

    def _will_compute(self, running: Sequence, waiting: Sequence, cached: int) -> bool:
        """True if more of what `waiting` needs is about to be cached, so that it should wait."""
        if waiting.needs_single_chunk or running.namespace != waiting.namespace:
            return False
        end = self.cache.next_reusable(running, cached) or 0
        return running.computed < end < len(waiting.tokens) and (
            running.input.keys[:end] == waiting.input.keys[:end]
        )
