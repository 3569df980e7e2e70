"""macOS's branches, against stand-ins for its calls. Their records are laid out as in xnu."""

import ctypes
import sys
from types import SimpleNamespace

import pytest

from wherry.system import cores, machine, native

if sys.platform == "win32":
    pytest.skip("Windows lacks the module resource", allow_module_level=True)

from wherry.system.platforms import darwin

PAGE = 16384


def fields(kind, names):
    return [(name, kind) for name in names.split()]


class VmStatistics64(ctypes.Structure):
    _fields_ = [
        *fields(ctypes.c_uint32, "free active inactive wire"),
        *fields(ctypes.c_uint64, "zeroed reactivated ins outs faults cows lookups hits purges"),
        *fields(ctypes.c_uint32, "purgeable speculative"),
        *fields(ctypes.c_uint64, "decompressions compressions swapins swapouts"),
        *fields(ctypes.c_uint32, "compressor throttled external internal"),
        *fields(ctypes.c_uint64, "uncompressed"),
    ]


class RusageInfoV0(ctypes.Structure):
    _fields_ = [
        ("uuid", ctypes.c_uint8 * 16),
        *fields(ctypes.c_uint64, "user system idle interrupts pageins wired resident footprint"),
        *fields(ctypes.c_uint64, "start exit"),
    ]


class LibSystem:
    def __init__(self):
        self.advice = []
        self.numbers = {b"hw.pagesize": PAGE, b"hw.perflevel0.physicalcpu": 6}

    def sysctlbyname(self, name, value, size, new, new_size):
        if name not in self.numbers:
            return -1
        ctypes.memmove(value, self.numbers[name].to_bytes(4, "little"), 4)
        return 0

    def mach_host_self(self):
        return 7

    def host_statistics64(self, host, flavor, record, count):
        assert (host, flavor, count._obj.value * 4) == (7, 4, ctypes.sizeof(VmStatistics64))
        pages = {"free": 10, "speculative": 4, "external": 200, "purgeable": 30, "inactive": 330}
        record.raw = bytes(VmStatistics64(active=999, wire=999, internal=999, **pages))
        return 0

    def proc_pid_rusage(self, pid, flavor, record):
        assert len(record) == ctypes.sizeof(RusageInfoV0) and flavor == 0
        record.raw = bytes(RusageInfoV0(resident=900, footprint=300))
        return 0 if pid == 1 else -1

    def madvise(self, address, size, advice):
        assert not address.value % PAGE and not size.value % PAGE
        self.advice.append((address.value, size.value // PAGE, advice))


@pytest.fixture
def mac(monkeypatch):
    platform = darwin.Darwin(LibSystem())
    for module in (cores, machine, native):
        monkeypatch.setattr(module, "PLATFORM", platform)
    return platform


def test_memory_that_would_be_purged_or_compressed_is_available(mac, monkeypatch, tmp_path):
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=1))
    assert machine.available_memory(tmp_path) == (6 + 200 + 30 + 100 // 2) * PAGE
    sizes = SimpleNamespace(rss=900)
    assert [mac.private_bytes(pid, sizes) for pid in (1, 2)] == [300, 900]


def test_a_discarded_slot_is_reusable_until_it_is_used_again(mac, monkeypatch):
    monkeypatch.setattr(native.mmap, "PAGESIZE", PAGE)
    slots = native.Slots(100, 9 * 4096)
    slots.use([1, 1])
    slots.use([1])
    slots.discard(1)
    slots.use([1])
    found = [((at - slots.address) // PAGE, *rest) for at, *rest in mac._library.advice]
    assert found == [(2, 3, 8), (3, 1, 7), (2, 3, 8)]


def test_cores_and_features_come_from_sysctl(mac, monkeypatch, tmp_path):
    monkeypatch.delattr(cores.os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(cores.os, "cpu_count", lambda: 10)
    monkeypatch.setattr(cores.psutil, "cpu_count", lambda logical: 10)
    assert cores.cores(tmp_path) == (6, 10, 10) and mac.arm_features() == (True, False)
    mac._library.numbers = {b"hw.optional.arm.FEAT_I8MM": 1}
    assert cores.cores(tmp_path) == (10, 10, 10) and mac.arm_features() == (True, True)


def test_a_server_may_open_more_files_than_a_shell(mac, monkeypatch):
    limits = [(256, darwin.resource.RLIM_INFINITY)]
    monkeypatch.setattr(darwin.resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(darwin.resource, "setrlimit", lambda _, pair: limits.append(pair))
    mac.prepare_server()
    assert limits[-1] == (10240, darwin.resource.RLIM_INFINITY)
