"""Paged attention.

For each head, a page holds its 16 keys transposed (value by value, with the tokens in the lanes)
and then its 16 values, all as 16-bit floats. The past is cut into segments at absolute positions.
Each segment gets a softmax of its own, and segments are merged first to last, so a query's result
does not depend on the queries beside it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.elementary import exp
from wherry.backends.cpu.kernels.rows import row_stride
from wherry.backends.cpu.lang import F32, I32, I64, U16, Index, Kernel, Pointer, Value, Variable
from wherry.step import PAGE_TOKENS

SEGMENT = 256
# A span's record: its first row in the step, its length, its first index in the cache, and the
# index at which its chunk ends.
SPAN_FIELDS = 4
# Query rows that one item works on, so that a segment is read from memory once for all of them.
_SPAN_ROWS = 48
# Finite, so that the difference of two such scores is zero and not NaN.
_HIDDEN = -1e30
_KEY_ROW_BYTES = 2 * PAGE_TOKENS


@dataclass(frozen=True)
class Heads:
    """`count` heads of keys and values, each shared by `sharing` query heads."""

    count: int
    size: int
    sharing: int

    @property
    def span_tokens(self) -> int:
        return max(1, _SPAN_ROWS // self.sharing)

    @property
    def half_bytes(self) -> int:
        """One head's keys in one page, or its values."""
        return 2 * PAGE_TOKENS * self.size


class _Span(NamedTuple):
    """An item: one head, for a run of one sequence's tokens."""

    head: Value
    first_row: Value
    length: Value
    start: Value
    chunk_end: Value
    table: Pointer
    cache: Pointer
    page_stride: Value

    def page(self, number: Index) -> Pointer:
        """The head's part of the sequence's page with that number."""
        return self.cache + self.table.load(I32, number * 4).to(I64) * self.page_stride


class _Spans:
    def __init__(self, k: Kernel, heads: Heads, cache: str) -> None:
        self._heads = heads
        self._spans, count, self._table_starts, self._tables, pages = k.pointers(
            "spans", "span_count", "table_starts", "tables", cache
        )
        offset, self._page_stride = k.integers("cache_offset", "page_stride")
        self._count, self._cache = count.load(I64), pages + offset

    def __getitem__(self, item: Value) -> _Span:
        head, index = item // self._count, item % self._count
        record = self._spans + index * 4 * SPAN_FIELDS
        first_row, length, start, end = (
            record.load(I32, 4 * n).to(I64) for n in range(SPAN_FIELDS)
        )
        table = self._tables + self._table_starts.load(I32, index * 4).to(I64) * 4
        cache = self._cache + head * 2 * self._heads.half_bytes
        return _Span(head, first_row, length, start, end, table, cache, self._page_stride)


