"""Gives sequences their pages, and publishes what they have computed to the prefix cache."""

import hashlib
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

from wherry.engine.pool import Page, PagePool
from wherry.engine.prefix import Hit, Span, first_page, longest_hit
from wherry.engine.sequence import Holding, Trail
from wherry.step import (
    PAGE_TOKENS,
    CacheGroup,
    CopyPage,
    FullHistory,
    Limits,
    PageTable,
    RecurrentState,
    SlidingWindow,
)
from wherry.units import ceil_div


class Cache:
    """A published page is never written again: a sequence that would add to one gets a copy."""

    def __init__(self, groups: Sequence[CacheGroup], limits: Limits) -> None:
        self.groups = groups
        self.pool = PagePool(groups, limits.cache_bytes)
        # By namespace. Callers are countless, so a root lasts only while something needs it.
        self.roots = WeakValueDictionary[tuple[str, bool], Span]()
        # What tells this model's pages from others' on disk.
        self.identity = ""
        # Told of each whole span that has got pages, and of the last one of a trail that ends.
        self.on_published: Callable[[Span], None] = lambda _: None
        self.on_released: Callable[[Span], None] = lambda _: None
        self._step_tokens = limits.step_tokens
        self._recurrent = {
            n for n, g in enumerate(groups) if isinstance(g.retention, RecurrentState)
        }

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent)

    def root_of(self, trail: Trail) -> Span:
        if (root := self.roots.get(trail.namespace)) is None:
            root = self.roots[trail.namespace] = Span()
            root.digest = hashlib.sha256(repr((self.identity, trail.namespace)).encode()).digest()
        return root

    def next_reusable(self, trail: Trail, after: int) -> int | None:
        """The first length beyond `after` at which others will be able to go on from the trail."""
        if self._recurrent:
            return min((at for at in self._checkpoints(trail) if at > after), default=None)
        return (after // PAGE_TOKENS + 1) * PAGE_TOKENS

    def find(self, trail: Trail) -> Hit:
        if trail.is_indivisible:
            return Hit(0, [])
        # A recurrent state fits only one who knows all that led to it, so it spells nothing out.
        whole_pages = trail.scope.is_shared and not self._recurrent
        # The last token is always computed, since its output is what the sequence is waiting for.
        return longest_hit(self.root_of(trail), self.groups, trail.tokens[:-1], whole_pages)

    def bytes_to_start(self, trail: Trail, hit: Hit) -> int:
        """How much more would be held by the time the sequence has no backlog."""
        shared = sum(
            self.groups[page.group].page_bytes
            for span in hit.spans[: hit.tokens // PAGE_TOKENS]
            for page in span.pages.values()
            if page.holders and isinstance(self.groups[page.group].retention, FullHistory)
        )
        return self._most_bytes(trail) - shared

    def bytes_to_finish(self, trail: Trail) -> int:
        """The same, for one that has started."""
        pairs = zip(self.groups, trail.holdings, strict=True)
        held = sum(len(holding.pages) * group.page_bytes for group, holding in pairs)
        return max(0, self._most_bytes(trail) - held)

    def attach(self, trail: Trail, hit: Hit) -> None:
        whole = hit.tokens // PAGE_TOKENS
        trail.computed, trail.holdings = hit.tokens, []
        _move_tip(trail, hit.spans[whole - 1] if whole else self.root_of(trail))
        for n, group in enumerate(self.groups):
            first = first_page(group.retention, hit.tokens)
            pages = [self.pool.hold(span.pages[n]) for span in hit.spans[first:]]
            trail.holdings.append(Holding(0 if n in self._recurrent else first, pages))
        for n, holding in enumerate(trail.holdings):
            if holding.pages and (n in self._recurrent or hit.tokens % PAGE_TOKENS):
                source = holding.pages[-1]
                holding.pages[-1] = self._copy(source)
                self.pool.release(source)

    def reserve(self, trail: Trail, count: int, guesses: int = 0) -> bool:
        """Take the pages for `count` more tokens and some guesses, if all of them can be had."""
        end, states = ceil_div(trail.computed + count + guesses, PAGE_TOKENS), 1 + bool(guesses)
        missing = [
            n
            for n, holding in enumerate(trail.holdings)
            for _ in range(
                (states if n in self._recurrent else end) - holding.first - len(holding.pages)
            )
        ]
        if sum(self.groups[n].page_bytes for n in missing) > self.pool.available_bytes:
            return False
        for n in missing:
            trail.holdings[n].pages.append(self.pool.take(n))
        return True

    def until_checkpoint(self, trail: Trail) -> int:
        """How far a step may take the sequence, so that its state can be saved where wanted."""
        ahead = (at for at in self._checkpoints(trail) if at > trail.computed)
        return min(min(ahead, default=len(trail.tokens)), len(trail.tokens)) - trail.computed

    def settle(self, trail: Trail, were_right: bool) -> None:
        """After guesses, keep the state that has taken all of them in, or the one that has none."""
        for pages in (trail.holdings[n].pages for n in self._recurrent):
            if len(pages) > 1:
                self.pool.release(pages.pop(0 if were_right else 1))

    def begin_trial(self, trail: Trail, guesses: int) -> bool:
        """Take the pages for guesses that are made one step at a time, on a copy of the state."""
        fresh = [n for n in self._recurrent if len(trail.holdings[n].pages) == 1]
        if not self.reserve(trail, 0, guesses):
            return False
        self.pool.edits += (
            CopyPage(n, *(p.number for p in trail.holdings[n].pages)) for n in fresh
        )
        return True

    def trial_tables(self, trail: Trail) -> list[PageTable]:
        tables = enumerate(self.tables(trail))
        return [PageTable(0, t.pages[1:]) if n in self._recurrent else t for n, t in tables]

    def commit(self, trail: Trail, count: int) -> None:
        """`count` more tokens have been computed and are accepted."""
        if trail.is_indivisible:
            return
        start, trail.computed = trail.computed, trail.computed + count
        for number in range(start // PAGE_TOKENS, trail.computed // PAGE_TOKENS):
            _move_tip(trail, span := self._publish(trail, number))
            self.on_published(span)
        if trail.computed in self._checkpoints(trail):
            self._save_state(trail)
        for group, holding in zip(self.groups, trail.holdings, strict=True):
            if isinstance(group.retention, SlidingWindow):
                while holding.first < group.retention.first_page(trail.computed):
                    self.pool.release(holding.pages.pop(0))
                    holding.first += 1

    def detach(self, trail: Trail) -> None:
        """Let go of the pages, which stay cached."""
        assert trail.tip
        self.on_released(last := trail.tip)
        if trail.computed:
            if trail.computed % PAGE_TOKENS:
                last = self._publish(trail, trail.computed // PAGE_TOKENS)
            for n in self._recurrent:
                last.offer(trail.holdings[n].pages[0])
        # Pages are evicted in the order of their release, and a prefix must outlast what follows.
        for holding in trail.holdings:
            for page in reversed(holding.pages):
                self.pool.release(page)
        _move_tip(trail, None)
        last.prune()
        trail.computed, trail.holdings = 0, []

    def tables(self, trail: Trail) -> list[PageTable]:
        return [PageTable(h.first, [page.number for page in h.pages]) for h in trail.holdings]

    def _publish(self, trail: Trail, number: int) -> Span:
        assert trail.tip
        start = number * PAGE_TOKENS
        span = trail.tip.child(trail.tokens[start : min(start + PAGE_TOKENS, trail.computed)])
        for n, holding in enumerate(trail.holdings):
            if n not in self._recurrent and number >= holding.first:
                # If another sequence got there first, its page serves both.
                own = holding.pages[number - holding.first]
                holding.pages[number - holding.first] = self.pool.hold(span.offer(own))
                self.pool.release(own)
        return span

    def _checkpoints(self, trail: Trail) -> set[int]:
        wanted = trail.checkpoints if self._recurrent else ()
        return {at // PAGE_TOKENS * PAGE_TOKENS for at in wanted}

    def _save_state(self, trail: Trail) -> None:
        assert trail.tip
        for n in self._recurrent - trail.tip.pages.keys():
            if self.groups[n].page_bytes <= self.pool.available_bytes:
                saved = self._copy(trail.holdings[n].pages[0])
                trail.tip.offer(saved)
                self.pool.release(saved)
                if trail.tip.parent:
                    self.on_published(trail.tip)

    def _copy(self, source: Page) -> Page:
        target = self.pool.take(source.group)
        self.pool.edits.append(CopyPage(source.group, source.number, target.number))
        return target

    def _most_bytes(self, trail: Trail) -> int:
        tokens = len(trail.tokens)
        return sum(g.most_pages(tokens, self._step_tokens) * g.page_bytes for g in self.groups)


def _move_tip(trail: Trail, span: Span | None) -> None:
    if trail.tip:
        trail.tip.tips -= 1
    if span:
        span.tips += 1
    trail.tip = span
