"""The layout of keys and values in their pages.

For each head, a page holds its 16 keys transposed (number by number, with the tokens in the lanes)
and then its 16 values. In q8_0, each of those two halves ends with its scales, in the same order.
Latent attention has only the first half.
"""

from dataclasses import dataclass
from typing import NamedTuple

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.elementary import to_bytes
from wherry.backends.cpu.kernels.rows import row_stride
from wherry.backends.cpu.lang import F32, I8, I32, I64, U16, Index, Kernel, Pointer, Type, Value
from wherry.config import CacheFormat
from wherry.protocol.step import CACHE_BLOCK, PAGE_TOKENS, head_bytes
from wherry.units import ceil_div

SEGMENT = 256
# A span's record: its first row in the step, its length, its first index in the cache, the
# index at which its chunk ends, and those at which any block of its starts and ends.
SPAN_FIELDS = 6
# Query rows that one item works on, so that a segment is read from memory once for all of them.
_SPAN_ROWS = 48


@dataclass(frozen=True)
class Heads:
    """`count` heads of keys and values, each shared by `gqa_ratio` query heads.

    A method's `page` is the head's part of one, and `at` counts the numbers of a key or a value.
    """

    count: int
    size: int
    gqa_ratio: int
    format: CacheFormat
    latent: int = 0

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    @property
    def span_tokens(self) -> int:
        return max(1, _SPAN_ROWS * (2 if self.latent else 1) // self.gqa_ratio)

    @property
    def half_bytes(self) -> int:
        """One head's keys in one page, or its values."""
        return PAGE_TOKENS * head_bytes(self.size, self.format)

    @property
    def page_bytes(self) -> int:
        return self.half_bytes * (1 if self.latent else 2)

    @property
    def number(self) -> Type:
        return U16 if self.format == "f16" else I8

    def key(self, page: Pointer, slot: Value, at: Value) -> Pointer:
        return page + slot * self.number.size + at * (PAGE_TOKENS * self.number.size)

    def key_scale(self, page: Pointer, slot: Value, at: Value) -> Pointer:
        return page + PAGE_TOKENS * self.size + (at // CACHE_BLOCK * PAGE_TOKENS + slot) * 2

    def value(self, page: Pointer, slot: Value, at: Value) -> Pointer:
        return page + self.half_bytes + (slot * self.size + at) * self.number.size

    def value_scale(self, page: Pointer, slot: Value, at: Value) -> Pointer:
        place = slot * ceil_div(self.size, CACHE_BLOCK) + at // CACHE_BLOCK
        return page + self.half_bytes + PAGE_TOKENS * self.size + place * 2

    def floats(self, isa: Isa, numbers: Pointer, lanes: int, scale: Value | None) -> Value:
        stored = numbers.load(self.number[lanes])
        return isa.from_half(stored) if scale is None else stored.to(I32).to(F32) * scale


class Span(NamedTuple):
    """An item: one head, for a run of one sequence's tokens."""

    head: Value
    first_row: Value
    length: Value
    start: Value
    chunk_end: Value
    block_start: Value
    block_end: Value
    table: Pointer
    cache: Pointer
    page_stride: Value

    def page(self, number: Index) -> Pointer:
        """The head's part of the sequence's page with that number."""
        return self.cache + self.table.load(I32, number * 4).to(I64) * self.page_stride


class Spans:
    def __init__(self, k: Kernel, heads: Heads, cache: str) -> None:
        self._heads = heads
        self._spans, count, self._table_starts, self._tables, pages = k.pointers(
            "spans", "span_count", "table_starts", "tables", cache
        )
        offset, self._page_stride = k.integers("cache_offset", "page_stride")
        self._count, self._cache = count.load(I64), pages + offset

    def __getitem__(self, item: Value) -> Span:
        head, index = item // self._count, item % self._count
        record = self._spans + index * 4 * SPAN_FIELDS
        first_row, length, start, end, block_start, block_end = (
            record.load(I32, 4 * n).to(I64) for n in range(SPAN_FIELDS)
        )
        table = self._tables + self._table_starts.load(I32, index * 4).to(I64) * 4
        cache = self._cache + head * self._heads.page_bytes
        return Span(
            head,
            first_row,
            length,
            start,
            end,
            block_start,
            block_end,
            table,
            cache,
            self._page_stride,
        )


def store_kv(isa: Isa, heads: Heads) -> Kernel:
    """Writes the step's keys and values to their pages."""
    k = Kernel("store_kv")
    keys, values = k.pointers("keys", "values")
    spans = Spans(k, heads, "out")

    def narrowed(floats: Value, scale_place: Pointer) -> Value:
        if heads.format == "f16":
            return isa.to_half(floats)
        whole, scale = to_bytes(floats)
        scale_place.store(isa.to_half(scale))
        return whole.to(I8)

    for item in k.items():
        span = spans[item]
        for token in k.loop(0, span.length):
            index = span.start + token
            page, slot = span.page(index // PAGE_TOKENS), index % PAGE_TOKENS
            row = (span.first_row + token) * row_stride(heads.count * heads.size)
            for at, lanes in k.strips(heads.size, CACHE_BLOCK):
                place = row + (span.head * heads.size + at) * 4
                key = narrowed(keys.load(F32[lanes], place), heads.key_scale(page, slot, at))
                for lane in range(lanes):
                    heads.key(page, slot, at).store(
                        key[lane], lane * PAGE_TOKENS * heads.number.size
                    )
                if not heads.latent:
                    value, scale = values.load(F32[lanes], place), heads.value_scale(page, slot, at)
                    heads.value(page, slot, at).store(narrowed(value, scale))
    return k
