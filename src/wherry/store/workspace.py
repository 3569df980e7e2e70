"""A store's folder of unfinished work, and the locks by which processes share the store."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from wherry.system.files import remove_unless_in_use, scratch_file

_POLL_SECONDS = 0.1
_ORPHAN_SECONDS = 3600


class Workspace:
    """The system drops the locks of a process that dies, so a free lock marks abandoned work."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._locks = folder, folder / "locks"
        # Held from the check that a blob is there, or unused, to the act that relies on it.
        self.lock = FileLock(folder / "lock")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A fresh path, which no other process tidies away while this one lives."""
        with scratch_file(self.folder) as path:
            try:
                with FileLock(self._locks / path.name):
                    yield path
            finally:
                remove_unless_in_use(self._locks / path.name)

    @contextmanager
    def turn(self, name: str, on_wait: Callable[[], None]) -> Iterator[None]:
        """One thread of one process has the turn of this name at a time."""
        lock = FileLock(self._locks / name)
        # Its file comes and goes only under the store's lock, so no two ever lock different files.
        while True:
            with self.lock, suppress(Timeout):
                lock.acquire(blocking=False)
                break
            on_wait()
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            with self.lock:
                lock.release()
                remove_unless_in_use(self._locks / name)

    def tidy(self) -> None:
        """Removes the files of processes that have died. The caller holds the store's lock."""
        names = {path.name for path in self.folder.glob(".wherry-*")}
        for lock in self._locks.glob("*"):
            # A young one may have been made a moment before it is taken.
            with suppress(FileNotFoundError):
                if time.time() - lock.stat().st_mtime > _ORPHAN_SECONDS:
                    names.add(lock.name)
        for name in names:
            # Another user's files in a shared store are that user's to remove.
            with suppress(Timeout, PermissionError):
                with FileLock(self._locks / name, blocking=False):
                    (self.folder / name).unlink(missing_ok=True)
                (self._locks / name).unlink(missing_ok=True)
