"""Copies the prefix cache's pages to a shelf as they are made, and brings them back for a prompt.

A page's name is a hash of the model, its numerics, the namespace, and all tokens up to its end.
"""

import hashlib
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

from wherry.engine.cache import Cache
from wherry.engine.pool import Page
from wherry.engine.prefix import Span, first_page
from wherry.engine.sequence import Trail
from wherry.engine.shelf import Shelf
from wherry.step import PAGE_TOKENS, Backend

# Copies that wait in memory for the disk. Beyond this, pages wait in the cache instead.
_WAITING_BYTES = 128 << 20
_READERS = 4


class Archive:
    """Its methods are called on the engine's thread, between steps."""

    def __init__(self, shelf: Shelf, identity: str, backend: Backend, cache: Cache) -> None:
        self._shelf, self._backend, self._cache = shelf, backend, cache
        cache.identity = identity
        cache.on_published, cache.on_released = self._note, self._keep
        self._unsaved: deque[Span] = deque()
        self._writes: deque[tuple[Future[None], int]] = deque()
        self._writer = ThreadPoolExecutor(1, "wherry-archive")
        page_bytes = sum(group.page_bytes for group in cache.groups)
        # A longer prefix would push its own start off the shelf.
        self._most_depth = int(0.9 * shelf.budget) // page_bytes

    @property
    def is_behind(self) -> bool:
        return bool(self._unsaved)

    def save(self, may_wait: bool) -> None:
        """As many pages as the disk can take now, or with `may_wait` at least one."""
        if may_wait:
            self._backend.edit(self._cache.pool.take_edits())
            if self._writes:
                self._writes[0][0].result()
        while self._writes and self._writes[0][0].done():
            self._writes.popleft()
        waiting = sum(size for _, size in self._writes)
        # Until the edits are made, a page may not hold what it should.
        while self._unsaved and waiting < _WAITING_BYTES and not self._cache.pool.edits:
            span = self._unsaved.popleft()
            for group, page in span.pages.items():
                if (name := _name(span.digest, group)) not in self._shelf:
                    data = self._backend.read_page(group, page.number)
                    self._writes.append(
                        (self._writer.submit(self._shelf.put, name, data), len(data))
                    )
                    waiting += len(data)

    def close(self) -> None:
        while self.is_behind:
            self.save(may_wait=True)
        self._writer.shutdown()

    def restore(self, trail: Trail, room: int) -> None:
        """Cache the longest prefix that the shelf has, using no more than `room` bytes."""
        cache, tokens = self._cache, trail.tokens[:-1]
        runs = [
            tokens[at - PAGE_TOKENS : at] for at in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS)
        ]
        digests = list(accumulate(runs, _chained, initial=cache.root_of(trail).digest))[1:]
        known = cache.find(trail).tokens // PAGE_TOKENS
        if not (depth := self._deepest(digests, known, room)):
            return
        spans = list(accumulate(runs[:depth], Span.child, initial=cache.root_of(trail)))[1:]
        for span, digest, level in zip(spans, digests, range(1, depth + 1), strict=False):
            span.digest, span.depth = digest, level
        # Making room must not take this path apart.
        spans[-1].tips += 1
        needed = [(spans[index], group) for index, group in self._needed(depth)]
        held = [cache.pool.hold(span.pages[n]) for span, n in needed if n in span.pages]
        held += self._read([(span, n) for span, n in needed if n not in span.pages])
        for page in reversed(held):
            cache.pool.release(page)
        spans[-1].tips -= 1
        spans[-1].prune()

    def _deepest(self, digests: list[bytes], known: int, room: int) -> int:
        groups = self._cache.groups
        # For each group and depth: how many pages in a row, up to there, can be had.
        streaks = [
            list(
                accumulate(
                    (_name(digest, n) in self._shelf for digest in digests),
                    lambda streak, is_there: streak + 1 if is_there else 0,
                    initial=0,
                )
            )
            for n in range(len(groups))
        ]
        for depth in range(len(digests), known, -1):
            counts = [depth - first_page(g.retention, depth * PAGE_TOKENS) for g in groups]
            size = sum(count * g.page_bytes for count, g in zip(counts, groups, strict=True))
            if size <= room and all(s[depth] >= n for s, n in zip(streaks, counts, strict=True)):
                return depth
        return 0

    def _needed(self, depth: int) -> Iterator[tuple[int, int]]:
        firsts = [first_page(g.retention, depth * PAGE_TOKENS) for g in self._cache.groups]
        return ((at, n) for at in range(depth) for n, first in enumerate(firsts) if at >= first)

    def _read(self, wanted: list[tuple[Span, int]]) -> Iterator[Page]:
        pool = self._cache.pool
        spans, pages = [span for span, _ in wanted], [pool.take(group) for _, group in wanted]
        self._backend.edit(pool.take_edits())
        with ThreadPoolExecutor(_READERS) as readers:
            filled = list(readers.map(self._fill, spans, pages))
        for span, page, is_filled in zip(spans, pages, filled, strict=True):
            if is_filled:
                yield span.offer(page)
            else:
                pool.release(page)

    def _fill(self, span: Span, page: Page) -> bool:
        """On a reader's thread, since the first touch of a page can cost more than reading it."""
        if (data := self._shelf.get(_name(span.digest, page.group))) is not None:
            self._backend.write_page(page.group, page.number, data)
        return data is not None

    def _note(self, span: Span) -> None:
        assert span.parent
        span.digest, span.depth = _chained(span.parent.digest, span.tokens), span.parent.depth + 1
        if span.depth <= self._most_depth:
            self._unsaved.append(span)

    def _keep(self, tip: Span) -> None:
        """A prefix must outlast what follows it."""
        names, span = [], tip
        while span.parent:
            names += [_name(span.digest, group) for group in range(len(self._cache.groups))]
            span = span.parent
        self._writer.submit(self._shelf.touch, names)


def _chained(before: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(before + array("I", tokens).tobytes()).digest()


def _name(digest: bytes, group: int) -> str:
    return f"{digest.hex()}-{group}"
