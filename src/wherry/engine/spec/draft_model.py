"""Draft tokens with a small model, which follows each sequence in a cache of its own."""

import time

import numpy as np

from wherry.engine.cache.manager import KVCacheManager
from wherry.engine.sequence import CachedSequence, Sequence
from wherry.engine.spec.ngram import AcceptanceRate, DraftToken
from wherry.graph.graph import Graph
from wherry.protocol.step import Backend, Capacity, Chunk, Logits, Step, TopLogits

# By the small model's own probability, in fifths: how often it is right, until there is a score.
_BY_PROBABILITY = (0.3, 0.45, 0.6, 0.75, 0.9)
# While streams are decoding, it catches up on no more than this many tokens for each step.
_CATCHING_UP = 32
# A sequence for which draft tokens do not pay is tried again after this many steps.
_REST = 32
_SMOOTHING = 0.1


class _Shadow(CachedSequence):
    """It has the very list of tokens that its sequence has."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence.tokens)
        self.scope = sequence.scope
        self.score = AcceptanceRate(_BY_PROBABILITY)
        # The last draft tokens with their grades, and the index that the first was for.
        self.pending: list[tuple[int, int]] = []
        self.pending_from = 0
        self.first_chance, self.rest = 1.0, 0

    def resolve_drafts(self) -> None:
        pairs = zip(self.pending, self.tokens[self.pending_from :], strict=False)
        for n, ((draft, grade), token) in enumerate(pairs):
            self.score.record(grade, draft == token)
            if n == 0:
                self.first_chance += _SMOOTHING * ((draft == token) - self.first_chance)
            if draft != token:
                break
        self.pending, self.pending_from = [], len(self.tokens)


class DraftModelProposer:
    def __init__(self, backend: Backend, graph: Graph, capacity: Capacity, vocabulary: int) -> None:
        """`vocabulary` is the size of the large model's."""
        self._backend, self._capacity = backend, capacity
        self._vocabulary = min(vocabulary, graph.vocabulary_size)
        self._cache = KVCacheManager(graph.cache_groups, capacity)
        self._shadows: dict[Sequence, _Shadow] = {}
        self._step_seconds = 0.0

    def draft(
        self, followed: list[Sequence], asking: list[Sequence], least_chance: float, seconds: float
    ) -> dict[Sequence, list[DraftToken]]:
        """A draft token must have `least_chance`, and more as it adds to a step's `seconds`."""
        self._follow(followed)
        least_chance += self._step_seconds / seconds
        eager = [s for s in asking if s in self._shadows and self._is_eager(s, least_chance)]
        rows = self._catch_up(eager)
        drafts: dict[Sequence, list[DraftToken]] = {sequence: [] for sequence in rows}
        while rows:
            chunks = {}
            for sequence, row in rows.items():
                shadow, own = self._shadows[sequence], drafts[sequence]
                token, probability = self._likeliest(row)
                grade = min(int(probability * len(_BY_PROBABILITY)), len(_BY_PROBABILITY) - 1)
                shadow.pending.append((token, grade))
                own.append(DraftToken(token, shadow.score.chance(grade)))
                start = shadow.computed + len(own) - 1
                if (
                    np.prod([draft.chance for draft in own]) * shadow.first_chance > least_chance
                    and len(own) < sequence.max_draft_tokens
                    and start < self._capacity.context
                    and self._cache.reserve_drafts(shadow, len(own))
                ):
                    chunks[sequence] = Chunk([token], start, self._cache.draft_tables(shadow), 1)
            rows = self._run(chunks)
        for sequence in drafts:
            self._cache.resolve_drafts(self._shadows[sequence], all_accepted=False)
        return drafts

    def _follow(self, sequences: list[Sequence]) -> None:
        cache = self._cache
        fitting = [s for s in sequences if len(s.tokens) <= self._capacity.context]
        for sequence, shadow in list(self._shadows.items()):
            if sequence not in fitting or shadow.tokens is not sequence.tokens:
                cache.detach(self._shadows.pop(sequence))
        for sequence in fitting:
            if sequence not in self._shadows:
                hit = cache.find(shadow := _Shadow(sequence))
                promised = sum(map(cache.bytes_to_finish, self._shadows.values()))
                if promised + cache.bytes_to_start(shadow, hit) <= cache.pool.available_bytes:
                    cache.attach(shadow, hit)
                    self._shadows[sequence] = shadow

    def _is_eager(self, sequence: Sequence, least_chance: float) -> bool:
        shadow = self._shadows[sequence]
        shadow.resolve_drafts()
        shadow.rest = (shadow.rest + 1) % _REST
        return least_chance < 1 and (shadow.first_chance > least_chance or not shadow.rest)

    def _catch_up(self, eager: list[Sequence]) -> dict[Sequence, Logits]:
        """Reads prompts as the large model does. Gives a row for those that are up to date."""
        is_urgent = any(sequence.is_streaming for sequence in self._shadows)
        room, chunks = self._capacity.step_tokens, {}
        for sequence, shadow in self._shadows.items():
            behind = shadow.backlog if sequence in eager else sequence.computed - shadow.computed
            count = min(behind, room, _CATCHING_UP if is_urgent else room)
            is_due = sequence in eager or behind >= _CATCHING_UP
            if is_due and count > 0 and self._cache.reserve(shadow, count):
                known = shadow.tokens[shadow.computed : shadow.computed + count]
                tokens = [min(token, self._vocabulary - 1) for token in known]
                outputs = int(count == shadow.backlog)
                chunks[sequence] = Chunk(
                    tokens, shadow.computed, self._cache.tables(shadow), outputs
                )
                room -= count
        rows = self._run(chunks)
        for sequence, chunk in chunks.items():
            self._cache.commit(self._shadows[sequence], len(chunk.tokens))
        return rows

    def _run(self, chunks: dict[Sequence, Chunk]) -> dict[Sequence, Logits]:
        if not chunks:
            return {}
        started = time.monotonic()
        self._backend.submit(Step(list(chunks.values()), self._cache.pool.take_edits()))
        rows = self._backend.collect()
        if all(len(chunk.tokens) <= 2 for chunk in chunks.values()):
            self._time_step(time.monotonic() - started)
        return dict(zip((s for s, chunk in chunks.items() if chunk.outputs), rows, strict=True))

    def _time_step(self, seconds: float) -> None:
        self._step_seconds += _SMOOTHING * (seconds - self._step_seconds)

    def _likeliest(self, row: Logits) -> tuple[int, float]:
        scores = row.scores if isinstance(row, TopLogits) else row
        best = int(scores.argmax())
        token = int(row.ids[best]) if isinstance(row, TopLogits) else best
        rivals = scores[scores >= scores[best] - 8]
        total = float(np.exp(rivals - scores[best]).sum())
        return min(token, self._vocabulary - 1), 1 / total if total >= 1 else 0.0