def remember(isa: Isa, heads: Heads) -> Kernel:
    """Write the step's keys and values to their pages."""
    k = Kernel("remember")
    keys, values = k.pointers("keys", "values")
    spans = _Spans(k, heads, "out")
    for item in k.items():
        span = spans[item]
        for token in k.loop(0, span.length):
            index = span.start + token
            page, slot = span.page(index // PAGE_TOKENS), index % PAGE_TOKENS
            row = (span.first_row + token) * row_stride(heads.count * heads.size)
            for at, lanes in k.strips(heads.size, isa.lanes):
                place = row + (span.head * heads.size + at) * 4
                key, value = (isa.to_half(x.load(F32[lanes], place)) for x in (keys, values))
                column = page + at * _KEY_ROW_BYTES + slot * 2
                for lane in range(lanes):
                    column.store(key[lane], lane * _KEY_ROW_BYTES)
                page.store(value, heads.half_bytes + (slot * heads.size + at) * 2)
    return k


def attend(isa: Isa, heads: Heads) -> Kernel:
    k = Kernel("attend")
    _Attention(isa, k, heads).write()
    return k


class _Keys(NamedTuple):
    """Cache indexes from `start` to `stop`, all inside the segment that begins at `segment`."""

    segment: Value
    start: Value
    stop: Value


class _Attention:
    """A row is one query head of one token. A tile is a few rows that share each load."""

    def __init__(self, isa: Isa, k: Kernel, heads: Heads) -> None:
        self._isa, self._k, self._heads = isa, k, heads
        self._out, self._given = k.pointers("out", "queries")
        self._spans = _Spans(k, heads, "pages")
        # How many tokens a query sees up to itself, and after itself.
        self._window, self._ahead = k.integers("window", "ahead")
        self._scale = k.real("scale")
        self._accumulators, self._tile = isa.registers * 3 // 4, 6
        rows = heads.span_tokens * heads.sharing
        self._row_bytes = 4 * heads.size
        # For each row: its scaled query, and over the segments so far its mix of values, its
        # largest score and its sum of weights.
        self._queries, self._mixes = (k.stack(F32, rows * heads.size) for _ in range(2))
        self._peaks, self._sums = k.stack(F32, rows), k.stack(F32, rows)
        # For each row of a tile: a segment's scores, and the shares of the old mix and the new.
        self._scores = k.stack(F32, self._tile * SEGMENT)
        self._old_shares, self._new_shares = k.stack(F32, self._tile), k.stack(F32, self._tile)

    def write(self) -> None:
        k, sharing = self._k, self._heads.sharing
        for item in k.items():
            span = self._spans[item]
            rows = span.length * sharing
            self._begin(span, rows)
            earliest = self._earliest(span.start) // SEGMENT * SEGMENT
            for segment in k.loop(earliest, self._end_of_keys(span, rows - 1), SEGMENT):
                for row in k.loop(0, rows, self._tile):
                    count = (rows - row).min(self._tile)
                    start = self._earliest(span.start + row // sharing).max(segment)
                    stop = self._end_of_keys(span, row + count - 1).min(segment + SEGMENT)
                    with k.when(start < stop):
                        self._tile_of_rows(span, row, count, _Keys(segment, start, stop))
            self._end(span, rows)

    def _earliest(self, index: Value) -> Value:
        return (index - self._window + 1).max(0)

    def _end_of_keys(self, span: _Span, row: Value) -> Value:
        return (span.start + row // self._heads.sharing + 1 + self._ahead).min(span.chunk_end)

    def _place(self, span: _Span, row: Value) -> Value:
        """Of a row's query in the input, and of its result in the output."""
        heads = self._heads
        stride = row_stride(heads.count * heads.sharing * heads.size)
        head = span.head * heads.sharing + row % heads.sharing
        return (span.first_row + row // heads.sharing) * stride + head * self._row_bytes

    def _begin(self, span: _Span, rows: Value) -> None:
        k = self._k
        for row in k.loop(0, rows):
            given = self._given + self._place(span, row)
            for at, lanes in k.strips(self._heads.size, self._isa.lanes):
                place = row * self._row_bytes + at * 4
                self._queries.store(given.load(F32[lanes], at * 4) * self._scale, place)
                self._mixes.store(k.constant(F32[lanes], 0), place)
            self._peaks.store(k.constant(F32, _HIDDEN), row * 4)
            self._sums.store(k.constant(F32, 0), row * 4)

    def _end(self, span: _Span, rows: Value) -> None:
        for row in self._k.loop(0, rows):
            out, total = self._out + self._place(span, row), self._sums.load(F32, row * 4)
            for at, lanes in self._k.strips(self._heads.size, self._isa.lanes):
                mix = self._mixes.load(F32[lanes], row * self._row_bytes + at * 4)
                out.store(mix / total, at * 4)

    def _tile_of_rows(self, span: _Span, first_row: Value, count: Value, keys: _Keys) -> None:
        k = self._k
        for rows in k.cases(count, self._tile):
            self._score(span, first_row, rows, keys)
        for row in k.loop(0, count):
            self._weigh(span, first_row, row, keys)
        for rows in k.cases(count, self._tile):
            self._mix(span, first_row, rows, keys)

    def _vectors(self, rows: int, most: int) -> int:
        """How many vectors each row can keep in registers, as a power of two."""
        return 1 << min(most, self._accumulators // rows).bit_length() - 1

    def _score(self, span: _Span, first_row: Value, rows: int, keys: _Keys) -> None:
        isa, k, heads = self._isa, self._k, self._heads
        vectors = self._vectors(rows, 4)
        width = vectors * isa.lanes
        queries = self._queries + first_row * self._row_bytes
        for start in k.loop(keys.start // width * width, keys.stop, width):
            columns = []
            for vector in range(vectors):
                index = start + vector * isa.lanes
                # A vector outside the sequence's pages reads a neighbour; its scores are hidden.
                page = span.page(index.max(keys.start).min(keys.stop - 1) // PAGE_TOKENS)
                columns.append(page + index % PAGE_TOKENS * 2)
            totals = [[k.zero(F32[isa.lanes]) for _ in columns] for _ in range(rows)]
            for pair in k.loop(0, heads.size, 2):
                for column in columns[:: PAGE_TOKENS // isa.lanes]:
                    column.prefetch(heads.half_bytes + pair * _KEY_ROW_BYTES, near=False)
                for at in (pair, pair + 1):
                    stored = [c.load(U16[isa.lanes], at * _KEY_ROW_BYTES) for c in columns]
                    self._accumulate(totals, stored, queries + at * 4, self._row_bytes)
            scores = self._scores + (start - keys.segment) * 4
            for row in range(rows):
                for vector, total in enumerate(totals[row]):
                    scores.store(total.value, (row * SEGMENT + vector * isa.lanes) * 4)

    def _weigh(self, span: _Span, first_row: Value, row: Value, keys: _Keys) -> None:
        """Turn a row's scores into weights, and merge its peak and sum."""
        isa, k = self._isa, self._k
        scores = self._scores + (row * SEGMENT - keys.segment) * 4
        lanes = k.constant(I32, range(isa.lanes))
        first = keys.start // isa.lanes * isa.lanes
        earliest = self._earliest(span.start + (first_row + row) // self._heads.sharing).to(I32)
        end = self._end_of_keys(span, first_row + row).to(I32)

        def visible(start: Value) -> Value:
            indexes = lanes + start.to(I32)
            return (indexes >= earliest) & (indexes < end)

        peaks = Variable(k.constant(F32[isa.lanes], _HIDDEN))
        for start in k.loop(first, keys.stop, isa.lanes):
            score = scores.load(F32[isa.lanes], start * 4)
            peaks.value = peaks.value.max(visible(start).pick(score, _HIDDEN))
        peak, sums = peaks.value.fold(Value.max), k.zero(F32[isa.lanes])
        for start in k.loop(first, keys.stop, isa.lanes):
            weights = visible(start).pick(
                exp(isa, scores.load(F32[isa.lanes], start * 4) - peak), 0
            )
            scores.store(weights, start * 4)
            sums.value += weights

        place = (first_row + row) * 4
        old_peak = self._peaks.load(F32, place)
        new_peak = old_peak.max(peak)
        shares = exp(isa, k.vector([old_peak, peak]) - new_peak)
        self._peaks.store(new_peak, place)
        self._sums.store(
            self._sums.load(F32, place) * shares[0] + sums.value.sum() * shares[1], place
        )
        self._old_shares.store(shares[0], row * 4)
        self._new_shares.store(shares[1], row * 4)

    def _mix(self, span: _Span, first_row: Value, rows: int, keys: _Keys) -> None:
        isa, k, heads = self._isa, self._k, self._heads
        weights, value_bytes = self._scores + keys.segment * -4, 2 * heads.size
        last_page = (span.chunk_end - 1) // PAGE_TOKENS
        for at, width in k.strips(heads.size, self._vectors(rows, 8) * isa.lanes):
            parts = [(n, min(isa.lanes, width - n)) for n in range(0, width, isa.lanes)]
            totals = [[k.zero(F32[lanes]) for _, lanes in parts] for _ in range(rows)]
            for number in k.loop(keys.start // PAGE_TOKENS, (keys.stop - 1) // PAGE_TOKENS + 1):
                base = number * PAGE_TOKENS
                values = span.page(number) + heads.half_bytes + at * 2
                coming = span.page((number + SEGMENT // PAGE_TOKENS).min(last_page)) + at * 2
                for index in k.loop(base.max(keys.start), (base + PAGE_TOKENS).min(keys.stop)):
                    offset = (index - base) * value_bytes
                    for line in range(0, 2 * width, 64):
                        coming.prefetch(offset + line, near=False)
                    stored = [(values + offset).load(U16[lanes], 2 * n) for n, lanes in parts]
                    self._accumulate(totals, stored, weights + index * 4, SEGMENT * 4)
            for row in range(rows):
                mix = self._mixes + (first_row + row) * self._row_bytes + at * 4
                old, new = (s.load(F32, row * 4) for s in (self._old_shares, self._new_shares))
                for (n, lanes), total in zip(parts, totals[row], strict=True):
                    mix.store(mix.load(F32[lanes], 4 * n) * old + total.value * new, 4 * n)

    def _accumulate(
        self, totals: list[list[Variable]], halves: list[Value], factors: Pointer, stride: int
    ) -> None:
        """Add to each row's totals its factor times the stored vectors."""
        vectors = [self._isa.from_half(bits) for bits in halves]
        for row, row_totals in enumerate(totals):
            factor = factors.load(F32, row * stride)
            for vector, total in zip(vectors, row_totals, strict=True):
                total.value = self._isa.fma(vector, factor, total.value)
