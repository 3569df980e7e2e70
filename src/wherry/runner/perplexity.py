"""Scores a text under one model, or under two side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from wherry.backends.drivers import discover
from wherry.backends.loading import load_graph
from wherry.backends.placement import LoadOptions
from wherry.engine.sampler import Scores, log_softmax
from wherry.errors import NoRoomError, RequestError
from wherry.protocol.step import Chunk, Floats, PageTable, RecurrentState, Step, whole_row
from wherry.runner.adapters import Adapters
from wherry.runner.model_spec import ModelSpec
from wherry.text.tokenizer import Tokenizer


class Scorer:
    """A model that is loaded to give every row of logits, which no route does."""

    def __init__(self, spec: ModelSpec, context: int) -> None:
        spec.require("completion")
        config, estimate = spec.config, spec.estimate
        file, self._graph, _, notes = spec.files.open(config)
        if context > (trained := self._graph.context_length):
            raise RequestError(f"{spec.label} was trained for {trained} tokens; lower --ctx")
        self.tokenizer = Tokenizer(file.metadata, self._graph.vocabulary_size, config.cache_folder)
        memory, hints = discover(config)
        options = LoadOptions.of(spec.options({"num_ctx": context})[0], config)
        self._loaded = loaded = load_graph(
            self._graph, estimate, memory, options, spec.label, config
        )
        self.notes = [*hints, *notes, *loaded.placement.notes]
        try:
            self._prepare(spec.label, context)
            adapters = Adapters(file, self._graph, loaded.hold_adapters)
            self._adapter = adapters.get(spec.job_adapter) if spec.job_adapter else None
            loaded.tune(config)
        except BaseException:
            loaded.close()
            raise

    def _prepare(self, label: str, context: int) -> None:
        groups, placement = self._graph.cache_groups, self._loaded.placement
        counts = [
            1 if isinstance(g.kind, RecurrentState) else g.most_pages(context, context)
            for g in groups
        ]
        self._tables = [PageTable(0, range(count)) for count in counts]
        size = sum(count * group.page_bytes for count, group in zip(counts, groups, strict=True))
        if size > placement.spare_cache_bytes or not self._loaded.backend.resize_cache(size):
            raise NoRoomError(f"memory does not hold {context} tokens of {label}; lower --ctx")

    def logprobs(self, tokens: Sequence[int], first: int) -> Iterator[Floats]:
        """For each token from `first` on, the distribution that the tokens before it give."""
        backend, capacity = self._loaded.backend, self._loaded.placement.capacity
        is_long, start = len(tokens) > (self._graph.long_after or len(tokens)), 0
        while start < len(tokens) - 1:
            scored = max(start, first - 1)
            end = min(len(tokens) - 1, start + capacity.step_tokens, scored + capacity.step_outputs)
            outputs = max(0, end - scored)
            chunk = Chunk(
                tokens[start:end],
                start,
                self._tables,
                outputs,
                long_rope=is_long,
                adapter=self._adapter,
            )
            backend.submit(Step([chunk]))
            yield from (log_softmax(whole_row(row)) for row in backend.collect())
            start = end

    def close(self) -> None:
        self._loaded.close()


@dataclass
class Tally:
    """For each token: its loss under each model, and how far the first is from the second."""

    losses: list[list[float]] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    agreements: int = 0

    def add(self, token: int, rows: Sequence[Floats]) -> None:
        self.losses.append([-Scores.of(row, token, 0).chosen for row in rows])
        if len(rows) > 1:
            # A model may pad its output beyond the vocabulary.
            own, reference = (row[: min(map(len, rows))] for row in rows)
            terms = np.exp(reference) * (reference - own)
            self.divergences.append(max(0.0, float(terms.sum(dtype=np.float64))))
            self.agreements += bool(own.argmax() == reference.argmax())


def scored(
    scorers: Sequence[Scorer], tokens: Sequence[int], context: int
) -> Iterator[tuple[int, tuple[Floats, ...]]]:
    """Every token but the first, with each model's distribution for it.

    Windows overlap by half, so that no token after the first window's sees less than that.
    """
    opening, done = scorers[0].tokenizer.opening, 1
    while done < len(tokens):
        start = done - context // 2 if done > 1 else 0
        window = [*opening, *tokens[start + len(opening) : start + context]]
        rows = zip(*(scorer.logprobs(window, done - start) for scorer in scorers), strict=True)
        yield from zip(window[done - start :], rows, strict=True)
        done = start + len(window)
