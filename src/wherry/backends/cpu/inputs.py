"""The buffers through which a step reaches the kernels. Every index is checked on its way in."""

import numpy as np

from wherry.backends.cpu.kernels.pages import SEGMENT, SPAN_FIELDS
from wherry.backends.cpu.kernels.rows import row_stride
from wherry.backends.cpu.system import Memory
from wherry.backends.cpu.tape import Count
from wherry.graph.ops import Graph, Rows
from wherry.step import PAGE_TOKENS, Chunk, Floats, Limits, SlidingWindow, Step
from wherry.units import ceil_div

# Attention is split by segments only in steps of up to this many tokens.
SPLIT_TOKENS = 16


def float_rows(memory: Memory, width: int) -> Floats:
    return memory.bytes.view(np.float32).reshape(-1, row_stride(width) // 4)[:, :width]


class Integers(Memory):
    def __init__(self, count: int) -> None:
        super().__init__(4 * count)
        self._array = self.bytes.view(np.int32)

    def fill(self, values: list[int]) -> None:
        self._array[: len(values)] = values


class GroupPages:
    """One cache group's pages, and the step's page tables laid end to end."""

    def __init__(self, page_bytes: int, limits: Limits) -> None:
        self.capacity = limits.cache_bytes // page_bytes
        # With an even number of system pages, one head's part of every page would compete for
        # the same cache sets.
        self.stride = (ceil_div(page_bytes, 4096) | 1) * 4096
        self.memory = Memory(self.capacity * self.stride)
        self.tables = Integers(limits.sequences * (ceil_div(limits.context, PAGE_TOKENS) + 1))
        self.table_starts = Integers(limits.step_tokens)

    def copy(self, source: int, target: int) -> None:
        pages = self.memory.bytes.reshape(self.capacity, self.stride)
        pages[target] = pages[source]

    def discard(self, page: int) -> None:
        self.memory.discard(page * self.stride, self.stride)


class StepInputs:
    def __init__(self, graph: Graph, limits: Limits, span_tokens: int, ample_spans: int) -> None:
        """`ample_spans` are enough to keep every thread busy in attention."""
        self._ample_spans = ample_spans
        self.splits, self.attended_spans, self.merged_tokens = Count(), Count(), Count()
        self._graph, self._limits, self._span_tokens = graph, limits, span_tokens
        self._vocabulary_size, self._width = graph.vocabulary_size, graph.ops[0].out.width
        self.counts = {rows: Count() for rows in Rows}
        # 1 if there are any such rows: work that does not grow with them is skipped without any.
        self.any = {rows: Count() for rows in Rows}
        self.ids, self.positions, self.is_given = (Integers(limits.step_tokens) for _ in range(3))
        self.zeros = Integers(limits.step_tokens)
        self.given = Memory(limits.step_tokens * row_stride(self._width))
        self.output_rows = Integers(limits.step_outputs)
        self.spans, self.span_count = Integers(limits.step_tokens * SPAN_FIELDS), Count()
        self.groups = [GroupPages(group.page_bytes, limits) for group in graph.cache_groups]

    def write(self, step: Step) -> int:
        """Returns the number of output rows."""
        ids: list[int] = []
        positions: list[int] = []
        is_given: list[int] = []
        outputs: list[int] = []
        spans: list[int] = []
        for chunk in step.chunks:
            row, count = len(ids), len(chunk.tokens)
            end = chunk.start + count
            _require(0 <= chunk.outputs <= count and chunk.start >= 0, "an impossible chunk")
            ids += chunk.tokens
            positions += chunk.positions or range(chunk.start, end)
            is_given += [chunk.embeddings is not None] * count
            outputs += range(row + count - chunk.outputs, row + count)
            for at in range(0, count, self._span_tokens):
                spans += row + at, min(self._span_tokens, count - at), chunk.start + at, end
            if chunk.embeddings is not None:
                float_rows(self.given, self._width)[row : row + count] = chunk.embeddings
        _require(0 < len(ids) == len(positions) <= self._limits.step_tokens, "a bad token count")
        _require(len(outputs) <= self._limits.step_outputs, "too many outputs")
        _require(min(ids) >= 0 and max(ids) < self._vocabulary_size, "an unknown token")
        _require(
            min(positions) >= 0 and max(positions) < self._graph.context_length, "a bad position"
        )

        self.ids.fill(ids)
        self.positions.fill(positions)
        self.is_given.fill(is_given)
        self.output_rows.fill(outputs)
        self.spans.fill(spans)
        self._divide_attention(step, len(spans) // SPAN_FIELDS, len(ids))
        for rows, count in ((Rows.TOKENS, len(ids)), (Rows.OUTPUTS, len(outputs))):
            self.counts[rows].set(count)
            self.any[rows].set(count > 0)
        for group in range(len(self.groups)):
            self._write_tables(group, step)
        return len(outputs)

    def _divide_attention(self, step: Step, spans: int, tokens: int) -> None:
        longest = max(chunk.start + len(chunk.tokens) for chunk in step.chunks)
        _require(longest <= self._limits.context, "a sequence that is too long")
        is_split = spans < self._ample_spans and tokens <= SPLIT_TOKENS and longest > SEGMENT
        splits = ceil_div(longest, SEGMENT) if is_split else 0
        self.span_count.set(spans)
        self.splits.set(splits)
        self.attended_spans.set(spans * max(1, splits))
        self.merged_tokens.set(tokens * is_split)

    def _write_tables(self, group: int, step: Step) -> None:
        tables: list[int] = []
        starts: list[int] = []
        for chunk in step.chunks:
            first, pages = chunk.tables[group]
            end = ceil_div(chunk.start + len(chunk.tokens), PAGE_TOKENS)
            covered = first <= self._first_page(group, chunk) and end <= first + len(pages)
            _require(covered, "a page table that does not cover its tokens")
            starts += [len(tables) - first] * ceil_div(len(chunk.tokens), self._span_tokens)
            tables += pages
        target = self.groups[group]
        _require(min(tables) >= 0 and max(tables) < target.capacity, "an unknown page")
        target.tables.fill(tables)
        target.table_starts.fill(starts)

    def _first_page(self, group: int, chunk: Chunk) -> int:
        retention = self._graph.cache_groups[group].retention
        return retention.first_page(chunk.start) if isinstance(retention, SlidingWindow) else 0


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(f"the step has {fault}")
