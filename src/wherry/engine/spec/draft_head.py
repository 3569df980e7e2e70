"""Proposes draft tokens with a model's own multi-token prediction layer.

The head is a small model of one layer. For each token it also takes the row of the large model from
which that token was drawn, and for a draft token its own row. Where the large model has skipped
tokens, by a hit in its prefix cache that the head's lacks, zeros stand in.
"""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from wherry.engine.sequence import Sequence
from wherry.engine.spec.draft_model import DraftModelProposer
from wherry.graph.graph import Graph
from wherry.graph.ops import Embed
from wherry.protocol.phases import Clock
from wherry.protocol.step import Capacity, Chunk, Floats, Logits, ReadableBackend


class DraftHeadProposer(DraftModelProposer):
    # One layer is quick, and rows that wait for it take memory.
    _catching_up = 1 << 30

    def __init__(
        self,
        backend: ReadableBackend,
        head: Graph,
        capacity: Capacity,
        model_backend: ReadableBackend,
        model: Graph,
        clock: Clock = time.perf_counter_ns,
    ) -> None:
        super().__init__(backend, head, capacity, model.vocabulary_size, clock)
        self._vocabulary = model.vocabulary_size
        self._read_own = partial(backend.read, head.outputs["hidden"])
        self._read_models = partial(model_backend.read, model.outputs["hidden"])
        self._embed = next(op for op in model.ops if isinstance(op, Embed))
        # By sequence: the large model's rows that are still to be used, by their tokens' indexes.
        self._rows: dict[Sequence, dict[int, Floats]] = {}
        self._own_rows: dict[Sequence, Floats] = {}

    def observe(self, sequences: Iterable[Sequence], chunks: Iterable[Chunk]) -> None:
        self._rows = {
            sequence: {n: row for n, row in rows.items() if n >= mirror.computed - 1}
            for sequence, mirror in self._mirrors.items()
            for rows in [self._rows.get(sequence, {})]
        }
        if self._rows:
            rows = iter(np.array(self._read_models()))
            for sequence, chunk in zip(sequences, chunks, strict=True):
                indexes = range(chunk.start, chunk.start + len(chunk.tokens))
                self._rows.get(sequence, {}).update(zip(indexes, rows, strict=False))

    def _prepared(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        table, count = self._embed.table, len(chunk.tokens)
        given = np.zeros((count, 2, table.columns), np.float32)
        given[:, 0] = table.rows_at(list(chunk.tokens)) * self._embed.scale
        if chunk.start >= len(sequence.tokens):
            given[:, 1] = self._own_rows[sequence]
        else:
            rows = self._rows.get(sequence, {})
            for n in range(count):
                given[n, 1] = rows.get(chunk.start + n - 1, 0)
        return replace(chunk, tokens=[0] * count, embeddings=[(0, given.reshape(count, -1))])

    def _run(self, chunks: dict[Sequence, Chunk]) -> dict[Sequence, Logits]:
        logits = super()._run(chunks)
        self._own_rows = dict(zip(logits, self._read_own(), strict=True)) if logits else {}
        return logits
