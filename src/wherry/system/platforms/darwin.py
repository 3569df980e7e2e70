"""macOS."""

import ctypes
import resource
import struct
from functools import cached_property
from typing import Any

from wherry.system.platforms.base import Platform

# MADV_DONTNEED frees nothing here. A page is counted again only after the second of these.
_FREE_REUSABLE, _FREE_REUSE = 7, 8
_HOST_VM_INFO64 = 4
# Of vm_statistics64: the free, inactive, purgeable, speculative and file-backed pages.
_VM_STATISTICS = struct.Struct("<I4xI4x72xII32x8xI12x")
# Of rusage_info_v0: ri_phys_footprint.
_RUSAGE = struct.Struct("<72xQ16x")
# Idle programs' pages are taken to compress to half.
_COMPRESSED_AWAY = 0.5
# OPEN_MAX. A process starts with a limit of 256.
_OPEN_FILES = 10240


class Darwin(Platform):
    needs_commit = True
    gpu_library = "/System/Library/Frameworks/Metal.framework/Metal"

    def commit(self, address: int, size: int) -> bool:
        self._advise(address, size, _FREE_REUSE)
        return True

    def decommit(self, address: int, size: int) -> None:
        self._advise(address, size, _FREE_REUSABLE)

    def available_memory(self) -> int:
        record = ctypes.create_string_buffer(_VM_STATISTICS.size)
        words = ctypes.c_uint32(_VM_STATISTICS.size // 4)
        if self._library.host_statistics64(
            self._host, _HOST_VM_INFO64, record, ctypes.byref(words)
        ):
            return 0
        free, inactive, purgeable, speculative, of_files = _VM_STATISTICS.unpack(record.raw)
        # Speculative pages count both as free and as files'.
        pages = free - speculative + of_files + purgeable
        idle = max(0, inactive - of_files - purgeable)
        return int((pages + _COMPRESSED_AWAY * idle) * self._sysctl("hw.pagesize"))

    def private_bytes(self, pid: int, sizes: Any) -> int:
        record = ctypes.create_string_buffer(_RUSAGE.size)
        has_failed = self._library.proc_pid_rusage(pid, 0, record)
        return int(sizes.rss if has_failed else _RUSAGE.unpack(record.raw)[0])

    def performance_cores(self) -> int:
        return self._sysctl("hw.perflevel0.physicalcpu")

    def arm_features(self) -> tuple[bool, bool]:
        # Every Apple processor has the first, though macOS names it only from version 12 on.
        return True, bool(self._sysctl("hw.optional.arm.FEAT_I8MM"))

    def prepare_server(self) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

    @cached_property
    def _host(self) -> int:
        """Each call takes one more reference to the port."""
        return int(self._library.mach_host_self())

    def _sysctl(self, name: str) -> int:
        """A number, or 0 if the system has none of that name."""
        number, size = ctypes.c_int64(), ctypes.c_size_t(8)
        ask, nothing = self._library.sysctlbyname, ctypes.c_size_t(0)
        ask(name.encode(), ctypes.byref(number), ctypes.byref(size), None, nothing)
        return number.value
