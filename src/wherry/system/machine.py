"""The memory that this process may really use."""

from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can be taken now without swapping or passing the cgroup's limit."""
    room = [int(psutil.virtual_memory().available)]
    for folder in cgroups(root, "memory"):
        for limit_file, stat_key in (
            ("memory.max", "anon"),
            ("memory.limit_in_bytes", "total_rss"),
        ):
            if (limit := system_text(folder / limit_file)).isdecimal():
                stats = dict(
                    line.split() for line in system_text(folder / "memory.stat").splitlines()
                )
                room.append(int(limit) - int(stats.get(stat_key, 0)))
    return max(0, min(room))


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
