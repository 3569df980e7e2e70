"""The block of a GPU's memory that holds the cache's pages."""

from collections.abc import Sequence

import torch

from wherry.backends.gpu.pages import PAGE_UNIT, PageAllocator
from wherry.protocol.step import CacheGroup, Capacity


class Arena:
    def __init__(
        self,
        groups: Sequence[CacheGroup],
        sizes: Sequence[int],
        capacity: Capacity,
        device: torch.device,
    ) -> None:
        # With a method as the callback, the memory would be held by a cycle after a close.
        def copy(source: int, target: int, units: int) -> None:
            rows[target : target + units].copy_(rows[source : source + units])

        self.allocator = PageAllocator(groups, sizes, capacity, copy)
        rows = torch.empty((self.allocator.units, PAGE_UNIT), dtype=torch.int8, device=device)
        self.memory = rows.view(-1)

    def page_bytes(self, group: int) -> int:
        return self.allocator.page_units[group] * PAGE_UNIT

    def page(self, group: int, page: int) -> torch.Tensor:
        start = self.allocator.place(group, page) * PAGE_UNIT
        return self.memory[start : start + self.page_bytes(group)]
