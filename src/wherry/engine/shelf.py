"""A folder of cache pages, which every runner shares, kept within a budget of bytes."""

import logging
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from wherry.system.disk_cache import checksum, read_checked
from wherry.system.files import scratch_file

_log = logging.getLogger(__name__)
# The folder is measured, and room is made, each time this part of the budget has been written.
_TURNOVER = 16
_ABANDONED_SECONDS = 600


class PageFileStore:
    """A file's time of change is that of its last use. Only one thread may call `put`."""

    def __init__(self, folder: Path, budget: int) -> None:
        self.budget = budget
        self._folder = folder
        self._room = 0
        self._has_failed = False

    def __contains__(self, name: str) -> bool:
        return os.access(self._folder / name, os.R_OK)

    def get(self, name: str) -> memoryview | None:
        """A damaged file is removed, so that it will be written again."""
        if (data := read_checked(self._folder / name)) is None:
            with suppress(OSError):
                (self._folder / name).unlink()
        return data

    def put(self, name: str, data: bytes) -> None:
        seal = checksum(name, data)
        size = len(seal) + len(data)
        try:
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            if size > self._room:
                self._make_room(max(size, self.budget // _TURNOVER))
            self._room -= size
            # It is not flushed to the disk: after a crash, the checksum tells.
            with scratch_file(self._folder) as scratch:
                scratch.touch(mode=0o600)
                with scratch.open("wb") as file:
                    file.writelines((seal, data))
                scratch.replace(self._folder / name)
        except OSError as error:
            if not self._has_failed:
                _log.warning("prompts cannot be cached on disk (%s); set WHERRY_CACHE", error)
            self._has_failed = True

    def touch(self, names: Iterable[str]) -> None:
        """The last of them will be the last to go."""
        now = time.time_ns()
        for order, name in enumerate(names):
            with suppress(OSError):
                os.utime(self._folder / name, ns=(now, now + 1000 * order))

    def _make_room(self, room: int) -> None:
        files = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                # Another runner may be writing it.
                if (
                    not path.name.startswith(".")
                    or status.st_mtime < time.time() - _ABANDONED_SECONDS
                ):
                    files.append((status.st_mtime_ns, status.st_size, path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used + room <= self.budget:
                break
            path.unlink(missing_ok=True)
            used -= size
        self._room = room
