"""The pages of every cache group, under one budget of bytes."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from wherry.protocol.step import CacheGroup, DiscardPage, MovePage, PageEdit


@dataclass(eq=False, slots=True)
class Page:
    group: int
    number: int
    holders: int = 0
    # Set while the prefix cache lists the page: takes it off that list.
    unlist: Callable[[], None] | None = None


class PagePool:
    """A page is held by sequences, cached for later ones, or free. All three take memory."""

    def __init__(self, groups: Sequence[CacheGroup], budget: int) -> None:
        self.budget = budget
        self.held_bytes = 0
        self.committed_bytes = 0
        # What the back end must do to pages before its next step.
        self.edits: list[PageEdit] = []
        # The least recently used comes first.
        self.cached: OrderedDict[Page, None] = OrderedDict()
        self.free: list[list[Page]] = [[] for _ in groups]
        self._sizes = [group.page_bytes for group in groups]
        self._discarded: list[list[Page]] = [[] for _ in groups]
        # By number.
        self._made: list[list[Page]] = [[] for _ in groups]

    @property
    def available_bytes(self) -> int:
        return self.budget - self.held_bytes

    def take(self, group: int) -> Page:
        """A page to write to. The caller has checked `available_bytes`."""
        size = self._sizes[group]
        assert size <= self.available_bytes
        while not self.free[group]:
            if self.committed_bytes + size <= self.budget:
                self.free[group].append(self._commit(group))
            else:
                self._give_way()
        return self.hold(self.free[group].pop())

    def resize(self, budget: int) -> None:
        """Sets a budget that the held pages fit. Pages may get other numbers."""
        assert budget >= self.held_bytes
        self.budget = budget
        if self.committed_bytes > budget:
            while self.committed_bytes > budget:
                self._give_way()
            for group in range(len(self._sizes)):
                self._compact(group)

    def discard_all(self) -> list[PageEdit]:
        return [DiscardPage(page.group, page.number) for pages in self._made for page in pages]

    def take_edits(self) -> list[PageEdit]:
        edits, self.edits = self.edits, []
        return edits

    def hold(self, page: Page) -> Page:
        if not page.holders:
            self.cached.pop(page, None)
            self.held_bytes += self._sizes[page.group]
        page.holders += 1
        return page

    def release(self, page: Page) -> None:
        page.holders -= 1
        if not page.holders:
            self.held_bytes -= self._sizes[page.group]
            if page.unlist:
                self.cached[page] = None
            else:
                self.free[page.group].append(page)

    def _commit(self, group: int) -> Page:
        self.committed_bytes += self._sizes[group]
        if self._discarded[group]:
            return self._discarded[group].pop()
        self._made[group].append(Page(group, len(self._made[group])))
        return self._made[group][-1]

    def _give_way(self) -> None:
        if spare := next((pages for pages in self.free if pages), None):
            self._discard(spare.pop())
        else:
            self._evict()

    def _compact(self, group: int) -> None:
        """Moves the last pages into the gaps, since a system frees no part of a huge page."""
        made, gaps = self._made[group], {page.number for page in self._discarded[group]}
        count = len(made) - len(gaps)
        lasts = [page for page in made[count:] if page.number not in gaps]
        for page, gap in zip(lasts, sorted(gaps), strict=False):
            self.edits.append(MovePage(group, page.number, gap))
            made[gap], page.number = page, gap
        del made[count:]
        self._discarded[group].clear()

    def _discard(self, page: Page) -> None:
        self.committed_bytes -= self._sizes[page.group]
        self._discarded[page.group].append(page)
        self.edits.append(DiscardPage(page.group, page.number))

    def _evict(self) -> None:
        page, _ = self.cached.popitem(last=False)
        assert page.unlist
        page.unlist()
        page.unlist = None
        self.free[page.group].append(page)
