"""The block of a GPU's memory that holds the cache's pages."""

from collections.abc import Sequence

import torch

from wherry.backends.cuda.device import Device
from wherry.backends.gpu.pages import PAGE_UNIT, PageAllocator
from wherry.protocol.step import CacheGroup, Capacity


class Arena:
    """Its storage is resized in place, so every view of it follows. Their addresses change."""

    def __init__(
        self, groups: Sequence[CacheGroup], sizes: Sequence[int], capacity: Capacity, device: Device
    ) -> None:
        # With a method as the callback, the memory would be held by a cycle after a close.
        def view(start: int, size: int) -> torch.Tensor:
            return block.as_strided((size,), (1,), start)

        def copy(source: int, target: int, units: int) -> None:
            size = units * PAGE_UNIT
            view(target * PAGE_UNIT, size).copy_(view(source * PAGE_UNIT, size))

        self.allocator = PageAllocator(groups, sizes, capacity, copy)
        block = torch.empty(self.allocator.units * PAGE_UNIT, dtype=torch.int8, device=device.place)
        self.view, self._storage, self._device = view, block.untyped_storage(), device

    def page_bytes(self, group: int) -> int:
        return self.allocator.page_units[group] * PAGE_UNIT

    def page(self, group: int, page: int) -> torch.Tensor:
        return self.view(self.allocator.place(group, page) * PAGE_UNIT, self.page_bytes(group))

    def resize(self, cache_bytes: int) -> bool:
        return self.allocator.resize(cache_bytes, self._reallocate)

    def _reallocate(self, units: int) -> bool:
        size, before = units * PAGE_UNIT, self.allocator.units * PAGE_UNIT
        if self._try_size(size):
            return True
        # The old block and the new one do not fit together, so the pages wait on the host.
        kept = self.view(0, min(size, before)).to("cpu", copy=True)
        self._try_size(0)
        if not (is_done := self._try_size(size)):
            self._storage.resize_(before)
        self.view(0, len(kept)).copy_(kept)
        return is_done

    def _try_size(self, size: int) -> bool:
        try:
            self._storage.resize_(size)
        except torch.OutOfMemoryError:
            return False
        self._device.release_spare_memory()
        return True
