"""The memory that this process may really use."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from wherry.system.platforms import PLATFORM

ROOT = Path("/")
# The names of both versions of cgroups.
_LIMITS, _NO_LIMIT = ("memory.max", "memory.high", "memory.limit_in_bytes"), 1 << 62
_UNRECLAIMABLE = (("total_rss", "total_shmem"), ("anon", "shmem"))


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can be taken now without swapping or passing the cgroup's limit."""
    room = [max(int(psutil.virtual_memory().available), PLATFORM.available_memory())]
    for folder, limit in _limits(root):
        stats = dict(line.split() for line in system_text(folder / "memory.stat").splitlines())
        room.append(limit - sum(int(stats.get(key, 0)) for key in _UNRECLAIMABLE["anon" in stats]))
    return max(0, min(room))


def total_memory(root: Path = ROOT) -> int:
    return min([int(psutil.virtual_memory().total), *(limit for _, limit in _limits(root))])


def _limits(root: Path) -> Iterator[tuple[Path, int]]:
    for folder in cgroups(root, "memory"):
        texts = (system_text(folder / name) for name in _LIMITS)
        yield from ((folder, int(t)) for t in texts if t.isdecimal() and int(t) < _NO_LIMIT)


def cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version: any of them may set a limit."""
    for line in system_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def system_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
