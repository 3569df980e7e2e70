"""What wherry asks of an operating system, with the answers that POSIX gives."""

import ctypes
import mmap
import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

_DONTNEED = 4


class WaitingCalls(NamedTuple):
    """The addresses of the C functions with which a kernel's thread waits."""

    give_way: int
    nap: int
    # The argument for a short nap.
    nap_length: int
    # If there is one, `nap` is WaitOnAddress, and this ends it.
    wake: int = 0


class ChildSettings(NamedTuple):
    """How to start a Python that Ctrl+C at a terminal does not reach."""

    executable: str
    env: dict[str, str]
    options: dict[str, Any]


class Platform(ABC):
    # Whether memory that is reserved must be committed before each use.
    needs_commit = False
    # Whether a file's name may be a device's, end with a dot or hold a colon.
    takes_any_name = True
    cuda_library, gpu_library = "libcuda.so.1", "libvulkan.so.1"

    def __init__(self, library: Any) -> None:
        """`library` is the system's main one."""
        self._library = library

    def allocate(self, size: int, commits: bool) -> Any:
        """A buffer of zeros. Raises OSError."""
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)

    def commit(self, address: int, size: int) -> bool:
        """Readies whole pages for use, or returns False if there is no memory for them."""
        return True

    def decommit(self, address: int, size: int) -> None:
        """Gives whole pages back to the system."""
        self._advise(address, size, _DONTNEED)

    def release_file_pages(self, address: int, size: int) -> None:
        """Takes a mapped file's pages out of this process's memory. They stay readable."""
        self._advise(address, size, _DONTNEED)

    def prefer_huge_pages(self, address: int, size: int) -> None:
        return

    def available_memory(self) -> int:
        """Bytes that can be taken with no swapping, if the system knows of more than psutil."""
        return 0

    def private_bytes(self, pid: int, sizes: Any) -> int:
        """Of psutil's `sizes` for a process, the bytes that are not counted as available."""
        return int(sizes.rss)

    def performance_cores(self) -> int:
        """Their count, if the system tells it in one call."""
        return 0

    @abstractmethod
    def arm_features(self) -> tuple[bool, bool]:
        """Whether this ARM processor has the dot product and i8mm, which LLVM does not report."""

    def request_amx(self) -> bool:
        """Asks for AMX's tile registers, without which their instructions kill the process."""
        return False

    def waiting_calls(self) -> WaitingCalls:
        calls = self._library.sched_yield, self._library.usleep
        give_way, nap = map(address_of, calls)
        return WaitingCalls(give_way, nap, 30)

    def child_settings(self) -> ChildSettings:
        return ChildSettings(sys.executable, {}, {"start_new_session": True})

    def end_with_us(self, pid: int) -> None:
        """Has the system end a child when this process ends, if it can."""
        return

    def prepare_server(self) -> None:
        return

    def prepare_console(self) -> None:
        return

    def is_in_use(self, error: OSError) -> bool:
        """True if a file may have been kept from being removed only by being open or mapped."""
        return False

    def is_closed_pipe(self, error: OSError) -> bool:
        return isinstance(error, ConnectionError)

    def _advise(self, address: int, size: int, advice: int) -> None:
        # Advice that a system does not take changes no result.
        self._library.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
