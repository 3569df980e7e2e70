"""Guesses with a small model, which follows each sequence in a cache of its own."""

import time

import numpy as np

from wherry.engine.cache import Cache
from wherry.engine.guessing import Guess, Score
from wherry.engine.sequence import Sequence, Trail
from wherry.graph.graph import Graph
from wherry.step import Backend, Chunk, Limits, Logits, Shortlist, Step

# By the small model's own probability, in fifths: how often it is right, until there is a score.
_BY_PROBABILITY = (0.3, 0.45, 0.6, 0.75, 0.9)
# While streams are answering, it catches up on no more than this many tokens for each step.
_CATCHING_UP = 32
# A sequence for which guesses do not pay is tried again after this many steps.
_REST = 32
_SMOOTHING = 0.1


class _Shadow(Trail):
    """It has the very list of tokens that its sequence has."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence.tokens)
        self.scope = sequence.scope
        self.score = Score(_BY_PROBABILITY)
        # The last guesses with their grades, and the index that the first was for.
        self.pending: list[tuple[int, int]] = []
        self.pending_from = 0
        self.first_chance, self.rest = 1.0, 0

    def settle(self) -> None:
        pairs = zip(self.pending, self.tokens[self.pending_from :], strict=False)
        for n, ((guess, grade), token) in enumerate(pairs):
            self.score.record(grade, guess == token)
            if n == 0:
                self.first_chance += _SMOOTHING * ((guess == token) - self.first_chance)
            if guess != token:
                break
        self.pending, self.pending_from = [], len(self.tokens)


class Drafter:
    def __init__(self, backend: Backend, graph: Graph, limits: Limits, vocabulary: int) -> None:
        """`vocabulary` is the size of the large model's."""
        self._backend, self._limits = backend, limits
        self._vocabulary = min(vocabulary, graph.vocabulary_size)
        self._cache = Cache(graph.cache_groups, limits)
        self._shadows: dict[Sequence, _Shadow] = {}
        self._step_seconds = 0.0

    def draft(
        self, followed: list[Sequence], asking: list[Sequence], least_chance: float, seconds: float
    ) -> dict[Sequence, list[Guess]]:
        """A guess must have `least_chance`, and more as it adds to a step's `seconds`."""
        self._follow(followed)
        least_chance += self._step_seconds / seconds
        eager = [s for s in asking if s in self._shadows and self._is_eager(s, least_chance)]
        rows = self._catch_up(eager)
        drafts: dict[Sequence, list[Guess]] = {sequence: [] for sequence in rows}
        while rows:
            chunks = {}
            for sequence, row in rows.items():
                shadow, guesses = self._shadows[sequence], drafts[sequence]
                token, probability = self._likeliest(row)
                grade = min(int(probability * len(_BY_PROBABILITY)), len(_BY_PROBABILITY) - 1)
                shadow.pending.append((token, grade))
                guesses.append(Guess(token, shadow.score.chance(grade)))
                start = shadow.computed + len(guesses) - 1
                if (
                    np.prod([guess.chance for guess in guesses]) * shadow.first_chance
                    > least_chance
                    and len(guesses) < sequence.most_guesses
                    and start < self._limits.context
                    and self._cache.begin_trial(shadow, len(guesses))
                ):
                    chunks[sequence] = Chunk([token], start, self._cache.trial_tables(shadow), 1)
            rows = self._run(chunks)
        for sequence in drafts:
            self._cache.settle(self._shadows[sequence], were_right=False)
        return drafts

    def _follow(self, sequences: list[Sequence]) -> None:
        cache = self._cache
        fitting = [s for s in sequences if len(s.tokens) <= self._limits.context]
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
        shadow.settle()
        shadow.rest = (shadow.rest + 1) % _REST
        return least_chance < 1 and (shadow.first_chance > least_chance or not shadow.rest)

    def _catch_up(self, eager: list[Sequence]) -> dict[Sequence, Logits]:
        """Reads prompts as the large model does. Gives a row for those that are up to date."""
        is_urgent = any(sequence.has_rhythm for sequence in self._shadows)
        room, chunks = self._limits.step_tokens, {}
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
        scores = row.scores if isinstance(row, Shortlist) else row
        best = int(scores.argmax())
        token = int(row.ids[best]) if isinstance(row, Shortlist) else best
        rivals = scores[scores >= scores[best] - 8]
        total = float(np.exp(rivals - scores[best]).sum())
        return min(token, self._vocabulary - 1), 1 / total if total >= 1 else 0.0
