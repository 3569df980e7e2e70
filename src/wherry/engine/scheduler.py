"""Decides what each step computes. It touches no device and no clock."""

import heapq
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from types import MappingProxyType
from typing import NamedTuple

from wherry.engine.cache.manager import KVCacheManager
from wherry.engine.cache.prefix import Hit, common_length
from wherry.engine.sequence import Sequence, SequenceGroup
from wherry.engine.token_shares import TokenShares
from wherry.engine.waiting import WaitingQueue
from wherry.graph.graph import Graph
from wherry.protocol.sequence_input import PictureSpan, SequenceInput
from wherry.protocol.step import PAGE_TOKENS, Capacity, Chunk, Step

# A priority, the number of its request's sequences that come before it, and a time of arrival.
_Place = tuple[int, int, int]
# Of a request's texts that are read whole, only enough start to choose this many steps from. More
# would hold pages and be looked at in every step, to no use.
_STEPS_AHEAD = 2


class Plan(NamedTuple):
    step: Step
    # The sequence of each of the step's chunks.
    sequences: list[Sequence]
    cost: float
    has_decode: bool = True
    has_prefill: bool = False
    # The tokens at the end of a sequence's chunk that may be wrong.
    drafts: Mapping[Sequence, list[int]] = MappingProxyType({})


