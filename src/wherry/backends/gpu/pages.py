"""Places the cache's pages in one block of a GPU's memory.

The groups share one budget, and a GPU cannot commit memory page by page. So each group's pages lie
packed in a region that grows and shrinks at its ends. The first region stays at the block's start.
The others give way, by moving a page from one end to the other. So a block can be resized.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from wherry.protocol.step import CacheGroup, Capacity, CopyPage, MovePage, PageEdit
from wherry.units import ceil_div

# Places count in these many bytes, so that 32 bits reach any GPU's end.
PAGE_UNIT = 256
_ABSENT = -1
_UP, _DOWN = 1, -1


class _Region:
    def __init__(self, page_units: int, most_pages: int, start: int) -> None:
        self.page_units = page_units
        self.start = self.end = start
        self.places = np.full(most_pages, _ABSENT if page_units else 0, np.int32)
        self._pages_at: dict[int, int] = {}

    def edge(self, side: int) -> int:
        return self.end if side == _UP else self.start

    def grow(self, side: int) -> int:
        """Gives the new place."""
        if side == _UP:
            self.end += self.page_units
        else:
            self.start -= self.page_units
        return self._outermost(side)

    def shrink(self, side: int) -> int:
        """Gives the page that lay there, which must be put elsewhere or forgotten."""
        page = self._pages_at.pop(self._outermost(side))
        if side == _UP:
            self.end -= self.page_units
        else:
            self.start += self.page_units
        return page

    def put(self, page: int, place: int) -> None:
        self.places[page], self._pages_at[place] = place, page

    def _outermost(self, side: int) -> int:
        return self.end - self.page_units if side == _UP else self.start


class PageAllocator:
    def __init__(
        self,
        groups: Sequence[CacheGroup],
        sizes: Sequence[int],
        capacity: Capacity,
        copy: Callable[[int, int, int], None],
    ) -> None:
        """`sizes` are the bytes that this GPU holds of each group's pages.

        `copy` takes a source, a target and a length, in units.
        """
        self._copy = copy
        self.page_units = [ceil_div(size, PAGE_UNIT) for size in sizes]
        self._pairs = pairs = list(zip(self.page_units, groups, strict=True))
        self.units = self._units_for(capacity.cache_bytes)
        self._regions = [
            _Region(n, group.pages_within(capacity), self.units * index // max(1, len(pairs) - 1))
            for index, (n, group) in enumerate(pairs)
        ]

    def resize(self, cache_bytes: int, reallocate: Callable[[int], bool]) -> bool:
        """`reallocate` tries to give the block that many units, and keeps what its start holds."""
        units = self._units_for(cache_bytes)
        if not self._clear(len(self._regions) - 1, _DOWN, units):
            raise ValueError("the cache has more pages than the budget holds")
        if is_done := units == self.units or reallocate(units):
            self.units = units
        return is_done

    def places(self, tables: Sequence[Sequence[int]]) -> list[NDArray[np.int32]]:
        """Gives the places of each group's pages. A page gets one when it is first named."""
        numbers = [np.array(pages, np.intp) for pages in tables]
        for group, pages in enumerate(numbers):
            for page in pages[self._regions[group].places[pages] == _ABSENT].tolist():
                self.place(group, page)
        # Only now, since a later group's new pages may have moved an earlier one's.
        return [region.places[pages] for region, pages in zip(self._regions, numbers, strict=True)]

    def place(self, group: int, page: int) -> int:
        region = self._regions[group]
        if region.places[page] == _ABSENT:
            side = next((side for side in (_UP, _DOWN) if self._make_room(group, side)), None)
            if side is None:
                raise ValueError("the step has more pages than the budget holds")
            region.put(page, region.grow(side))
        return int(region.places[page])

    def apply(self, edit: PageEdit) -> None:
        if not (region := self._regions[edit.group]).page_units:
            return
        if isinstance(edit, CopyPage):
            target = self.place(edit.group, edit.target)
            self._copy(self.place(edit.group, edit.source), target, region.page_units)
        elif isinstance(edit, MovePage):
            if (place := int(region.places[edit.page])) != _ABSENT:
                region.put(edit.target, place)
                region.places[edit.page] = _ABSENT
        elif (gap := int(region.places[edit.page])) != _ABSENT:
            is_last = 0 < edit.group == len(self._regions) - 1
            if (outermost := region.shrink(_DOWN if is_last else _UP)) != edit.page:
                self._move(region, outermost, gap)
            region.places[edit.page] = _ABSENT

    def _units_for(self, cache_bytes: int) -> int:
        most = max((cache_bytes * n // group.page_bytes for n, group in self._pairs), default=0)
        # A region moves by whole pages, and so may leave a gap of nearly one.
        return most + sum(self.page_units[1:])

    def _make_room(self, group: int, side: int) -> bool:
        """Tries to clear one page's room on that side of a group's region."""
        region = self._regions[group]
        return self._clear(group + side, side, region.edge(side) + side * region.page_units)

    def _clear(self, group: int, side: int, bound: int) -> bool:
        """Tries to push a group's region, and those beyond it, to that side of `bound`."""
        if not 0 <= group < len(self._regions):
            return 0 <= bound <= self.units
        region = self._regions[group]
        while side * (bound - region.edge(-side)) > 0:
            if region.start == region.end:
                if not self._clear(group + side, side, bound):
                    return False
                region.start = region.end = bound
            elif self._make_room(group, side):
                self._move(region, region.shrink(-side), region.grow(side))
            else:
                return False
        return True

    def _move(self, region: _Region, page: int, place: int) -> None:
        self._copy(int(region.places[page]), place, region.page_units)
        region.put(page, place)
