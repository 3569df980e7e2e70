"""Windows."""

import ctypes
import errno
import struct
import sys
import weakref
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint32, c_void_p
from functools import cached_property
from typing import Any

from wherry.system.platforms.base import ChildSettings, Platform, WaitingCalls, address_of

_COMMIT, _RESERVE, _DECOMMIT, _RELEASE, _READ_WRITE = 0x1000, 0x2000, 0x4000, 0x8000, 4
_RELATION_CORE = 0
_DOT_PRODUCT, _I8MM = 43, 66
_NEW_PROCESS_GROUP = 0x200
# JOBOBJECT_EXTENDED_LIMIT_INFORMATION with JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE, and its class.
_JOB_LIMITS, _EXTENDED_LIMITS = struct.pack("<16xI124x", 0x2000), 9
_SET_QUOTA_AND_TERMINATE = 0x101
_OUTPUT_HANDLES, _VIRTUAL_TERMINAL = (-11, -12), 4
# Access denied, a sharing violation, and a file with a mapped section.
_IN_USE = (5, 32, 1224)


class Windows(Platform):
    needs_commit, takes_any_name = True, False
    cuda_library, gpu_library = "nvcuda.dll", "vulkan-1.dll"

    def __init__(self, load: Callable[[str], Any]) -> None:
        super().__init__(kernel := load("kernel32"))
        self._load = load
        for name in ("VirtualAlloc", "CreateJobObjectW", "OpenProcess", "GetStdHandle"):
            getattr(kernel, name).restype = c_void_p

    def allocate(self, size: int, commits: bool) -> Any:
        """Whatever is committed counts against the memory and the page file, touched or not."""
        kernel, kind = self._library, _RESERVE | _COMMIT * commits
        if not (address := kernel.VirtualAlloc(None, c_size_t(size), kind, _READ_WRITE)):
            raise OSError(errno.ENOMEM, "the page file may be too small")
        buffer = (ctypes.c_char * size).from_address(address)
        free = weakref.finalize(
            buffer, kernel.VirtualFree, c_void_p(address), c_size_t(0), _RELEASE
        )
        # A kernel may still be running as the process exits.
        free.atexit = False
        return buffer

    def commit(self, address: int, size: int) -> bool:
        allocate = self._library.VirtualAlloc
        return bool(allocate(c_void_p(address), c_size_t(size), _COMMIT, _READ_WRITE))

    def decommit(self, address: int, size: int) -> None:
        self._library.VirtualFree(c_void_p(address), c_size_t(size), _DECOMMIT)

    def release_file_pages(self, address: int, size: int) -> None:
        # On pages that are not locked, this takes them out of the working set.
        self._library.VirtualUnlock(c_void_p(address), c_size_t(size))

    def performance_cores(self) -> int:
        ask, size = self._library.GetLogicalProcessorInformationEx, c_uint32()
        ask(_RELATION_CORE, None, byref(size))
        records = ctypes.create_string_buffer(size.value)
        return top_class_cores(records.raw) if ask(_RELATION_CORE, records, byref(size)) else 0

    def arm_features(self) -> tuple[bool, bool]:
        has = self._library.IsProcessorFeaturePresent
        return bool(has(_DOT_PRODUCT)), bool(has(_I8MM))

    def waiting_calls(self) -> WaitingCalls:
        """The shortest sleep may last 16 ms, so a thread that naps is woken."""
        synch = self._load("api-ms-win-core-synch-l1-2-0")
        calls = self._library.SwitchToThread, synch.WaitOnAddress, synch.WakeByAddressAll
        give_way, nap, wake = map(address_of, calls)
        return WaitingCalls(give_way, nap, 100, wake)

    def child_settings(self) -> ChildSettings:
        """A virtual environment's python.exe only launches another, whose id would not be known."""
        base = getattr(sys, "_base_executable", sys.executable)
        env = {"__PYVENV_LAUNCHER__": sys.executable} if base != sys.executable else {}
        return ChildSettings(base, env, {"creationflags": _NEW_PROCESS_GROUP})

    def end_with_us(self, pid: int) -> None:
        kernel = self._library
        process = c_void_p(kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
        kernel.AssignProcessToJobObject(self._job, process)
        kernel.CloseHandle(process)

    def prepare_console(self) -> None:
        """The older console takes escape sequences only if it is told to."""
        kernel, mode = self._library, c_uint32()
        for handle in (c_void_p(kernel.GetStdHandle(number)) for number in _OUTPUT_HANDLES):
            if kernel.GetConsoleMode(handle, byref(mode)):
                kernel.SetConsoleMode(handle, mode.value | _VIRTUAL_TERMINAL)

    def is_in_use(self, error: OSError) -> bool:
        return getattr(error, "winerror", None) in _IN_USE

    def is_closed_pipe(self, error: OSError) -> bool:
        return super().is_closed_pipe(error) or error.errno == errno.EINVAL

    @cached_property
    def _job(self) -> c_void_p:
        """The system closes it when this process ends, in whatever way."""
        job, size = c_void_p(self._library.CreateJobObjectW(None, None)), len(_JOB_LIMITS)
        self._library.SetInformationJobObject(job, _EXTENDED_LIMITS, _JOB_LIMITS, size)
        return job


def top_class_cores(records: bytes) -> int:
    """Counts the fastest cores among SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX records."""
    classes, at = [], 0
    while at < len(records):
        size, efficiency_class = struct.unpack_from("<4xIxB", records, at)
        classes.append(efficiency_class)
        at += size
    return classes.count(max(classes))
