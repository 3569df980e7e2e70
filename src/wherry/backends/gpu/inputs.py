"""A step as one array of integers, which reaches the GPU in one copy."""

from collections.abc import Hashable, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wherry.backends.batch import RUN_FIELDS, Batch, QueryRange
from wherry.backends.gpu.adapters import ADAPTED_ROWS, ADAPTER_SPAN_FIELDS
from wherry.backends.gpu.pages import PageAllocator
from wherry.graph.graph import Graph
from wherry.graph.ops import Rows
from wherry.protocol.step import PAGE_TOKENS, Capacity, RecurrentState
from wherry.units import ceil_div, power_of_two, round_up

# Its first row, its length, its first index in the cache, the end of its chunk, the start and
# the end of any block of its, and where its page table starts. An unused one has no length.
SPAN_FIELDS = 7


class BatchBucket(NamedTuple):
    """A step's counts, rounded up. A bucket's steps launch the same kernels on the same grids."""

    tokens: int
    outputs: int
    assignments: int
    # Short ones and long ones, for each kind of rows that has queries.
    spans: tuple[tuple[int, int], ...]
    # For each of ADAPTED_ROWS. A step without adapters has none.
    adapter_spans: tuple[int, ...] = ()

    def count(self, rows: Rows) -> int:
        return {
            Rows.TOKENS: self.tokens,
            Rows.OUTPUTS: self.outputs,
            Rows.EXPERT_TOKENS: self.assignments,
        }[rows]


class StepLayout:
    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        span_tokens: tuple[int, int],
        fewest_rows: int,
        adapter_rows: int,
    ) -> None:
        """A chunk is one short span if it fits in one, and else is cut into long spans."""
        self._graph, self._span_tokens, groups = graph, span_tokens, len(graph.cache_groups)
        self._fewest_rows, self._adapter_rows = fewest_rows, adapter_rows
        # By its key, the offset of each adapter that the GPU holds.
        self.adapter_starts: Mapping[str, int] = {}
        most_spans = capacity.sequences, capacity.sequences + capacity.step_tokens // span_tokens[1]
        if graph.longest_block:
            # Blocks cut a chunk into more spans.
            most_spans = capacity.step_tokens, capacity.step_tokens
        sizes: dict[Hashable, int] = dict.fromkeys(Rows, 1) | {"outputs": capacity.step_outputs}
        sizes |= dict.fromkeys(
            ("ids", "token_types", "has_embedding", "slots"), capacity.step_tokens
        )
        sizes["runs"] = sum(map(power_of_two, most_spans)) * RUN_FIELDS
        adapter_spans = power_of_two(capacity.sequences + capacity.step_tokens // adapter_rows)
        sizes |= {("adapters", rows): adapter_spans * ADAPTER_SPAN_FIELDS for rows in ADAPTED_ROWS}
        sizes |= {("pages", group): capacity.step_tokens for group in range(groups)}
        for rows in graph.attending_rows:
            names = ("long_rope", rows), *(("positions", rows, n) for n in range(graph.axes))
            sizes |= dict.fromkeys(names, graph.max_rows(rows, capacity))
            for group, (kind, count) in product(range(groups), enumerate(most_spans)):
                sizes["spans", rows, group, kind] = power_of_two(count) * SPAN_FIELDS
        # They come last, since only the part that is in use is copied.
        sizes["tables"] = groups * capacity.sequences * ceil_div(capacity.context, PAGE_TOKENS)
        self.places: dict[Hashable, slice] = {}
        end = 0
        for name, size in sizes.items():
            # Each part starts at a multiple of 16 bytes, or Triton would compile anew for it.
            self.places[name], end = slice(end, end + size), round_up(end + size + 1, 4)
        self.size, self.length = end, 0

    def fill(self, array: NDArray[np.int32], batch: Batch, allocator: PageAllocator) -> BatchBucket:
        """Writes a step into the first `length` numbers of `array`."""
        self._array = array
        self.length = self.places["tables"].start
        self._array[: self.length] = 0
        for rows in Rows:
            self._put(rows, [batch.count(rows)])
        self.set_ids(batch.ids)
        for rows in self._graph.attending_rows:
            for axis, positions in enumerate(batch.axes):
                self._put(("positions", rows, axis), batch.of_rows(positions, rows))
            self._put(("long_rope", rows), batch.of_rows(batch.long_rope, rows))
        self._put("token_types", batch.token_types)
        self._put("has_embedding", batch.has_embedding)
        self._put("outputs", batch.outputs)
        chunks = batch.step.chunks
        indexes = np.array([n for c in chunks for n in range(c.start, c.start + len(c.tokens))])
        self._put("slots", indexes % PAGE_TOKENS)
        spans: dict[tuple[Rows, int], list[QueryRange]] = {
            key: [] for key in product(self._graph.attending_rows, (0, 1))
        }
        for rows in self._graph.attending_rows:
            for whole in batch.query_ranges(rows):
                kind = int(whole.length > self._span_tokens[0])
                # The latest spans have the most keys, so they start first.
                spans[rows, kind] += reversed(whole.cut(self._span_tokens[kind]))
        tables = allocator.places([pages for pages, _ in batch.tables])
        for group, (table, (_, starts)) in enumerate(zip(tables, batch.tables, strict=True)):
            if isinstance(self._graph.cache_groups[group].kind, RecurrentState):
                self._put("runs", batch.runs(table.tolist(), starts))
                continue
            own_starts = np.repeat(starts, [len(chunk.tokens) for chunk in chunks])
            self._put(("pages", group), table[own_starts + indexes // PAGE_TOKENS])
            before = self.length - self.places["tables"].start
            for (rows, kind), listed in spans.items():
                fields = [n for *span, chunk in listed for n in (*span, before + starts[chunk])]
                self._put(("spans", rows, group, kind), fields)
            self._array[self.length : self.length + len(table)] = table
            self.length += len(table)
        tokens, outputs = (
            _rounded(count, self._fewest_rows) for count in (len(batch.ids), len(batch.outputs))
        )
        assignments = _rounded(len(batch.ids)) * self._graph.experts_used
        counts = [_rounded(len(listed)) for listed in spans.values()]
        pairs = tuple(zip(counts[::2], counts[1::2], strict=True))
        adapted = (self._put_adapters(batch, rows) for rows in ADAPTED_ROWS if batch.has_adapters)
        return BatchBucket(tokens, outputs, assignments, pairs, tuple(adapted))

    def set_ids(self, ids: list[int]) -> None:
        self._put("ids", ids)

    def _put_adapters(self, batch: Batch, rows: Rows) -> int:
        spans = [
            (first, length, self.adapter_starts[adapter.key] if adapter else 0)
            for first, length, adapter in batch.adapter_spans(rows, self._adapter_rows)
        ]
        self._put(("adapters", rows), np.ravel(spans))
        return _rounded(len(spans))

    def _put(self, name: Hashable, values: ArrayLike) -> None:
        numbers = np.asarray(values, np.int32)
        self._array[self.places[name]][: len(numbers)] = numbers


def _rounded(count: int, least: int = 1) -> int:
    return count and power_of_two(count, least)
