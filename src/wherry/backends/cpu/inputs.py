"""The buffers through which a step reaches the kernels."""

from collections import defaultdict

import numpy as np

from wherry.backends.batch import RUN_FIELDS, Batch
from wherry.backends.cpu.commands import Count
from wherry.backends.cpu.kernels.pages import SEGMENT, SPAN_FIELDS
from wherry.backends.cpu.kernels.rows import row_stride
from wherry.graph.graph import Graph
from wherry.graph.ops import Rows
from wherry.graph.stages import PageLayout
from wherry.protocol.step import PAGE_TOKENS, Capacity, Floats, RecurrentState
from wherry.system.native import Memory, Slots
from wherry.units import ceil_div
from wherry.weights.tensor import Bytes

# Attention is split by segments only in steps of up to this many tokens.
SPLIT_TOKENS = 16


def float_rows(memory: Memory, width: int) -> Floats:
    return memory.bytes.view(np.float32).reshape(-1, row_stride(width) // 4)[:, :width]


class Integers(Memory):
    def __init__(self, count: int) -> None:
        super().__init__(4 * count)
        self._array = self.bytes.view(np.int32)

    def fill(self, values: list[int], start: int = 0) -> None:
        self._array[start : start + len(values)] = values


class GroupPages:
    """One cache group's pages, and the step's page tables laid end to end."""

    def __init__(self, pages: int, page_bytes: int, capacity: Capacity) -> None:
        # With an even number of system pages, one head's part of every page would compete for
        # the same cache sets.
        self.stride = (ceil_div(page_bytes, 4096) | 1) * 4096
        self.memory = Slots(pages, self.stride)
        self.pages = self.memory.bytes.reshape(pages, self.stride)[:, :page_bytes]
        self.tables = Integers(capacity.sequences * ceil_div(capacity.context, PAGE_TOKENS))
        self.runs = Integers(capacity.sequences * RUN_FIELDS)

    def copy(self, source: int, target: int) -> None:
        self.page(target)[:] = self.page(source)

    def page(self, number: int) -> Bytes:
        self.memory.use([number])
        found: Bytes = self.pages[number]
        return found


class Queries:
    """The query rows of one kind: their places in their sequences, and how attention is divided."""

    def __init__(self, capacity: int, groups: int, span_tokens: int, ample_spans: int) -> None:
        """`ample_spans` are enough to keep every thread busy."""
        self._span_tokens, self._ample_spans = span_tokens, ample_spans
        # A token has up to three positions, which lie this far apart.
        self.capacity = capacity
        self.positions, self.long_rope = Integers(3 * capacity), Integers(capacity)
        self.spans, self.span_count = Integers(capacity * SPAN_FIELDS), Count()
        self.table_starts = [Integers(capacity) for _ in range(groups)]
        self.splits, self.attended_spans, self.merged_tokens = Count(), Count(), Count()

    def write(self, batch: Batch, rows: Rows) -> None:
        for axis, positions in enumerate(batch.axes):
            self.positions.fill(batch.of_rows(positions, rows), axis * self.capacity)
        self.long_rope.fill(batch.of_rows(batch.long_rope, rows))
        spans = [
            span for whole in batch.query_ranges(rows) for span in whole.cut(self._span_tokens)
        ]
        self.spans.fill([field for span in spans for field in span[:SPAN_FIELDS]])
        for own, (_, starts) in zip(self.table_starts, batch.tables, strict=True):
            own.fill([starts[span.chunk] for span in spans])
        count, tokens = len(spans), batch.count(rows)
        is_split = count < self._ample_spans and tokens <= SPLIT_TOKENS and batch.longest > SEGMENT
        splits = ceil_div(batch.longest, SEGMENT) if is_split else 0
        self.span_count.set(count)
        self.splits.set(splits)
        self.attended_spans.set(count * max(1, splits))
        self.merged_tokens.set(tokens * is_split)


class StepInputs:
    def __init__(
        self,
        graph: Graph,
        layout: PageLayout,
        capacity: Capacity,
        span_tokens: int,
        ample_spans: int,
    ) -> None:
        self._kinds = [group.kind for group in graph.cache_groups]
        self.counts = {rows: Count() for rows in Rows}
        # 1 if there are any such rows: work that does not grow with them is skipped without any.
        self.any = {rows: Count() for rows in Rows}
        self.chunk_count = Count()
        # At most this many experts are in use, by how many there are.
        self.experts_in_use: dict[int, Count] = defaultdict(Count)
        self.ids, self.token_types, self.has_embedding, self.zeros = (
            Integers(capacity.step_tokens) for _ in range(4)
        )
        self.given = {
            t: Memory(capacity.step_tokens * row_stride(t.width)) for t in graph.inputs.values()
        }
        self.output_rows = Integers(capacity.step_outputs)
        self.groups = [
            GroupPages(group.pages_within(capacity), size, capacity)
            for group, size in zip(graph.cache_groups, layout.sizes, strict=True)
        ]
        self.queries = {
            rows: Queries(
                graph.max_rows(rows, capacity), len(self.groups), span_tokens, ample_spans
            )
            for rows in graph.attending_rows
        }

    def write(self, batch: Batch) -> None:
        for tensor, row, given in batch.given():
            float_rows(self.given[tensor], tensor.width)[row : row + len(given)] = given
        self.ids.fill(batch.ids)
        self.token_types.fill(batch.token_types)
        self.has_embedding.fill(batch.has_embedding)
        self.output_rows.fill(batch.outputs)
        for rows, queries in self.queries.items():
            queries.write(batch, rows)
        for rows in Rows:
            self.counts[rows].set(batch.count(rows))
            self.any[rows].set(batch.count(rows) > 0)
        self.chunk_count.set(len(batch.step.chunks))
        for experts, in_use in self.experts_in_use.items():
            in_use.set(min(experts, batch.count(Rows.EXPERT_TOKENS)))
        for group, kind, table in zip(self.groups, self._kinds, batch.tables, strict=True):
            group.memory.use(table[0])
            if isinstance(kind, RecurrentState):
                group.runs.fill(batch.runs(*table))
            else:
                group.tables.fill(table[0])
