"""A step as flat lists. Every index is checked here, before a kernel can see it."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from wherry.graph.graph import Graph
from wherry.graph.ops import Rows, Tensor
from wherry.protocol.step import (
    PAGE_TOKENS,
    Adapter,
    CacheGroup,
    Capacity,
    Chunk,
    Floats,
    RecurrentState,
    SlidingWindow,
    Step,
)
from wherry.units import ceil_div

# A chunk's record for recurrent layers: its first row, its length, how many of its tokens are
# known, its first index in the cache, and its pages for the state after those and after all.
RUN_FIELDS = 6


class QueryRange(NamedTuple):
    """Rows that follow each other in one chunk."""

    first_row: int
    length: int
    # Indexes in the cache: of the first of them, and of the chunk's end.
    start: int
    end: int
    # Those of their block, or zeros.
    block_start: int
    block_end: int
    chunk: int

    def cut(self, most: int) -> list["QueryRange"]:
        row, length, start, *rest = self
        if length <= most:
            return [self]
        offsets = range(0, length, most)
        return [QueryRange(row + at, min(most, length - at), start + at, *rest) for at in offsets]


class Batch:
    def __init__(self, step: Step, graph: Graph, capacity: Capacity) -> None:
        self.step, self._experts_used = step, graph.experts_used
        self._columns, self._given = graph.input_columns, list[tuple[int, Floats]]()
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.has_embedding: list[int] = []
        self.token_types: list[int] = []
        self.long_rope: list[int] = []
        # The tokens whose output is wanted.
        self.outputs: list[int] = []
        for chunk in step.chunks:
            count = len(chunk.tokens)
            _require(0 <= chunk.outputs <= count and chunk.start >= 0, "an impossible chunk")
            _require(0 <= chunk.drafts < max(1, count), "nothing but draft tokens")
            self.ids += chunk.tokens
            self.positions += chunk.positions or range(chunk.start, chunk.start + count)
            embed = chunk.adapter.embed if chunk.adapter else None
            self.has_embedding += [int(bool(embed))] * count
            if embed:
                self._given.append((len(self.ids) - count, embed(chunk.tokens)))
            for offset, rows in chunk.embeddings:
                _require(0 <= offset <= count - len(rows), "embeddings beyond their chunk")
                own = slice(row := len(self.ids) - count + offset, row + len(rows))
                # Any other table has only a token that means nothing for them.
                self.ids[own], self.has_embedding[own] = [0] * len(rows), [1] * len(rows)
                self._given.append((row, rows))
            self.token_types += chunk.token_types if graph.pooling == "rank" else [0] * count
            self.long_rope += [chunk.long_rope] * count
            self.outputs += range(len(self.ids) - chunk.outputs, len(self.ids))
        _require(
            0 < len(self.ids) == len(self.positions) <= capacity.step_tokens, "a bad token count"
        )
        self.longest = max(chunk.start + len(chunk.tokens) for chunk in step.chunks)
        _require(all(chunk.tokens for chunk in step.chunks), "an empty chunk")
        _require(len(step.chunks) <= capacity.sequences, "too many sequences")
        _require(len(self.outputs) <= capacity.step_outputs, "too many outputs")
        _require(self.longest <= capacity.context, "a sequence that is too long")
        check_tokens(self.ids, graph)
        _require(_are_below(self.positions, graph.context_length), "a bad position")
        # Each token's position along each of the graph's axes.
        self.axes = [self.positions, *map(self._along, range(graph.axes - 1))]
        _require(all(len(axis) == len(self.ids) for axis in self.axes), "a bad grid")
        # Such rows may depend on tokens that are not known ahead of the step.
        self.has_given_rows = bool(self._given)
        self.has_adapters = any(chunk.adapter for chunk in step.chunks)
        has_blocks = any(chunk.blocks for chunk in step.chunks)
        _require(graph.longest_block > 0 or not has_blocks, "blocks that the graph has no room for")
        # For each group: the chunks' pages end to end, and where each chunk's page 0 would be.
        self.tables = [
            self._tables(n, group, capacity) for n, group in enumerate(graph.cache_groups)
        ]

    def count(self, rows: Rows) -> int:
        if rows is Rows.OUTPUTS:
            return len(self.outputs)
        return len(self.ids) * (self._experts_used if rows is Rows.EXPERT_TOKENS else 1)

    def runs(self, pages: Sequence[int], starts: Sequence[int]) -> list[int]:
        """Each chunk's record for recurrent layers, from their group's page table."""
        records: list[int] = []
        for (row, chunk), at in zip(self.chunks(), starts, strict=True):
            count, tried = len(chunk.tokens), pages[at + bool(chunk.drafts)]
            records += row, count, count - chunk.drafts, chunk.start, pages[at], tried
        return records

    def of_rows(self, values: list[int], rows: Rows) -> list[int]:
        """Picks the values of those rows, from a value for each token."""
        return values if rows is Rows.TOKENS else [values[token] for token in self.outputs]

    def query_ranges(self, rows: Rows) -> Iterator[QueryRange]:
        row = 0
        for n, chunk in enumerate(self.step.chunks):
            end = chunk.start + len(chunk.tokens)
            if count := len(chunk.tokens) if rows is Rows.TOKENS else chunk.outputs:
                at, first = end - count, end - count - row
                for block in chunk.blocks:
                    _require(0 <= block.start < block.stop <= end, "a block beyond its chunk")
                    if at < block.start:
                        yield QueryRange(at - first, block.start - at, at, end, 0, 0, n)
                    if (at := max(at, block.start)) < block.stop:
                        yield QueryRange(
                            at - first, block.stop - at, at, end, block.start, block.stop, n
                        )
                        at = block.stop
                if at < end:
                    yield QueryRange(at - first, end - at, at, end, 0, 0, n)
                row += count

    def adapter_spans(self, rows: Rows, most: int) -> Iterator[tuple[int, int, Adapter | None]]:
        """Cuts the rows into runs that have one adapter or none: each one's start and length."""
        row = 0
        for adapter, chunks in groupby(self.step.chunks, lambda chunk: chunk.adapter):
            end = row + sum(len(c.tokens) if rows is Rows.TOKENS else c.outputs for c in chunks)
            yield from ((at, min(most, end - at), adapter) for at in range(row, end, most))
            row = end

    def given(self) -> Iterator[tuple[Tensor, int, Floats]]:
        """Each run of rows that is given for an input, with the first one's place in the step."""
        for row, rows in self._given:
            yield from ((tensor, row, rows[:, own]) for tensor, own in self._columns.items())

    def chunks(self) -> Iterator[tuple[int, Chunk]]:
        """Each chunk, with the row of its first token."""
        row = 0
        for chunk in self.step.chunks:
            yield row, chunk
            row += len(chunk.tokens)

    def _along(self, axis: int) -> list[int]:
        positions = list(self.positions)
        for row, chunk in self.chunks():
            if chunk.grid:
                positions[row : row + len(chunk.tokens)] = chunk.grid[axis]
        return positions

    def _tables(self, n: int, group: CacheGroup, capacity: Capacity) -> tuple[list[int], list[int]]:
        joined: list[int] = []
        starts: list[int] = []
        for chunk in self.step.chunks:
            (first, pages), kind = chunk.tables[n], group.kind
            begin = kind.first_page(chunk.start) if isinstance(kind, SlidingWindow) else 0
            end = ceil_div(chunk.start + len(chunk.tokens), PAGE_TOKENS)
            end = 1 + bool(chunk.drafts) if isinstance(kind, RecurrentState) else end
            is_covered = first <= begin and end <= first + len(pages)
            _require(is_covered, "a page table that does not cover its tokens")
            starts.append(len(joined) - first)
            joined += pages[: end - first]
        _require(_are_below(joined, group.pages_within(capacity)), "an unknown page")
        return joined, starts


def check_tokens(ids: list[int], graph: Graph) -> None:
    _require(_are_below(ids, graph.vocabulary_size), "an unknown token")


def _are_below(numbers: list[int], end: int) -> bool:
    return min(numbers) >= 0 and max(numbers) < end


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(f"the step has {fault}")