class Scheduler:
    """A scheduler for continuous batching.

    Places and pages go by priority, then to each request in turn, and then by age.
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
        # The first would be the last to be preempted.
        self.running: list[Sequence] = []
        self.waiting = WaitingQueue()
        # The next sequence to start, if only pages are lacking, and the bytes that it needs.
        self.blocked: tuple[Sequence, int] | None = None
        # Whether a sequence would have started, but for the rows of its pictures.
        self.awaits_pictures = False
        # They hold no pages and no place, until they are resumed.
        self.paused: set[Sequence] = set()
        self._capacity = capacity
        self._shares = TokenShares(cache, capacity, attention_cost)
        self.token_cost = self._shares.token_cost

    @classmethod
    def for_graph(cls, graph: Graph, capacity: Capacity) -> "Scheduler":
        cache = KVCacheManager(graph.cache_groups, capacity)
        return cls(cache, capacity, graph.attention_cost, graph.long_after)

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.is_running:
            self.running.remove(sequence)
            self.cache.detach(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.paused.discard(sequence)
        if self.blocked and self.blocked[0] is sequence:
            self.blocked = None

    def pause(self, sequence: Sequence) -> None:
        if sequence.is_running or sequence in self.waiting:
            self.remove(sequence)
            self.paused.add(sequence)

    def resume(self, sequence: Sequence) -> None:
        if sequence in self.paused:
            self.restart(sequence, sequence.input)

    def restart(self, sequence: Sequence, input: SequenceInput) -> None:
        """Queues a sequence to go on with another input, ahead of its request's others."""
        self.remove(sequence)
        sequence.input, sequence.repeats = input, 0
        self.waiting.add(sequence)

    def resize(self, cache_bytes: int) -> None:
        """Sets the cache's budget. Cached pages go first, and then sequences are preempted."""
        while self.cache.pool.held_bytes > cache_bytes:
            self._preempt()
        self.cache.pool.resize(cache_bytes)

    @property
    def promised_bytes(self) -> int:
        """The further bytes that the running sequences need for their prompts."""
        return sum(self.cache.bytes_to_finish(s) for s in self.running if not s.is_decoding)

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
        shares = self._shares.share_out(self.running, self.waiting, prefill_budget)
        self._limit_scoring(shares)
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
            if scores := sequence.open_scores:
                outputs += scores.outputs_for(start, start + count)
            chunks.append(self._chunk(sequence, tokens, outputs, len(drafted)))
            cost += len(tokens) * self.token_cost(sequence)
        step = Step(chunks, self.cache.pool.take_edits())
        decoding = [sequence.is_decoding for sequence in sequences]
        return Plan(step, sequences, cost, any(decoding), not all(decoding), tried)

    def _limit_scoring(self, shares: dict[Sequence, int]) -> None:
        """Each token that is scored takes a row of output, and a step has only so many."""
        spare = self._capacity.step_outputs - len(self.running)
        for sequence in self.running:
            if (scores := sequence.open_scores) and shares.get(sequence):
                plain = max(0, scores.count - 1 - sequence.computed)
                shares[sequence] = min(shares[sequence], plain + 1 + spare)
                spare -= max(0, shares[sequence] - plain - 1)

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
        """Starts sequences in order, as long as each can be prefilled.

        `restore` may add to the cache first, within the bytes that it is given.
        """
        for grown in [s for s in self.running if self._is_long(s) and not s.long_rope]:
            self.restart(grown, grown.input)
        self.blocked, self.awaits_pictures = None, False
        if not self.waiting:
            return
        places = self._sort_running()
        counts = Counter(sequence.group for sequence in self.running)
        whole_texts = Counter[SequenceGroup]()
        for text in self.running:
            whole_texts[text.group] += text.backlog * text.needs_single_chunk
        turns = [(_place(g, counts[g]), n, g) for n, g in enumerate(self.waiting.groups)]
        heapq.heapify(turns)
        promised = sum(map(self.cache.bytes_to_finish, self.running))
        # Those that start here come before all that still wait, so none of them is preempted here.
        started: list[Sequence] = []
        while turns:
            (priority, turn, _), order, group = heapq.heappop(turns)
            sequence = self.waiting.first_of(group)
            if not sequence or whole_texts[group] >= _STEPS_AHEAD * self._shares.full_step:
                continue
            yields = bool(self.running) and places[self.running[-1]][:2] > (priority, turn)
            is_full = len(self.running) + len(started) == self._capacity.sequences
            if is_full and not yields:
                break
            if self._long_after:
                sequence.long_rope = self._is_long(sequence)
            hit = self.cache.find(sequence)
            others = chain(self.running, started)
            if any(self._will_compute(other, sequence, hit.tokens) for other in others):
                continue
            size = self.cache.bytes_to_start(sequence, hit)
            room = self.cache.pool.available_bytes - promised
            if not is_full and size <= room:
                if restore and not (sequence.needs_single_chunk or sequence.open_scores):
                    restore(sequence, room)
                    hit = self.cache.find(sequence)
                if lacking := sequence.input.lacking(hit.tokens):
                    self._await(lacking)
                    continue
                self._start(sequence, hit)
                started.append(sequence)
                whole_texts[group] += sequence.backlog * sequence.needs_single_chunk
                promised, turn = promised + self.cache.bytes_to_finish(sequence), turn + 1
            elif yields and (lacking := sequence.input.lacking(hit.tokens)):
                # Nobody is preempted for one that could not start.
                self._await(lacking)
                continue
            elif yields:
                promised -= self.cache.bytes_to_finish(self.running[-1])
                self._preempt()
            else:
                self.blocked = sequence, size
                break
            heapq.heappush(turns, (_place(group, turn), order, group))
        self.running += started
        self._sort_running()

    def _await(self, pictures: list[PictureSpan]) -> None:
        self.awaits_pictures = True
        for picture in pictures:
            picture.source.request()

    def _sort_running(self) -> dict[Sequence, _Place]:
        counts, places = Counter[SequenceGroup](), {}
        for sequence in self.running:
            places[sequence] = _place(sequence.group, counts[sequence.group])
            counts[sequence.group] += 1
        self.running = sorted(self.running, key=places.__getitem__)
        return places

    def _start(self, sequence: Sequence, hit: Hit) -> None:
        self.waiting.remove(sequence)
        self.cache.attach(sequence, hit)
        if sequence.cached_tokens is None:
            unit = PAGE_TOKENS if sequence.input.scope.is_shared else 1
            sequence.cached_tokens = hit.tokens // unit * unit

    def _chunk(self, sequence: Sequence, tokens: list[int], outputs: int, drafts: int = 0) -> Chunk:
        input, start = sequence.input, sequence.computed
        chunk = Chunk(
            tokens,
            start,
            self.cache.tables(sequence),
            outputs + drafts,
            token_type_split=input.token_type_split,
            long_rope=sequence.long_rope,
            drafts=drafts,
            adapter=input.adapter,
        )
        if not input.pictures:
            return chunk
        end = start + len(tokens)
        if axes := input.positions(start, end):
            chunk = replace(chunk, positions=axes[0], grid=(axes[1], axes[2]))
        rows = list(input.embeddings(start, end))
        return replace(chunk, embeddings=rows, blocks=input.blocks(start, end))

    def _reserve(self, sequence: Sequence, count: int) -> bool:
        """Finds pages by preempting the sequences that follow this one, and at last itself."""
        while not self.cache.reserve(sequence, count):
            if self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        last = self.running[-1]
        last.preemptions += 1
        self.restart(last, last.input)
        return last

    def _is_long(self, sequence: Sequence, more: int = 0) -> bool:
        return len(sequence.tokens) + more > (self._long_after or self._capacity.context + 1)

    def _will_compute(self, running: Sequence, waiting: Sequence, cached: int) -> bool:
        """True if more of what `waiting` needs is about to be cached, so that it should wait."""
        if (
            waiting.needs_single_chunk
            or running.namespace != waiting.namespace
            or running.group.priority > waiting.group.priority
        ):
            return False
        if scores := waiting.open_scores:
            end = (scores.count // PAGE_TOKENS + 1) * PAGE_TOKENS if running.open_scores else 0
        else:
            end = self.cache.next_reusable(running, cached) or 0
        return running.computed < end < len(waiting.tokens) and (
            running.input.keys[:end] == waiting.input.keys[:end]
        )


def _place(group: SequenceGroup, turn: int) -> _Place:
    return group.priority, turn, group.arrived_ns
