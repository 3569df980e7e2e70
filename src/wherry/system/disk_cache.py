"""Keeps on disk what is slow to make: kernels, tunings, headers, merges, digests and KV pages.

One rule holds for every kind. Each file has a checksum, and one that is missing or damaged is made
again. A folder has a cap, and its least recently used files go first. Only the owner may read it.
"""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from wherry.system.files import remove_unless_in_use, scratch_file
from wherry.system.platforms import PLATFORM
from wherry.version import VERSION

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = 32
_USUAL_CAP = 256 << 20
# The folder is measured, and room is made, each time this part of the cap has been written.
_TURNOVER = 16
_ABANDONED_SECONDS = 600


class DiskCache:
    """A folder that any number of processes share. A file's mtime is the time of its last use."""

    def __init__(self, folder: Path, max_bytes: int = _USUAL_CAP) -> None:
        self.max_bytes = max_bytes
        self._folder = folder
        self._room = 0
        self._has_failed = False

    def __contains__(self, name: str) -> bool:
        return os.access(self._folder / name, os.R_OK)

    @staticmethod
    def name_of(key: str) -> str:
        return hashlib.sha256(key.encode()).hexdigest()

    def get_or_make(self, key: str, make: Callable[[], bytes]) -> bytes:
        name = self.name_of(key)
        if (stored := self.get(name)) is not None:
            self.touch([name])
            return bytes(stored)
        self.put(name, data := make())
        return data

    def get(self, name: str) -> memoryview | None:
        """A file's data, or None. A damaged file is removed, so that it will be written again."""
        with suppress(OSError):
            stored = memoryview((self._folder / name).read_bytes())
            if stored[:_CHECKSUM_BYTES] == _checksum(name, stored[_CHECKSUM_BYTES:]):
                return stored[_CHECKSUM_BYTES:]
            (self._folder / name).unlink()
        return None

    def put(self, name: str, data: bytes) -> None:
        size = _CHECKSUM_BYTES + len(data)
        try:
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            if size > self._room:
                self._make_room(max(size, self.max_bytes // _TURNOVER))
            self._room -= size
            # It is not flushed to the disk: after a crash, the checksum tells.
            with scratch_file(self._folder) as scratch:
                scratch.touch(mode=0o600)
                with scratch.open("wb") as file:
                    file.writelines((_checksum(name, data), data))
                scratch.replace(self._folder / name)
        except OSError as error:
            if PLATFORM.is_in_use(error) and name in self:  # Another process was the quicker.
                return
            if not self._has_failed:
                kind = self._folder.name
                _log.warning("%s cannot be cached on disk (%s); set WHERRY_CACHE", kind, error)
            self._has_failed = True

    def touch(self, names: Iterable[str]) -> None:
        """Marks files as used. The last of them will be the last to go."""
        now = time.time_ns()
        for order, name in enumerate(names):
            with suppress(OSError):
                os.utime(self._folder / name, ns=(now, now + 1000 * order))

    def _make_room(self, room: int) -> None:
        files = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                # Another process may be writing it.
                if (
                    not path.name.startswith(".")
                    or status.st_mtime < time.time() - _ABANDONED_SECONDS
                ):
                    files.append((status.st_mtime_ns, status.st_size, path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used + room <= self.max_bytes:
                break
            used -= size * remove_unless_in_use(path)
        self._room = room


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(data)
    return digest.digest()


@cache
def source_digest(patterns: tuple[str, ...]) -> str:
    """A hash of some of wherry's own files, so that what they made is not used after an edit."""
    digest = hashlib.sha256()
    for pattern in patterns:
        if not (sources := sorted(Path(__file__).parents[1].glob(pattern))):
            raise FileNotFoundError(f"no source of wherry matches {pattern}")
        digest.update(b"".join(map(Path.read_bytes, sources)))
    return f"{VERSION} {digest.hexdigest()}"
