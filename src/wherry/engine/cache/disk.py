"""Copies the prefix cache's pages to disk as they are made, and brings them back for a prompt.

A page's name is a hash of the model, its numerics, the namespace, and all tokens up to its end.
"""

import hashlib
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, starmap

from wherry.engine.cache.manager import KVCacheManager
from wherry.engine.cache.pool import Page
from wherry.engine.cache.prefix import PrefixNode, first_page
from wherry.engine.cache.sequence import CachedSequence
from wherry.protocol.step import PAGE_TOKENS, Backend
from wherry.system.disk_cache import DiskCache

# Copies that wait in memory for the disk. Beyond this, pages wait in the cache instead.
_WAITING_BYTES = 128 << 20
_READERS = 4


class PageFileStore:
    """One model's pages in the folder that every runner shares."""

    def __init__(self, files: DiskCache, identity: str) -> None:
        """`identity` tells this model's pages from those of others."""
        self.identity, self.max_bytes, self._files = identity, files.max_bytes, files

    def has(self, digest: bytes, group: int) -> bool:
        return _name(digest, group) in self._files

    def get(self, digest: bytes, group: int) -> memoryview | None:
        return self._files.get(_name(digest, group))

    def put(self, digest: bytes, group: int, data: bytes) -> None:
        self._files.put(_name(digest, group), data)

    def touch(self, pages: list[tuple[bytes, int]]) -> None:
        self._files.touch(starmap(_name, pages))


class DiskPrefixCache:
    """The prefix cache's copy on disk. Its methods are called on the engine's thread."""

    def __init__(self, store: PageFileStore, backend: Backend, cache: KVCacheManager) -> None:
        self._store, self._backend, self._cache = store, backend, cache
        cache.identity = store.identity
        cache.on_published, cache.on_released = self._note, self._keep
        self._unsaved: deque[PrefixNode] = deque()
        self._writes: deque[tuple[Future[None], int]] = deque()
        self._writer = ThreadPoolExecutor(1, "wherry-disk-cache")
        page_bytes = sum(group.page_bytes for group in cache.groups)
        # A longer prefix would push its own start off the disk.
        self._most_depth = int(0.9 * store.max_bytes) // page_bytes

    @property
    def is_behind(self) -> bool:
        return bool(self._unsaved)

    def save(self, may_wait: bool) -> None:
        """Saves as many pages as the disk can take now, or with `may_wait` at least one."""
        if may_wait:
            self._backend.edit(self._cache.pool.take_edits())
            if self._writes:
                self._writes[0][0].result()
        while self._writes and self._writes[0][0].done():
            self._writes.popleft()
        waiting = sum(size for _, size in self._writes)
        # Until the edits are made, a page may not hold what it should.
        while self._unsaved and waiting < _WAITING_BYTES and not self._cache.pool.edits:
            node = self._unsaved.popleft()
            for group, page in node.pages.items():
                if not self._store.has(node.digest, group):
                    data = self._backend.read_page(group, page.number)
                    self._writes.append(
                        (self._writer.submit(self._store.put, node.digest, group, data), len(data))
                    )
                    waiting += len(data)

    def close(self) -> None:
        while self.is_behind:
            self.save(may_wait=True)
        self._writer.shutdown()

    def restore(self, sequence: CachedSequence, room: int) -> None:
        """Caches the longest prefix that the disk has, using no more than `room` bytes."""
        cache, keys = self._cache, sequence.input.keys[:-1]
        runs = [
            keys[at - PAGE_TOKENS : at] for at in range(PAGE_TOKENS, len(keys) + 1, PAGE_TOKENS)
        ]
        digests = list(accumulate(runs, _chained, initial=cache.root_of(sequence).digest))[1:]
        known = cache.find(sequence).tokens // PAGE_TOKENS
        if not (depth := self._deepest(digests, known, room)):
            return
        nodes = list(accumulate(runs[:depth], PrefixNode.child, initial=cache.root_of(sequence)))[
            1:
        ]
        for node, digest, level in zip(nodes, digests, range(1, depth + 1), strict=False):
            node.digest, node.depth = digest, level
        # Making room must not take this path apart.
        nodes[-1].open_sequences += 1
        needed = [(nodes[index], group) for index, group in self._needed(depth)]
        held = [cache.pool.hold(node.pages[n]) for node, n in needed if n in node.pages]
        held += self._read([(node, n) for node, n in needed if n not in node.pages])
        for page in reversed(held):
            cache.pool.release(page)
        nodes[-1].open_sequences -= 1
        nodes[-1].prune()

    def _deepest(self, digests: list[bytes], known: int, room: int) -> int:
        groups = self._cache.groups
        # For each group and depth: how many pages in a row, up to there, can be had.
        streaks = [
            list(
                accumulate(
                    (self._store.has(digest, n) for digest in digests),
                    lambda streak, is_there: streak + 1 if is_there else 0,
                    initial=0,
                )
            )
            for n in range(len(groups))
        ]
        for depth in range(len(digests), known, -1):
            counts = [depth - first_page(g.kind, depth * PAGE_TOKENS) for g in groups]
            size = sum(count * g.page_bytes for count, g in zip(counts, groups, strict=True))
            if size <= room and all(s[depth] >= n for s, n in zip(streaks, counts, strict=True)):
                return depth
        return 0

    def _needed(self, depth: int) -> Iterator[tuple[int, int]]:
        firsts = [first_page(g.kind, depth * PAGE_TOKENS) for g in self._cache.groups]
        return ((at, n) for at in range(depth) for n, first in enumerate(firsts) if at >= first)

    def _read(self, wanted: list[tuple[PrefixNode, int]]) -> Iterator[Page]:
        pool = self._cache.pool
        nodes, pages = [node for node, _ in wanted], [pool.take(group) for _, group in wanted]
        self._backend.edit(pool.take_edits())
        with ThreadPoolExecutor(_READERS) as readers:
            filled = list(readers.map(self._fill, nodes, pages))
        for node, page, is_filled in zip(nodes, pages, filled, strict=True):
            if is_filled:
                yield node.offer(page)
            else:
                pool.release(page)

    def _fill(self, node: PrefixNode, page: Page) -> bool:
        """Reads a page on a reader's thread, since its first touch can cost more than the read."""
        if (data := self._store.get(node.digest, page.group)) is not None:
            self._backend.write_page(page.group, page.number, data)
        return data is not None

    def _note(self, node: PrefixNode) -> None:
        assert node.parent
        node.digest, node.depth = _chained(node.parent.digest, node.keys), node.parent.depth + 1
        if node.depth <= self._most_depth:
            self._unsaved.append(node)

    def _keep(self, last_node: PrefixNode) -> None:
        """Marks a sequence's files as used, so that a prefix outlasts what follows it."""
        pages, node = [], last_node
        while node.parent:
            pages += [(node.digest, group) for group in range(len(self._cache.groups))]
            node = node.parent
        self._writer.submit(self._store.touch, pages)


def _chained(before: bytes, keys: Sequence[int]) -> bytes:
    return hashlib.sha256(before + array("q", keys).tobytes()).digest()


def _name(digest: bytes, group: int) -> str:
    return f"{digest.hex()}-{group}"
