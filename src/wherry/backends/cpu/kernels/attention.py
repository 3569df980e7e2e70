"""Paged attention.

The past is cut into segments at absolute positions. Each segment gets a softmax of its own, and
segments are merged first to last, so a query's result does not depend on the queries beside it.

When a step has too few heads and tokens for its threads, each segment is an item of its own. It
then leaves a *partial* (its mix, peak and sum), which `merge_splits` joins by the same arithmetic.
"""

from typing import NamedTuple

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.elementary import decay, tanh
from wherry.backends.cpu.kernels.pages import SEGMENT, Heads, Span, Spans
from wherry.backends.cpu.kernels.rows import copy_row, row_stride
from wherry.backends.cpu.lang import F32, I32, I64, U16, Kernel, Pointer, Value, Variable
from wherry.protocol.step import CACHE_BLOCK, PAGE_TOKENS
from wherry.units import ceil_div, round_up

# Finite, so that the difference of two such scores is zero and not NaN.
_HIDDEN = -1e30
_LINE = 64


def paged_attention(isa: Isa, heads: Heads, cap: float = 0.0, bias_columns: int = 0) -> Kernel:
    """Any table of position biases has that many columns, and is read a segment past its end."""
    k = Kernel("paged_attention")
    _Attention(isa, k, heads, cap, bias_columns).write()
    return k


def merge_splits(isa: Isa, heads: Heads) -> Kernel:
    """Joins the partials of split attention. An item is one query head of one token."""
    k = Kernel("merge_splits")
    out, partials, splits, sinks = k.pointers("out", "partials", "splits", "sinks")
    query_heads, count, size = heads.count * heads.gqa_ratio, splits.load(I64), 4 * heads.value_size
    for item in k.items():
        row = out + item // query_heads * row_stride(query_heads * heads.value_size)
        for at, lanes in k.strips(heads.value_size, 4 * isa.lanes):
            mix, total, peak = k.zero(F32[lanes]), k.zero(F32), Variable(k.constant(F32, _HIDDEN))
            with k.when(sinks.is_set()):
                peak.value, total.value = sinks.load(F32, item % query_heads * 4), total.value + 1
            for segment in k.loop(0, count):
                partial = partials + (item * count + segment) * partial_bytes(heads)
                peak.value, old, new = _shares(isa, peak.value, partial.load(F32, size))
                total.value = total.value * old + partial.load(F32, size + 4) * new
                mix.value = mix.value * old + partial.load(F32[lanes], at * 4) * new
            row.store(mix.value / total.value, item % query_heads * size + at * 4)
    return k


def partial_bytes(heads: Heads) -> int:
    return round_up(4 * (heads.value_size + 2), _LINE)


def _shares(isa: Isa, old_peak: Value, peak: Value) -> tuple[Value, Value, Value]:
    """The peak of two softmaxes, and what each one's weights must be multiplied by."""
    new_peak = old_peak.max(peak)
    shares = decay(isa, peak.function.vector([old_peak, peak]) - new_peak)
    return new_peak, shares[0], shares[1]


class _Keys(NamedTuple):
    """Cache indexes from `start` to `stop`, all inside the segment that begins at `segment`."""

    segment: Value
    start: Value
    stop: Value


