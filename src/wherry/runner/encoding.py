"""Turns texts to embed, or to rank, into sequences."""

from functools import partial

import numpy as np

from wherry.engine.embedding import Embedding
from wherry.engine.sequence import Sequence
from wherry.errors import RequestError, TooLargeError, check_length
from wherry.graph.graph import Graph
from wherry.protocol.messages import Embedded, EmbedRequest, Failed
from wherry.protocol.phases import timed
from wherry.protocol.sequence_input import SequenceInput
from wherry.protocol.step import Floats
from wherry.runner.output_processor import Sink
from wherry.text.context import Context
from wherry.text.tokenizer import Tokenizer

# In one job, and in all of its vectors.
MAX_TEXTS, MAX_WINDOWS, MAX_NUMBERS = 1 << 15, 1 << 16, 1 << 23
# A window repeats this part of the one before, so that no sentence is only ever seen in halves.
_OVERLAP = 1 / 8
# A query that leaves less of a window for the text would be most of the work, and of the score.
_LEAST_SHARE = 1 / 4

# The query's tokens, if there is one, and those of a text or of one window on it.
_Pair = tuple[list[int], list[int]]


def encodings(
    job: EmbedRequest, tokenizer: Tokenizer, graph: Graph, context: Context, sink: Sink
) -> list[Sequence]:
    if len(job.texts) > (most := min(MAX_TEXTS, MAX_NUMBERS // graph.output.width)):
        raise TooLargeError(
            f"this model takes up to {most:,} texts at a time; send them in batches"
        )
    with timed("tokenize"):
        check_length(sum(map(len, job.texts)))
        texts = [tokenizer.encode_document(text) for text in job.texts]
    query = [] if job.query is None else tokenizer.encode_document(job.query)
    between = [] if job.query is None else tokenizer.separator
    frame = len(tokenizer.opening) + len(between) + len(tokenizer.closing)
    room, longest = context.tokens - frame, len(query) + max(map(len, texts))
    if room < 1 + bool(query) or (longest > room and job.truncate is False):
        raise context.too_long("input", longest + frame, may_cut=False)
    if longest > room and not job.truncate and room - len(query) < _LEAST_SHARE * room:
        raise context.too_long("query with a document", longest + frame, may_cut=True)
    warnings, cut = context.warnings(job.options), 0
    if job.truncate:
        windows = [[_truncated(query, text, room)] for text in texts]
        cut = sum(len(query) + len(t) for t in texts) - sum(len(a + b) for ((a, b),) in windows)
    else:
        windows = _windows(query, texts, room - len(query))
    if cut:
        warnings.append(
            f"{cut} tokens were cut from the input to fit the context of {context.tokens} tokens; "
            "leave out truncate to have all of it read"
        )
    count = sum(frame + len(first) + len(part) for pairs in windows for first, part in pairs)
    batch = _Batch(windows, job.query is not None, Embedded([], count, cut, warnings), sink)
    sequences: list[Sequence] = []
    for index, pairs in enumerate(windows):
        for number, (first, part) in enumerate(pairs):
            start = tokenizer.opening + first + between
            if not (tokens := start + part + tokenizer.closing):
                raise RequestError("an input has no tokens; give the model some text")
            input = SequenceInput(
                tokens, job.cache_scope, None if job.query is None else len(start)
            )
            sequences.append(Embedding(input, graph, partial(batch.add, index, number), batch.fail))
    return sequences


def _truncated(query: list[int], text: list[int], room: int) -> _Pair:
    """The longer of the two is cut first."""
    query = query[: max(room // 2, room - len(text))]
    return query, text[: room - len(query)]


def _windows(query: list[int], texts: list[list[int]], size: int) -> list[list[_Pair]]:
    overlap = int(size * _OVERLAP)
    starts = [range(0, max(1, len(text) - overlap), max(1, size - overlap)) for text in texts]
    if sum(map(len, starts)) > MAX_WINDOWS:
        raise TooLargeError(f"the texts fill over {MAX_WINDOWS:,} windows; send them in batches")
    pairs = zip(texts, starts, strict=True)
    return [[(query, text[at : at + size]) for at in places] for text, places in pairs]


class _Batch:
    """Gathers the windows' outputs, in whatever order they come, into one event."""

    def __init__(
        self, windows: list[list[_Pair]], ranks: bool, result: Embedded, sink: Sink
    ) -> None:
        result.vectors.extend(b"" for _ in windows)
        self._lengths = [[len(part) for _, part in pairs] for pairs in windows]
        self._outputs: list[dict[int, Floats]] = [{} for _ in windows]
        self._missing, self._ranks, self._result, self._sink = len(windows), ranks, result, sink
        self._has_failed = False

    def add(self, index: int, window: int, output: Floats) -> None:
        outputs, lengths = self._outputs[index], self._lengths[index]
        outputs[window] = output
        if len(outputs) < len(lengths):
            return
        rows = np.array([outputs.pop(n) for n in range(len(lengths))])
        if self._ranks:
            # A model with two classes gives a score for "no" and one for "yes".
            vector = (rows[:, -1] - rows[:, :-1].sum(1)).max(keepdims=True)
        else:
            vector = np.average(rows, 0, lengths) if len(rows) > 1 else rows[0]
        self._result.vectors[index] = vector.astype("<f4").tobytes()
        self._missing -= 1
        if not self._missing:
            self._sink(self._result)

    def fail(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._sink(Failed.of(error))
