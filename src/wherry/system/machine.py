"""The cores and the memory that this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores in the affinity mask, within the cgroup's quota."""
    if hasattr(os, "sched_getaffinity"):
        topology = root / "sys/devices/system/cpu"
        siblings = {
            _text(topology / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
            for cpu in os.sched_getaffinity(0)
        }
        cores = len(siblings)
    else:
        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return max(1, int(min(cores, *_cpu_quotas(root), math.inf)))


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that can be taken now without swapping or passing the cgroup's limit."""
    room = [int(psutil.virtual_memory().available)]
    for folder in _cgroups(root, "memory"):
        for limit_file, stat_key in (
            ("memory.max", "anon"),
            ("memory.limit_in_bytes", "total_rss"),
        ):
            if (limit := _text(folder / limit_file)).isdecimal():
                stats = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
                room.append(int(limit) - int(stats.get(stat_key, 0)))
    return max(0, min(room))


def _cpu_quotas(root: Path) -> Iterator[float]:
    for folder in _cgroups(root, "cpu"):
        quota, _, period = _text(folder / "cpu.max").partition(" ")
        quota = quota or _text(folder / "cpu.cfs_quota_us")
        period = period or _text(folder / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():
            yield int(quota) / int(period)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version: any of them may set a limit."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