class _Attention:
    """A row is one query head of one token. A tile is a few rows that share each load."""

    def __init__(self, isa: Isa, k: Kernel, heads: Heads, cap: float, bias_columns: int) -> None:
        self._isa, self._k, self._heads = isa, k, heads
        self._cap, self._bias_columns = cap, bias_columns
        (self._position_bias,) = k.pointers("position_bias")
        # A segment's values, which in latent attention are turned out of its keys.
        self._latents = k.stack(U16, max(1, SEGMENT * heads.latent))
        self._out, self._given, self._sinks = k.pointers("out", "queries", "sinks")
        self._partials, splits = k.pointers("partials", "splits")
        # How many segments are items of their own, or 0.
        self._splits = splits.load(I64)
        self._spans = Spans(k, heads, "pages")
        # How many tokens a query sees up to itself, and after itself.
        self._window, self._ahead = k.integers("window", "ahead")
        self._sees_block, self._is_alone = k.integers("sees_block", "is_alone")
        self._scale = k.real("scale")
        self._accumulators, self._tile = isa.registers * 3 // 4, 6
        rows = heads.span_tokens * heads.gqa_ratio
        self._row_bytes = 4 * heads.size
        # For each row: its scaled query, and over the segments so far its mix of values, its
        # largest score and its sum of weights.
        self._queries, self._mixes = (k.stack(F32, rows * heads.size) for _ in range(2))
        self._peaks, self._sums = k.stack(F32, rows), k.stack(F32, rows)
        self._blocks = ceil_div(heads.size, CACHE_BLOCK)
        self._value_scales = k.stack(F32, SEGMENT * self._blocks)
        # For each row of a tile: a segment's scores, and the shares of the old mix and the new.
        self._scores = k.stack(F32, self._tile * SEGMENT)
        self._old_shares, self._new_shares = k.stack(F32, self._tile), k.stack(F32, self._tile)

    def write(self) -> None:
        k, gqa_ratio = self._k, self._heads.gqa_ratio
        for item in k.items():
            is_split, ways = self._splits > 0, self._splits.max(1)
            span, own = self._spans[item // ways], item % ways
            rows = span.length * gqa_ratio
            self._begin(span, rows)
            first = is_split.select(own, self._earliest(span, span.start) // SEGMENT) * SEGMENT
            for segment in k.loop(
                first, is_split.select(first + 1, self._end_of_keys(span, rows - 1)), SEGMENT
            ):
                if self._heads.format != "f16":
                    self._widen_value_scales(span, segment)
                if self._heads.latent:
                    self._transpose_latents(span, segment)
                for row in k.loop(0, rows, self._tile):
                    count = (rows - row).min(self._tile)
                    start = self._earliest(span, span.start + row // gqa_ratio).max(segment)
                    stop = self._end_of_keys(span, row + count - 1).min(segment + SEGMENT)
                    with k.when(start < stop):
                        self._tile_of_rows(span, row, count, _Keys(segment, start, stop))
            with k.when(is_split):
                self._leave_partials(span, rows, own)
            with k.when(self._splits.equals(0)):
                self._end(span, rows)

    def _earliest(self, span: Span, index: Value) -> Value:
        return (index - self._window + 1).max(span.block_start * self._is_alone)

    def _end_of_keys(self, span: Span, row: Value) -> Value:
        own = span.start + row // self._heads.gqa_ratio + 1 + self._ahead
        return own.max(span.block_end * self._sees_block).min(span.chunk_end)

    def _place(self, span: Span, row: Value, size: int) -> Value:
        """The offset of a row's query in the input, or of its result in the output."""
        heads = self._heads
        stride = row_stride(heads.count * heads.gqa_ratio * size)
        head = span.head * heads.gqa_ratio + row % heads.gqa_ratio
        return (span.first_row + row // heads.gqa_ratio) * stride + head * size * 4

    def _begin(self, span: Span, rows: Value) -> None:
        k = self._k
        for row in k.loop(0, rows):
            given = self._given + self._place(span, row, self._heads.size)
            for at, lanes in k.strips(self._heads.size, self._isa.lanes):
                place = row * self._row_bytes + at * 4
                self._queries.store(given.load(F32[lanes], at * 4) * self._scale, place)
                self._mixes.store(k.constant(F32[lanes], 0), place)
            self._peaks.store(k.constant(F32, _HIDDEN), row * 4)
            self._sums.store(k.constant(F32, 0), row * 4)
            with k.when(self._sinks.is_set() & self._splits.equals(0)):
                head = span.head * self._heads.gqa_ratio + row % self._heads.gqa_ratio
                self._peaks.store(self._sinks.load(F32, head * 4), row * 4)
                self._sums.store(k.constant(F32, 1), row * 4)

    def _end(self, span: Span, rows: Value) -> None:
        for row in self._k.loop(0, rows):
            size, total = self._heads.value_size, self._sums.load(F32, row * 4)
            out = self._out + self._place(span, row, size)
            for at, lanes in self._k.strips(size, self._isa.lanes):
                mix = self._mixes.load(F32[lanes], row * self._row_bytes + at * 4)
                out.store(mix / total, at * 4)

    def _leave_partials(self, span: Span, rows: Value, segment: Value) -> None:
        heads = self._heads
        for row in self._k.loop(0, rows):
            token = span.first_row + row // heads.gqa_ratio
            head = (token * heads.count + span.head) * heads.gqa_ratio + row % heads.gqa_ratio
            partial = self._partials + (head * self._splits + segment) * partial_bytes(heads)
            size = heads.value_size
            copy_row(self._isa, self._k, partial, self._mixes + row * self._row_bytes, size)
            partial.store(self._peaks.load(F32, row * 4), 4 * size)
            partial.store(self._sums.load(F32, row * 4), 4 * size + 4)

    def _tile_of_rows(self, span: Span, first_row: Value, count: Value, keys: _Keys) -> None:
        k = self._k
        for rows in k.cases(count, self._tile):
            self._score(span, first_row, rows, keys)
        for row in k.loop(0, count):
            self._weigh(span, first_row, row, keys)
        for rows in k.cases(count, self._tile):
            self._mix(span, first_row, rows, keys)

    def _vectors(self, rows: int, most: int) -> int:
        """The number of vectors that each row can keep in registers, as a power of two."""
        return 1 << min(most, self._accumulators // rows).bit_length() - 1

    def _score(self, span: Span, first_row: Value, rows: int, keys: _Keys) -> None:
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
                columns.append((page, index % PAGE_TOKENS))
            totals = [[k.zero(F32[isa.lanes]) for _ in columns] for _ in range(rows)]
            block = heads.size if heads.format == "f16" else CACHE_BLOCK
            for first, count in k.strips(heads.size, block):
                self._add_scores(totals, columns, queries, first, count)
            scores = self._scores + (start - keys.segment) * 4
            for row in range(rows):
                for vector, total in enumerate(totals[row]):
                    scores.store(total.value, (row * SEGMENT + vector * isa.lanes) * 4)

    def _add_scores(
        self,
        totals: list[list[Variable]],
        columns: list[tuple[Pointer, Value]],
        queries: Pointer,
        first: Value,
        count: int,
    ) -> None:
        """Scores `count` numbers of each key, from `first` on. A column is a page and a slot."""
        isa, heads = self._isa, self._heads
        step = PAGE_TOKENS * heads.number.size
        scales = [self._scales(heads.key_scale(*column, first), isa.lanes) for column in columns]
        for offset, numbers in self._k.strips(count, _LINE // step):
            places = [heads.key(*column, first + offset) for column in columns]
            for place in places[:: PAGE_TOKENS // isa.lanes]:
                if not heads.latent:
                    place.prefetch(heads.half_bytes, near=False)
            for n in range(numbers):
                pairs = zip(places, scales, strict=True)
                keys = [heads.floats(isa, at + n * step, isa.lanes, scale) for at, scale in pairs]
                self._accumulate(totals, keys, queries + (first + offset + n) * 4, self._row_bytes)

    def _weigh(self, span: Span, first_row: Value, row: Value, keys: _Keys) -> None:
        """Turns a row's scores into weights, and merges its peak and sum."""
        isa, k = self._isa, self._k
        scores = self._scores + (row * SEGMENT - keys.segment) * 4
        # Several vectors at once, since each step of an exponential waits for the last.
        type = F32[4 * isa.lanes]
        first = keys.start // type.lanes * type.lanes
        earliest = self._earliest(span, span.start + (first_row + row) // self._heads.gqa_ratio)
        end = self._end_of_keys(span, first_row + row).min(keys.stop)
        peaks = Variable(k.constant(F32[isa.lanes], _HIDDEN))
        for start in k.loop(first, keys.stop, type.lanes):
            own = Variable(scores.load(type, start * 4))
            if self._cap or self._bias_columns:
                own.value = self._adjusted(own.value, span, first_row + row, start)
                scores.store(own.value, start * 4)
            with k.when((start < earliest) | (start + type.lanes > end)):
                indexes = k.constant(I32, range(type.lanes)) + start.to(I32)
                is_visible = (indexes >= earliest.to(I32)) & (indexes < end.to(I32))
                own.value = is_visible.select(own.value, _HIDDEN)
                scores.store(own.value, start * 4)
            peaks.value = peaks.value.max(own.value.halved(Value.max).halved(Value.max))
        peak, sums = peaks.value.fold(Value.max), k.zero(F32[isa.lanes])
        # Hidden scores get no weight even where there are no others.
        top = peak.max(_HIDDEN / 2)
        for start in k.loop(first, keys.stop, type.lanes):
            weights = decay(isa, scores.load(type, start * 4) - top)
            scores.store(weights, start * 4)
            sums.value += weights.halved(Value.__add__).halved(Value.__add__)

        place = (first_row + row) * 4
        new_peak, old, new = _shares(isa, self._peaks.load(F32, place), peak)
        self._peaks.store(new_peak, place)
        self._sums.store(self._sums.load(F32, place) * old + sums.value.sum() * new, place)
        self._old_shares.store(old, row * 4)
        self._new_shares.store(new, row * 4)

    def _adjusted(self, scores: Value, span: Span, row: Value, first_key: Value) -> Value:
        ratio, columns = self._heads.gqa_ratio, self._bias_columns
        if self._cap:
            scores = tanh(self._isa, scores * (1 / self._cap)) * self._cap
        if columns:
            head, index = span.head * ratio + row % ratio, span.start + row // ratio
            place = head * columns + columns // 2 + first_key - index
            scores += self._position_bias.load(scores.type, place * 4)
        return scores

    def _mix(self, span: Span, first_row: Value, rows: int, keys: _Keys) -> None:
        isa, k, heads = self._isa, self._k, self._heads
        weights = self._scores + keys.segment * -4
        last_page = (span.chunk_end - 1) // PAGE_TOKENS
        for at, width in k.strips(heads.value_size, self._vectors(rows, 8) * isa.lanes):
            parts = [(n, min(isa.lanes, width - n)) for n in range(0, width, isa.lanes)]
            totals = [[k.zero(F32[lanes]) for _, lanes in parts] for _ in range(rows)]
            for number in k.loop(keys.start // PAGE_TOKENS, (keys.stop - 1) // PAGE_TOKENS + 1):
                base = number * PAGE_TOKENS
                page = span.page(number)
                coming = span.page((number + SEGMENT // PAGE_TOKENS).min(last_page))
                for index in k.loop(base.max(keys.start), (base + PAGE_TOKENS).min(keys.stop)):
                    slot, stored = index - base, []
                    value = heads.value(page, slot, at)
                    if heads.latent:
                        value = self._latents + ((index - keys.segment) * heads.latent + at) * 2
                    for line in range(0, 0 if heads.latent else width * heads.number.size, _LINE):
                        heads.value(coming, slot, at).prefetch(line - heads.half_bytes, near=False)
                    for n, lanes in parts:
                        if n % CACHE_BLOCK == 0:
                            scale = self._value_scale(index - keys.segment, at + n)
                        numbers = value + n * heads.number.size
                        stored.append(heads.floats(isa, numbers, lanes, scale))
                    self._accumulate(totals, stored, weights + index * 4, SEGMENT * 4)
            for row in range(rows):
                mix = self._mixes + (first_row + row) * self._row_bytes + at * 4
                old, new = (s.load(F32, row * 4) for s in (self._old_shares, self._new_shares))
                for (n, lanes), total in zip(parts, totals[row], strict=True):
                    mix.store(mix.load(F32[lanes], 4 * n) * old + total.value * new, 4 * n)

    def _transpose_latents(self, span: Span, segment: Value) -> None:
        """Makes rows of them once, for all tiles. Each half of a vector is turned by itself."""
        k, heads, last = self._k, self._heads, (span.chunk_end - 1) // PAGE_TOKENS
        low = [half + n // 2 + n % 2 * PAGE_TOKENS for half in (0, 8) for n in range(8)]
        end = span.chunk_end.min(segment + SEGMENT)
        for index in k.loop(segment, end, PAGE_TOKENS):
            page, coming = (span.page((index // PAGE_TOKENS + n).min(last)) for n in (0, 1))
            for at in k.loop(0, heads.latent, 8):
                stored = heads.key(page, k.index(0), at)
                for line in range(0, 8 * 2 * PAGE_TOKENS, _LINE):
                    heads.key(coming, k.index(0), at).prefetch(line, near=False)
                rows = [stored.load(U16[PAGE_TOKENS], 2 * PAGE_TOKENS * n) for n in range(8)]
                for _ in range(3):
                    pairs = ((rows[n // 2], rows[n // 2 + 4], n % 2 * 4) for n in range(8))
                    rows = [a.shuffle([lane + up for lane in low], b) for a, b, up in pairs]
                for slot in range(PAGE_TOKENS):
                    numbers = rows[slot % 8].shuffle(range(slot // 8 * 8, slot // 8 * 8 + 8))
                    self._latents.store(numbers, ((index - segment + slot) * heads.latent + at) * 2)

    def _widen_value_scales(self, span: Span, segment: Value) -> None:
        """Makes floats of them once, for all tiles of rows."""
        k, count = self._k, PAGE_TOKENS * self._blocks
        start, end = (
            self._earliest(span, span.start).max(segment),
            span.chunk_end.min(segment + SEGMENT),
        )
        for index in k.loop(start // PAGE_TOKENS * PAGE_TOKENS, end, PAGE_TOKENS):
            stored = self._heads.value_scale(
                span.page(index // PAGE_TOKENS), k.index(0), k.index(0)
            )
            floats = self._value_scales + (index - segment) * (4 * self._blocks)
            for at, lanes in k.strips(count, self._isa.lanes):
                floats.store(self._isa.from_half(stored.load(U16[lanes], at * 2)), at * 4)

    def _value_scale(self, index: Value, at: Value) -> Value | None:
        place = (index * self._blocks + at // CACHE_BLOCK) * 4
        return None if self._heads.format == "f16" else self._value_scales.load(F32, place)

    def _scales(self, place: Pointer, lanes: int) -> Value | None:
        return None if self._heads.format == "f16" else self._isa.from_half(place.load(U16[lanes]))

    def _accumulate(
        self, totals: list[list[Variable]], vectors: list[Value], factors: Pointer, stride: int
    ) -> None:
        """Adds to each row's totals its factor times the stored vectors."""
        for row, row_totals in enumerate(totals):
            factor = factors.load(F32, row * stride)
            for vector, total in zip(vectors, row_totals, strict=True):
                total.value = self._isa.fma(vector, factor, total.value)
