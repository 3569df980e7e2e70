"""Gives sequences their pages, and publishes what they have computed to the prefix cache."""

import hashlib
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

from wherry.engine.cache.pool import Page, PagePool
from wherry.engine.cache.prefix import Hit, PrefixNode, first_page, longest_hit, matching_path
from wherry.engine.cache.sequence import BlockTable, CachedSequence
from wherry.protocol.step import (
    PAGE_TOKENS,
    CacheGroup,
    Capacity,
    CopyPage,
    FullHistory,
    PageTable,
    RecurrentState,
    SlidingWindow,
    cache_bytes_for,
)
from wherry.units import ceil_div


class KVCacheManager:
    """A published page is never written again: a sequence that would add to one gets a copy."""

    def __init__(self, groups: Sequence[CacheGroup], capacity: Capacity) -> None:
        self.groups = groups
        self.pool = PagePool(groups, capacity.cache_bytes)
        # By namespace. Callers are countless, so a root lasts only while something needs it.
        self.roots = WeakValueDictionary[tuple[str, bool, str], PrefixNode]()
        # What tells this model's pages from others' on disk.
        self.identity = ""
        # Told of each whole node that has got pages, and of the last one of a sequence that ends.
        self.on_published: Callable[[PrefixNode], None] = lambda _: None
        self.on_released: Callable[[PrefixNode], None] = lambda _: None
        self._step_tokens = capacity.step_tokens
        self._recurrent = {n for n, g in enumerate(groups) if isinstance(g.kind, RecurrentState)}

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent)

    def root_of(self, sequence: CachedSequence) -> PrefixNode:
        if (root := self.roots.get(sequence.namespace)) is None:
            root = self.roots[sequence.namespace] = PrefixNode()
            root.digest = hashlib.sha256(
                repr((self.identity, sequence.namespace)).encode()
            ).digest()
        return root

    def next_reusable(self, sequence: CachedSequence, after: int) -> int | None:
        """The first length beyond `after` from which others will be able to go on."""
        if self._recurrent:
            return min((at for at in self._checkpoints(sequence) if at > after), default=None)
        return (after // PAGE_TOKENS + 1) * PAGE_TOKENS

    def find(self, sequence: CachedSequence) -> Hit:
        if sequence.needs_single_chunk:
            return Hit(0, [])
        root, keys = self.root_of(sequence), sequence.input.keys[:-1]
        if scores := sequence.open_scores:
            scores.take(matching_path(root, self.groups, keys)[1:])
            # The first token that lacks a score needs the output of the one before it.
            return longest_hit(root, self.groups, keys[: scores.count - 1], whole_pages=False)
        # A recurrent state fits only one who knows all that led to it, so it spells nothing out.
        whole_pages = sequence.input.scope.is_shared and not self._recurrent
        # The last token is always computed, since its output is what the sequence is waiting for.
        return longest_hit(root, self.groups, keys, whole_pages)

    def most_bytes(self, sequence: CachedSequence) -> int:
        """The most bytes that a sequence holds until it has no backlog."""
        return cache_bytes_for(self.groups, len(sequence.tokens), self._step_tokens)

    def bytes_to_start(self, sequence: CachedSequence, hit: Hit) -> int:
        """The further bytes that would be held by the time the sequence has no backlog."""
        shared = sum(
            self.groups[page.group].page_bytes
            for node in hit.nodes[: hit.tokens // PAGE_TOKENS]
            for page in node.pages.values()
            if page.holders and isinstance(self.groups[page.group].kind, FullHistory)
        )
        return self.most_bytes(sequence) - shared

    def bytes_to_finish(self, sequence: CachedSequence) -> int:
        """The further bytes that a sequence which has started needs to clear its backlog."""
        pairs = zip(self.groups, sequence.block_tables, strict=True)
        held = sum(len(table.pages) * group.page_bytes for group, table in pairs)
        return max(0, self.most_bytes(sequence) - held)

    def attach(self, sequence: CachedSequence, hit: Hit) -> None:
        whole = hit.tokens // PAGE_TOKENS
        sequence.computed, sequence.block_tables = hit.tokens, []
        _move_last_node(sequence, hit.nodes[whole - 1] if whole else self.root_of(sequence))
        for n, group in enumerate(self.groups):
            first = first_page(group.kind, hit.tokens)
            pages = [self.pool.hold(node.pages[n]) for node in hit.nodes[first:]]
            sequence.block_tables.append(BlockTable(0 if n in self._recurrent else first, pages))
        for n, table in enumerate(sequence.block_tables):
            if table.pages and (n in self._recurrent or hit.tokens % PAGE_TOKENS):
                source = table.pages[-1]
                table.pages[-1] = self._copy(source)
                self.pool.release(source)

    def reserve(self, sequence: CachedSequence, count: int, drafts: int = 0) -> bool:
        """Takes the pages for `count` more tokens and some drafts, if all of them can be had."""
        end, states = ceil_div(sequence.computed + count + drafts, PAGE_TOKENS), 1 + bool(drafts)
        missing = [
            n
            for n, table in enumerate(sequence.block_tables)
            for _ in range(
                (states if n in self._recurrent else end) - table.first - len(table.pages)
            )
        ]
        if sum(self.groups[n].page_bytes for n in missing) > self.pool.available_bytes:
            return False
        for n in missing:
            sequence.block_tables[n].pages.append(self.pool.take(n))
        return True

    def until_checkpoint(self, sequence: CachedSequence) -> int:
        """The most tokens that a step may take, so that the state can be saved where wanted."""
        ahead = (at for at in self._checkpoints(sequence) if at > sequence.computed)
        return (
            min(min(ahead, default=len(sequence.tokens)), len(sequence.tokens)) - sequence.computed
        )

    def resolve_drafts(self, sequence: CachedSequence, all_accepted: bool) -> None:
        """Keeps the recurrent state that has all of the draft tokens, or the one with none."""
        for pages in (sequence.block_tables[n].pages for n in self._recurrent):
            if len(pages) > 1:
                self.pool.release(pages.pop(0 if all_accepted else 1))

    def reserve_drafts(self, sequence: CachedSequence, drafts: int) -> bool:
        """Takes the pages for draft tokens that are made one at a time, on a copy of the state."""
        fresh = [n for n in self._recurrent if len(sequence.block_tables[n].pages) == 1]
        if not self.reserve(sequence, 0, drafts):
            return False
        self.pool.edits += (
            CopyPage(n, *(p.number for p in sequence.block_tables[n].pages)) for n in fresh
        )
        return True

    def draft_tables(self, sequence: CachedSequence) -> list[PageTable]:
        tables = enumerate(self.tables(sequence))
        return [PageTable(0, t.pages[1:]) if n in self._recurrent else t for n, t in tables]

    def commit(self, sequence: CachedSequence, count: int) -> None:
        """`count` more tokens have been computed and are accepted."""
        if sequence.needs_single_chunk:
            return
        start, sequence.computed = sequence.computed, sequence.computed + count
        for number in range(start // PAGE_TOKENS, sequence.computed // PAGE_TOKENS):
            _move_last_node(sequence, node := self._publish(sequence, number))
            self.on_published(node)
        if sequence.computed in self._checkpoints(sequence):
            self._save_state(sequence)
        for group, table in zip(self.groups, sequence.block_tables, strict=True):
            if isinstance(group.kind, SlidingWindow):
                while table.first < group.kind.first_page(sequence.computed):
                    self.pool.release(table.pages.pop(0))
                    table.first += 1

    def detach(self, sequence: CachedSequence) -> None:
        """Releases the sequence's pages, which stay cached."""
        assert sequence.last_node
        self.on_released(last := sequence.last_node)
        if sequence.computed:
            if sequence.computed % PAGE_TOKENS:
                last = self._publish(sequence, sequence.computed // PAGE_TOKENS)
            for n in self._recurrent:
                last.offer(sequence.block_tables[n].pages[0])
        # Pages are evicted in the order of their release, and a prefix must outlast what follows.
        for table in sequence.block_tables:
            for page in reversed(table.pages):
                self.pool.release(page)
        _move_last_node(sequence, None)
        last.prune()
        sequence.computed, sequence.block_tables = 0, []

    def tables(self, sequence: CachedSequence) -> list[PageTable]:
        return [
            PageTable(h.first, [page.number for page in h.pages]) for h in sequence.block_tables
        ]

    def _publish(self, sequence: CachedSequence, number: int) -> PrefixNode:
        assert sequence.last_node
        start = number * PAGE_TOKENS
        node = sequence.last_node.child(
            sequence.input.keys[start : min(start + PAGE_TOKENS, sequence.computed)]
        )
        for n, table in enumerate(sequence.block_tables):
            if n not in self._recurrent and number >= table.first:
                # If another sequence got there first, its page serves both.
                own = table.pages[number - table.first]
                table.pages[number - table.first] = self.pool.hold(node.offer(own))
                self.pool.release(own)
        return node

    def _checkpoints(self, sequence: CachedSequence) -> set[int]:
        wanted = sequence.checkpoints if self._recurrent else ()
        return {at // PAGE_TOKENS * PAGE_TOKENS for at in wanted}

    def _save_state(self, sequence: CachedSequence) -> None:
        assert sequence.last_node
        for n in self._recurrent - sequence.last_node.pages.keys():
            if self.groups[n].page_bytes <= self.pool.available_bytes:
                saved = self._copy(sequence.block_tables[n].pages[0])
                sequence.last_node.offer(saved)
                self.pool.release(saved)
                if sequence.last_node.parent:
                    self.on_published(sequence.last_node)

    def _copy(self, source: Page) -> Page:
        target = self.pool.take(source.group)
        self.pool.edits.append(CopyPage(source.group, source.number, target.number))
        return target


def _move_last_node(sequence: CachedSequence, node: PrefixNode | None) -> None:
    if sequence.last_node:
        sequence.last_node.open_sequences -= 1
    if node:
        node.open_sequences += 1
    sequence.last_node = node
