"""The calls that the CPU back end needs from the operating system."""

import ctypes
import mmap
import sys
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from wherry.errors import NoRoomError
from wherry.units import format_size, round_up

_HUGE_PAGE = 2 << 20
# ARM's dot product and i8mm: as bits of AT_HWCAP and AT_HWCAP2, and as Windows numbers them.
_LINUX_FEATURES, _WINDOWS_FEATURES = ((16, 1 << 20), (26, 1 << 13)), (43, 66)
# arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
_AMX_REQUEST = tuple(map(ctypes.c_long, (158, 0x1023, 18)))


class Memory:
    """Zeroed bytes that cost nothing until they are touched."""

    def __init__(self, size: int) -> None:
        is_large = size >= _HUGE_PAGE
        # Some systems hand out huge pages only within aligned, whole ones.
        mapped = round_up(size, _HUGE_PAGE) + _HUGE_PAGE if is_large else max(size, 1)
        try:
            if sys.platform == "win32":
                self._mapping = mmap.mmap(-1, mapped)
            else:
                self._mapping = mmap.mmap(-1, mapped, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise NoRoomError(
                f"the system refused {format_size(size)} of memory ({error.strerror}); "
                "use a smaller model, or set WHERRY_MEMORY lower"
            ) from None
        whole = np.frombuffer(self._mapping, np.uint8)
        self._start = -whole.ctypes.data % _HUGE_PAGE if is_large else 0
        self.bytes = whole[self._start : self._start + size]
        self.address: int = self.bytes.ctypes.data
        if is_large:
            self._advise("MADV_HUGEPAGE", self._start, size)

    def discard(self, start: int, size: int) -> None:
        """Gives a range back to the system. What it holds afterwards is undefined."""
        first = round_up(self._start + start, mmap.PAGESIZE)
        end = (self._start + start + size) // mmap.PAGESIZE * mmap.PAGESIZE
        if end > first:
            self._advise("MADV_DONTNEED", first, end - first)

    def _advise(self, advice: str, start: int, size: int) -> None:
        if hasattr(mmap, advice):
            with suppress(OSError):  # Advice that a system does not take changes no result.
                self._mapping.madvise(getattr(mmap, advice), start, size)


class MappedFile(Memory):
    """A file's bytes, which cannot be written. Processes that map one file share its pages."""

    def __init__(self, file: BinaryIO) -> None:
        self._mapping, self._start = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 0
        self.bytes = np.frombuffer(self._mapping, np.uint8)
        self.address = self.bytes.ctypes.data

    def populate(self) -> None:
        """Maps every page, and reads those that the system has not cached."""
        self._advise("MADV_HUGEPAGE", 0, len(self.bytes))
        self.bytes[:: mmap.PAGESIZE].max()


def waiting_calls() -> tuple[int, int, int]:
    """The C function that yields the core, the one that naps, and the argument for a short nap."""
    if sys.platform == "win32":
        system = ctypes.windll.kernel32
        give_way, nap, length = system.SwitchToThread, system.Sleep, 1
    else:
        system = ctypes.CDLL(None)
        give_way, nap, length = system.sched_yield, system.usleep, 30
    return _address(give_way), _address(nap), length


def _address(function: "ctypes._NamedFuncPointer") -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def arm_features() -> dict[str, bool]:
    """The features of this 64-bit ARM processor, which LLVM does not report."""
    if sys.platform == "win32":
        found = map(ctypes.windll.kernel32.IsProcessorFeaturePresent, _WINDOWS_FEATURES)
    elif sys.platform == "linux":
        found = (ctypes.CDLL(None).getauxval(word) & bit for word, bit in _LINUX_FEATURES)
    else:
        found = (sysctl(f"hw.optional.arm.FEAT_{name}") for name in ("DotProd", "I8MM"))
    return {"neon": True, **dict(zip(("dotprod", "i8mm"), map(bool, found), strict=True))}


def sysctl(name: str) -> int:
    """One of macOS's numbers, or 0 if it has none of that name."""
    number, size = ctypes.c_int32(), ctypes.c_size_t(4)
    ask = ctypes.CDLL(None).sysctlbyname
    ask(name.encode(), ctypes.byref(number), ctypes.byref(size), None, ctypes.c_size_t(0))
    return number.value


def request_amx() -> bool:
    """Asks Linux for AMX's tile registers, without which their instructions kill the process."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*_AMX_REQUEST)
