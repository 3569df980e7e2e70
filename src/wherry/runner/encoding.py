"""Turns texts to embed, or to rank, into sequences."""

from functools import partial

from wherry.engine.embedding import Embedding
from wherry.engine.sequence import Sequence
from wherry.errors import RequestError, TooLargeError, too_long
from wherry.graph.graph import Graph
from wherry.messages import Embed, Embedded, Failed
from wherry.phases import timed
from wherry.runner.writer import Sink
from wherry.text.tokenizer import Tokenizer, check_length

# In one job, and in all of its vectors.
MAX_TEXTS, MAX_NUMBERS = 1 << 15, 1 << 23


def encodings(
    job: Embed,
    tokenizer: Tokenizer,
    graph: Graph,
    context: int,
    warnings: list[str],
    sink: Sink,
) -> list[Sequence]:
    if len(job.texts) > (most := min(MAX_TEXTS, MAX_NUMBERS // graph.output.width)):
        raise TooLargeError(
            f"this model takes up to {most:,} texts at a time; send them in batches"
        )
    with timed("tokenize"):
        check_length(sum(map(len, job.texts)))
        texts = [tokenizer.encode_plain(text) for text in job.texts]
    query = [] if job.query is None else tokenizer.encode_plain(job.query)
    between = [] if job.query is None else tokenizer.closing
    room = context - len(tokenizer.opening) - len(between) - len(tokenizer.closing)
    longest = len(query) + max(map(len, texts))
    if room < 1 + bool(query) or (longest > room and not job.truncate):
        raise too_long("input", longest + context - room, context)
    pairs = [_fitted(query, text, room) for text in texts]
    if cut := sum(len(query) + len(text) for text in texts) - sum(len(a + b) for a, b in pairs):
        warnings.append(
            f"{cut} tokens were cut from the input to fit the context of {context} tokens; "
            "split long texts into parts"
        )
    starts = [tokenizer.opening + first + between for first, _ in pairs]
    inputs = [
        start + text + tokenizer.closing for start, (_, text) in zip(starts, pairs, strict=True)
    ]
    if not all(inputs):
        raise RequestError("an input has no tokens; give the model some text")
    batch = _Batch(len(inputs), Embedded([], sum(map(len, inputs)), cut, warnings), sink)
    sequences: list[Sequence] = []
    for index, (tokens, start) in enumerate(zip(inputs, starts, strict=True)):
        sequences.append(Embedding(tokens, graph, partial(batch.add, index), batch.fail))
        sequences[-1].second_segment = None if job.query is None else len(start)
    return sequences


def _fitted(query: list[int], text: list[int], room: int) -> tuple[list[int], list[int]]:
    """The longer of the two is cut first."""
    query = query[: max(room // 2, room - len(text))]
    return query, text[: room - len(query)]


class _Batch:
    """Gathers vectors, in whatever order they come, into one event."""

    def __init__(self, count: int, result: Embedded, sink: Sink) -> None:
        result.vectors.extend([] for _ in range(count))
        self._missing, self._result, self._sink = count, result, sink
        self._has_failed = False

    def add(self, index: int, vector: list[float]) -> None:
        self._result.vectors[index] = vector
        self._missing -= 1
        if not self._missing:
            self._sink(self._result)

    def fail(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._sink(Failed.of(error))
