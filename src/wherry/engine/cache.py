"""Gives sequences their pages, and publishes what they have computed to the prefix cache."""

from collections import abc

from wherry.engine.pool import Page, PagePool
from wherry.engine.prefix import Hit, Span, first_page, longest_hit
from wherry.engine.sequence import Holding, Sequence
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

    def __init__(self, groups: abc.Sequence[CacheGroup], limits: Limits) -> None:
        self.groups = groups
        self.pool = PagePool(groups, limits.cache_bytes)
        self.root = Span()
        self._step_tokens = limits.step_tokens
        self._recurrent = {
            n for n, g in enumerate(groups) if isinstance(g.retention, RecurrentState)
        }

    def find(self, sequence: Sequence) -> Hit:
        if sequence.is_indivisible:
            return Hit(0, [])
        # The last token is always computed, since its output is what the sequence is waiting for.
        return longest_hit(self.root, self.groups, sequence.tokens[:-1])

    def bytes_to_start(self, sequence: Sequence, hit: Hit) -> int:
        """How much more would be held by the time the sequence has no backlog."""
        shared = sum(
            self.groups[page.group].page_bytes
            for span in hit.spans[: hit.tokens // PAGE_TOKENS]
            for page in span.pages.values()
            if page.holders and isinstance(self.groups[page.group].retention, FullHistory)
        )
        return self._most_bytes(sequence) - shared

    def bytes_to_finish(self, sequence: Sequence) -> int:
        """The same, for one that has started."""
        pairs = zip(self.groups, sequence.holdings, strict=True)
        held = sum(len(holding.pages) * group.page_bytes for group, holding in pairs)
        return max(0, self._most_bytes(sequence) - held)

    def attach(self, sequence: Sequence, hit: Hit) -> None:
        whole = hit.tokens // PAGE_TOKENS
        sequence.computed, sequence.holdings = hit.tokens, []
        _move_tip(sequence, hit.spans[whole - 1] if whole else self.root)
        for n, group in enumerate(self.groups):
            first = first_page(group.retention, hit.tokens)
            pages = [self.pool.hold(span.pages[n]) for span in hit.spans[first:]]
            sequence.holdings.append(Holding(0 if n in self._recurrent else first, pages))
        for n, holding in enumerate(sequence.holdings):
            if holding.pages and (n in self._recurrent or hit.tokens % PAGE_TOKENS):
                source = holding.pages[-1]
                holding.pages[-1] = self._copy(source)
                self.pool.release(source)

    def reserve(self, sequence: Sequence, count: int) -> bool:
        """Take the pages for `count` more tokens, if all of them can be had."""
        end = ceil_div(sequence.computed + count, PAGE_TOKENS)
        missing = [
            n
            for n, holding in enumerate(sequence.holdings)
            for _ in range(
                (1 if n in self._recurrent else end) - holding.first - len(holding.pages)
            )
        ]
        if sum(self.groups[n].page_bytes for n in missing) > self.pool.available_bytes:
            return False
        for n in missing:
            sequence.holdings[n].pages.append(self.pool.take(n))
        return True

    def until_checkpoint(self, sequence: Sequence) -> int:
        """How far a step may take the sequence, so that its state can be saved where wanted."""
        ahead = (at for at in self._checkpoints(sequence) if at > sequence.computed)
        return (
            min(min(ahead, default=len(sequence.tokens)), len(sequence.tokens)) - sequence.computed
        )

    def commit(self, sequence: Sequence, count: int) -> None:
        """`count` more tokens have been computed and are accepted."""
        if sequence.is_indivisible:
            return
        start, sequence.computed = sequence.computed, sequence.computed + count
        for number in range(start // PAGE_TOKENS, sequence.computed // PAGE_TOKENS):
            _move_tip(sequence, self._publish(sequence, number))
        if sequence.computed in self._checkpoints(sequence):
            self._save_state(sequence)
        for group, holding in zip(self.groups, sequence.holdings, strict=True):
            if isinstance(group.retention, SlidingWindow):
                while holding.first < group.retention.first_page(sequence.computed):
                    self.pool.release(holding.pages.pop(0))
                    holding.first += 1

    def detach(self, sequence: Sequence) -> None:
        """Let go of the pages, which stay cached."""
        assert sequence.tip
        last = sequence.tip
        if sequence.computed:
            if sequence.computed % PAGE_TOKENS:
                last = self._publish(sequence, sequence.computed // PAGE_TOKENS)
            for n in self._recurrent:
                last.offer(sequence.holdings[n].pages[0])
        # Pages are evicted in the order of their release, and a prefix must outlast what follows.
        for holding in sequence.holdings:
            for page in reversed(holding.pages):
                self.pool.release(page)
        _move_tip(sequence, None)
        last.prune()
        sequence.computed, sequence.holdings = 0, []

    def tables(self, sequence: Sequence) -> list[PageTable]:
        return [PageTable(h.first, [page.number for page in h.pages]) for h in sequence.holdings]

    def _publish(self, sequence: Sequence, number: int) -> Span:
        assert sequence.tip
        start = number * PAGE_TOKENS
        span = sequence.tip.child(
            sequence.tokens[start : min(start + PAGE_TOKENS, sequence.computed)]
        )
        for n, holding in enumerate(sequence.holdings):
            if n not in self._recurrent and number >= holding.first:
                # If another sequence got there first, its page serves both.
                own = holding.pages[number - holding.first]
                holding.pages[number - holding.first] = self.pool.hold(span.offer(own))
                self.pool.release(own)
        return span

    def _checkpoints(self, sequence: Sequence) -> set[int]:
        wanted = sequence.checkpoints if self._recurrent else ()
        return {at // PAGE_TOKENS * PAGE_TOKENS for at in wanted}

    def _save_state(self, sequence: Sequence) -> None:
        assert sequence.tip
        for n in self._recurrent - sequence.tip.pages.keys():
            if self.groups[n].page_bytes <= self.pool.available_bytes:
                saved = self._copy(sequence.holdings[n].pages[0])
                sequence.tip.offer(saved)
                self.pool.release(saved)

    def _copy(self, source: Page) -> Page:
        target = self.pool.take(source.group)
        self.pool.edits.append(CopyPage(source.group, source.number, target.number))
        return target

    def _most_bytes(self, sequence: Sequence) -> int:
        tokens = len(sequence.tokens)
        return sum(g.most_pages(tokens, self._step_tokens) * g.page_bytes for g in self.groups)


def _move_tip(sequence: Sequence, span: Span | None) -> None:
    if sequence.tip:
        sequence.tip.tips -= 1
    if span:
        span.tips += 1
    sequence.tip = span
