"""Proposes draft tokens with a small model, which follows each sequence in a cache of its own."""

import math
import time
from collections.abc import Iterator

import numpy as np

from wherry.engine.cache.manager import KVCacheManager
from wherry.engine.cache.sequence import CachedSequence
from wherry.engine.sequence import Sequence
from wherry.engine.spec.proposer import AcceptanceRate, DraftToken, Price
from wherry.graph.graph import Graph
from wherry.protocol.phases import Clock
from wherry.protocol.step import Backend, Capacity, Chunk, Logits, Step, TopLogits

# By the small model's own probability, in fifths: how often it is right, until there is a score.
_BY_PROBABILITY = (0.3, 0.45, 0.6, 0.75, 0.9)
# It catches up on a sequence that it does not draft for, once it is this many tokens behind.
_DUE = 32
# A sequence for which draft tokens do not pay is tried again after this many steps.
_REST = 32
_SMOOTHING = 0.1


class _DraftSequence(CachedSequence):
    """A sequence in the draft model's cache. It shares its input with the real one."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence.input)
        self.acceptance = AcceptanceRate(_BY_PROBABILITY)
        # The last draft tokens with their grades, and the index that the first was for.
        self.pending: list[tuple[int, int]] = []
        self.pending_from = 0
        self.first_chance, self.rest = 1.0, 0

    def resolve_drafts(self) -> None:
        pairs = zip(self.pending, self.tokens[self.pending_from :], strict=False)
        for n, ((draft, grade), token) in enumerate(pairs):
            self.acceptance.record(grade, draft == token)
            if n == 0:
                self.first_chance += _SMOOTHING * ((draft == token) - self.first_chance)
            if draft != token:
                break
        self.pending, self.pending_from = [], len(self.tokens)


class DraftModelProposer:
    # While streams are decoding, it catches up on no more than this many tokens for each step.
    _catching_up = _DUE

    def __init__(
        self,
        backend: Backend,
        graph: Graph,
        capacity: Capacity,
        vocabulary: int,
        clock: Clock = time.perf_counter_ns,
    ) -> None:
        """`vocabulary` is the size of the large model's."""
        self._backend, self._capacity, self._clock = backend, capacity, clock
        self._vocabulary = min(vocabulary, graph.vocabulary_size)
        self._cache = KVCacheManager(graph.cache_groups, capacity)
        self._mirrors: dict[Sequence, _DraftSequence] = {}
        self._step_seconds = 0.0

    def propose(
        self, followed: list[Sequence], asking: list[Sequence], price: Price
    ) -> dict[Sequence, Iterator[DraftToken]]:
        self._follow(followed)
        # A draft token must also pay for the draft model's own step, which sequences share.
        min_chance = price.min_chance(self._step_seconds / price.expected)
        eager = [s for s in asking if s in self._mirrors and self._is_eager(s, min_chance)]
        rows = self._catch_up(eager)
        drafts: dict[Sequence, list[DraftToken]] = {sequence: [] for sequence in rows}
        while rows:
            chunks = {}
            for sequence, row in rows.items():
                mirror, own = self._mirrors[sequence], drafts[sequence]
                token, probability = self._likeliest(row)
                grade = min(int(probability * len(_BY_PROBABILITY)), len(_BY_PROBABILITY) - 1)
                mirror.pending.append((token, grade))
                own.append(DraftToken(token, mirror.acceptance.chance(grade)))
                start = mirror.computed + len(own) - 1
                price = price.plus(reached := math.prod(draft.chance for draft in own))
                if (
                    reached > price.min_chance(self._step_seconds / len(rows))
                    and len(own) < sequence.max_draft_tokens
                    and start < self._capacity.context
                    and self._cache.reserve_drafts(mirror, len(own))
                ):
                    chunks[sequence] = Chunk([token], start, self._cache.draft_tables(mirror), 1)
            rows = self._run(chunks)
        for sequence in drafts:
            self._cache.resolve_drafts(self._mirrors[sequence], all_accepted=False)
        return {sequence: iter(own) for sequence, own in drafts.items()}

    def discard_pages(self) -> None:
        self._backend.edit(self._cache.pool.discard_all())

    def _follow(self, sequences: list[Sequence]) -> None:
        cache = self._cache
        fitting = [s for s in sequences if len(s.tokens) <= self._capacity.context]
        for sequence, mirror in list(self._mirrors.items()):
            if sequence not in fitting or mirror.input is not sequence.input:
                cache.detach(self._mirrors.pop(sequence))
        for sequence in fitting:
            if sequence not in self._mirrors:
                hit = cache.find(mirror := _DraftSequence(sequence))
                promised = sum(map(cache.bytes_to_finish, self._mirrors.values()))
                if promised + cache.bytes_to_start(mirror, hit) <= cache.pool.available_bytes:
                    cache.attach(mirror, hit)
                    self._mirrors[sequence] = mirror

    def _is_eager(self, sequence: Sequence, min_chance: float) -> bool:
        mirror = self._mirrors[sequence]
        mirror.resolve_drafts()
        mirror.rest = (mirror.rest + 1) % _REST
        return min_chance < 1 and (mirror.first_chance > min_chance or not mirror.rest)

    def _catch_up(self, eager: list[Sequence]) -> dict[Sequence, Logits]:
        """Prefills as the large model does, and gives a row for sequences that are up to date."""
        is_urgent = any(sequence.is_streaming for sequence in self._mirrors)
        room, chunks = self._capacity.step_tokens, {}
        for sequence, mirror in self._mirrors.items():
            behind = mirror.backlog if sequence in eager else sequence.computed - mirror.computed
            count = min(behind, room, self._catching_up if is_urgent else room)
            is_due = sequence in eager or behind >= _DUE
            if is_due and count > 0 and self._cache.reserve(mirror, count):
                known = mirror.tokens[mirror.computed : mirror.computed + count]
                tokens = [min(token, self._vocabulary - 1) for token in known]
                outputs = int(count == mirror.backlog)
                chunks[sequence] = Chunk(
                    tokens, mirror.computed, self._cache.tables(mirror), outputs
                )
                room -= count
        rows = self._run(chunks)
        for sequence, chunk in chunks.items():
            self._cache.commit(self._mirrors[sequence], len(chunk.tokens))
        return rows

    def _run(self, chunks: dict[Sequence, Chunk]) -> dict[Sequence, Logits]:
        if not chunks:
            return {}
        started = self._clock()
        prepared = [self._prepared(sequence, chunk) for sequence, chunk in chunks.items()]
        self._backend.submit(Step(prepared, self._cache.pool.take_edits()))
        rows = self._backend.collect()
        if all(len(chunk.tokens) <= 2 for chunk in chunks.values()):
            seconds = (self._clock() - started) / 1e9
            self._step_seconds += _SMOOTHING * (seconds - self._step_seconds)
        return dict(zip((s for s, chunk in chunks.items() if chunk.outputs), rows, strict=True))

    def _prepared(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """The chunk as the small model's graph takes it."""
        return chunk

    def _likeliest(self, row: Logits) -> tuple[int, float]:
        scores = row.scores if isinstance(row, TopLogits) else row
        best = int(scores.argmax())
        token = int(row.ids[best]) if isinstance(row, TopLogits) else best
        rivals = scores[scores >= scores[best] - 8]
        total = float(np.exp(rivals - scores[best]).sum())
        return min(token, self._vocabulary - 1), 1 / total if total >= 1 else 0.0
