"""The cache's pages, in one block of a GPU's memory.

The groups share one budget, and a GPU cannot commit memory page by page. So the first group grows
from the block's start and the second from its end, and each stays packed: when a page is
discarded, the group's last one moves into the gap.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from wherry.backends.cuda.heads import PAGE_UNIT
from wherry.protocol.step import CacheGroup, Capacity, CopyPage, PageEdit
from wherry.units import ceil_div

_ABSENT = -1


class Arena:
    def __init__(
        self,
        groups: Sequence[CacheGroup],
        sizes: Sequence[int],
        capacity: Capacity,
        device: torch.device,
    ) -> None:
        """`sizes` are the bytes that this GPU holds of each group's pages."""
        assert len(groups) <= 2, "no family keeps its caches by more than two rules"
        self._units = [ceil_div(size, PAGE_UNIT) for size in sizes]
        pairs = list(zip(self._units, groups, strict=True))
        self._end = max((capacity.cache_bytes * n // g.page_bytes for n, g in pairs), default=0)
        self.memory = torch.empty(self._end * PAGE_UNIT, dtype=torch.int8, device=device)
        # For each group: every page's rank, and the page at every rank.
        self._ranks = [np.full(group.pages_within(capacity), _ABSENT, np.int32) for group in groups]
        self._pages: list[list[int]] = [[] for _ in groups]

    def places(self, group: int, pages: Sequence[int]) -> NDArray[np.int32]:
        """In units of `PAGE_UNIT`. A page gets its place when it is first named."""
        numbers, ranks, order = np.array(pages, np.intp), self._ranks[group], self._pages[group]
        for page in dict.fromkeys(numbers[ranks[numbers] == _ABSENT].tolist()):
            ranks[page] = len(order)
            order.append(page)
        taken = sum(len(o) * units for o, units in zip(self._pages, self._units, strict=True))
        if taken > self._end:
            raise ValueError("the step has more pages than the budget holds")
        places = ranks[numbers] * np.int32(self._units[group])
        return np.int32(self._end - self._units[group]) - places if group else places

    def page_bytes(self, group: int) -> int:
        return self._units[group] * PAGE_UNIT

    def page(self, group: int, page: int) -> torch.Tensor:
        start = int(self.places(group, [page])[0]) * PAGE_UNIT
        return self.memory[start : start + self.page_bytes(group)]

    def apply(self, edit: PageEdit) -> None:
        group, ranks, order = edit.group, self._ranks[edit.group], self._pages[edit.group]
        if isinstance(edit, CopyPage):
            self.page(group, edit.target).copy_(self.page(group, edit.source))
        elif (rank := ranks[edit.page]) != _ABSENT:
            if (last := order[-1]) != edit.page:
                self.page(group, edit.page).copy_(self.page(group, last))
            order[rank], ranks[last], ranks[edit.page] = last, rank, _ABSENT
            order.pop()
