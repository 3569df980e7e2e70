"""Memory that kernels address."""

import mmap
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from wherry.errors import NoRoomError
from wherry.system.platforms import PLATFORM
from wherry.units import format_size, round_up

_HUGE_PAGE = 2 << 20


class Memory:
    """Zeroed bytes that take no memory until they are touched."""

    _commits = True

    def __init__(self, size: int) -> None:
        is_large = size >= _HUGE_PAGE
        # Some systems hand out huge pages only within aligned, whole ones.
        mapped = round_up(size, _HUGE_PAGE) + _HUGE_PAGE if is_large else max(size, 1)
        try:
            whole = np.frombuffer(PLATFORM.allocate(mapped, self._commits), np.uint8)
        except OSError as error:
            raise _refusal(size, str(error.strerror)) from None
        start = -whole.ctypes.data % _HUGE_PAGE if is_large else 0
        self.bytes = whole[start : start + size]
        self.address: int = self.bytes.ctypes.data
        if is_large:
            PLATFORM.prefer_huge_pages(self.address, size)


class Slots(Memory):
    """Equal parts, each of which takes memory from its first use until it is discarded."""

    _commits = False

    def __init__(self, count: int, size: int) -> None:
        super().__init__(count * size)
        self._size, self._committed = size, set[int]()

    def use(self, slots: Iterable[int]) -> None:
        """Must come before a slot is read or written."""
        for slot in set(slots) - self._committed if PLATFORM.needs_commit else ():
            start = self.address + slot * self._size
            first = start // mmap.PAGESIZE * mmap.PAGESIZE
            if not PLATFORM.commit(first, round_up(start + self._size, mmap.PAGESIZE) - first):
                raise _refusal(self._size, "for the cache")
            self._committed.add(slot)

    def discard(self, slot: int) -> None:
        """What it holds afterwards is undefined."""
        self._committed.discard(slot)
        start = self.address + slot * self._size
        first, end = round_up(start, mmap.PAGESIZE), (start + self._size) // mmap.PAGESIZE
        if (size := end * mmap.PAGESIZE - first) > 0:
            PLATFORM.decommit(first, size)


class MappedFile(Memory):
    """A file's bytes, which cannot be written. Processes that map one file share its pages."""

    def __init__(self, file: BinaryIO) -> None:
        self.bytes = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        self.address = self.bytes.ctypes.data

    def populate(self) -> None:
        """Maps every page, and reads those that the system has not cached."""
        PLATFORM.prefer_huge_pages(self.address, len(self.bytes))
        self.bytes[:: mmap.PAGESIZE].max()


def _refusal(size: int, detail: str) -> NoRoomError:
    return NoRoomError(
        f"the system refused {format_size(size)} of memory ({detail}); "
        "use a smaller model, or set WHERRY_MEMORY lower"
    )
