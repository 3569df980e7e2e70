"""The cores that this process may use: how many, of which kinds, and how busy."""

import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from wherry.system.machine import ROOT, cgroups, system_text
from wherry.system.platforms import PLATFORM

# A core with less than this share of the fastest one's capacity is an efficiency core.
_PERFORMANCE_SHARE = 0.7


class Cores(NamedTuple):
    """Counts within the affinity mask and the cgroup's quota."""

    performance: int
    physical: int
    # With SMT, a physical core runs several threads.
    logical: int


def cores(root: Path = ROOT) -> Cores:
    if hasattr(os, "sched_getaffinity"):
        found = _linux_cores(root)
    else:
        logical = os.cpu_count() or 1
        physical = psutil.cpu_count(logical=False) or logical
        found = Cores(PLATFORM.performance_cores() or physical, physical, logical)
    quota = min(_quotas(root), default=math.inf)
    return Cores(*(max(1, int(min(count, quota))) for count in found))


def _linux_cores(root: Path) -> Cores:
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    core_of = {
        cpu: system_text(folder / "topology/thread_siblings_list") or str(cpu)
        for cpu, folder in folders.items()
    }
    # Intel's efficiency cores are listed by name, and ARM's have a lower capacity.
    atoms = set(_listed(system_text(root / "sys/devices/cpu_atom/cpus")))
    capacities = {
        cpu: int(system_text(folders[cpu] / "cpu_capacity") or 1)
        for cpu in folders.keys() - atoms or folders
    }
    least = _PERFORMANCE_SHARE * max(capacities.values())
    fast = {core_of[cpu] for cpu, capacity in capacities.items() if capacity >= least}
    return Cores(len(fast), len(set(core_of.values())), len(folders))


def _listed(ranges: str) -> Iterator[int]:
    """The numbers in a list such as 0-3,8."""
    for part in filter(None, ranges.split(",")):
        first, _, last = part.partition("-")
        yield from range(int(first), int(last or first) + 1)


def _quotas(root: Path) -> Iterator[float]:
    for folder in cgroups(root, "cpu"):
        quota, _, period = system_text(folder / "cpu.max").partition(" ")
        quota = quota or system_text(folder / "cpu.cfs_quota_us")
        period = period or system_text(folder / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():
            yield int(quota) / int(period)


class OtherWork:
    """Watches how much of our cores is lost to other programs, other threads or a hypervisor."""

    def __init__(self) -> None:
        self._start = self._read()

    def share(self) -> float:
        """The share since this was made. The calling thread must have been at work throughout."""
        spans = (now - then for now, then in zip(self._read(), self._start, strict=True))
        busy, whole, process, thread, wall = spans
        return max(0.0, (busy - process) / whole, 1 - thread / wall) if whole and wall else 0.0

    @staticmethod
    def _read() -> tuple[float, ...]:
        times = psutil.cpu_times(percpu=True)
        # A container's list may hold only its own cores, numbered afresh.
        if hasattr(os, "sched_getaffinity") and max(ours := os.sched_getaffinity(0)) < len(times):
            times = [times[cpu] for cpu in ours]
        whole = sum(map(sum, times))
        idle = sum(cpu.idle + getattr(cpu, "iowait", 0) for cpu in times)
        return whole - idle, whole, time.process_time(), time.thread_time(), time.perf_counter()
