"""The buffers that hold the cache's pages, as one run of units."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from wherry.backends.devices import DeviceFullError
from wherry.backends.gpu.pages import PAGE_UNIT, PageAllocator
from wherry.backends.wgpu.device import Buffer, Copy, Device, Error
from wherry.backends.wgpu.kernels.pages import Segments
from wherry.protocol.step import CacheGroup, Capacity
from wherry.units import ceil_div

# The most buffers that a kernel binds beside the cache's, and that wgpu adds on Metal.
_OTHER_BUFFERS = 10
# More would make every kernel that reads the cache long and slow.
_MOST_SEGMENTS = 24


class _Block:
    """It is apart from the allocator that calls it, or a cycle would hold it after a close."""

    def __init__(self, device: Device, page_bytes: int) -> None:
        self.buffers: list[Buffer] = []
        self.segment_units = device.limits.binding_bytes // PAGE_UNIT
        # WebGPU copies nothing within one buffer.
        self._device, self._scratch = device, device.empty(min(page_bytes, self._segment_bytes))

    @property
    def _segment_bytes(self) -> int:
        return self.segment_units * PAGE_UNIT

    def pieces(self, place: int, size: int) -> Iterator[tuple[Buffer, int, int]]:
        """Each buffer that has some of those bytes, with their start and their length there."""
        start, end = place * PAGE_UNIT, place * PAGE_UNIT + size
        while start < end:
            number, at = divmod(start, self._segment_bytes)
            yield self.buffers[number], at, (length := min(end - start, self._segment_bytes - at))
            start += length

    def copy(self, source: int, target: int, units: int) -> None:
        copies, each = [], self.segment_units
        while units:
            count = min(units, each - source % each, each - target % each)
            (old, at, size), (new, to, _) = (
                next(self.pieces(place, count * PAGE_UNIT)) for place in (source, target)
            )
            copies += [Copy(old, at, self._scratch, 0, size), Copy(self._scratch, 0, new, to, size)]
            source, target, units = source + count, target + count, units - count
        self._device.run(copies=copies)

    def reallocate(self, units: int) -> bool:
        """Only the last buffer is ever made again, and copied."""
        device, each, size = self._device, self._segment_bytes, max(1, units) * PAGE_UNIT
        if ceil_div(size, each) > min(_MOST_SEGMENTS, device.limits.buffers - _OTHER_BUFFERS):
            return False
        sizes, old = [min(each, size - start) for start in range(0, size, each)], self.buffers
        kept = [buffer for buffer, own in zip(old, sizes, strict=False) if buffer.size == own]
        try:
            added = [device.empty(own) for own in sizes[len(kept) :]]
        except Error:
            # A block that cannot shrink for now still holds all that the smaller one would.
            return size <= sum(buffer.size for buffer in old)
        pairs = zip(old[len(kept) :], added, strict=False)
        device.run(copies=[Copy(a, 0, b, 0, min(a.size, b.size)) for a, b in pairs])
        device.unbind(old)
        self.buffers = kept + added
        return True


class Arena:
    def __init__(
        self, groups: Sequence[CacheGroup], sizes: Sequence[int], capacity: Capacity, device: Device
    ) -> None:
        self._device, self._block = device, _Block(device, max(sizes, default=0) + PAGE_UNIT)
        self.allocator = PageAllocator(groups, sizes, capacity, self._block.copy)
        self.resize = partial(self.allocator.resize, reallocate=self._block.reallocate)
        if not self._block.reallocate(self.allocator.units):
            raise DeviceFullError(device.gpu)

    @property
    def segments(self) -> Segments:
        count = len(self._block.buffers)
        return Segments(count, self._block.segment_units if count > 1 else 0)

    @property
    def bindings(self) -> dict[str, Buffer]:
        return {f"cache{n}": buffer for n, buffer in enumerate(self._block.buffers)}

    def page_bytes(self, group: int) -> int:
        return self.allocator.page_units[group] * PAGE_UNIT

    def read(self, group: int, page: int) -> bytes:
        return b"".join(self._device.read(*piece) for piece in self._pieces(group, page))

    def write(self, group: int, page: int, data: memoryview) -> None:
        for buffer, start, size in self._pieces(group, page):
            self._device.write(buffer, np.frombuffer(data[:size], np.uint8), start)
            data = data[size:]

    def _pieces(self, group: int, page: int) -> Iterator[tuple[Buffer, int, int]]:
        return self._block.pieces(self.allocator.place(group, page), self.page_bytes(group))
