"""Keeps repacked weights in files, to be mapped.

A checksum would take as long as repacking. So each file has a record beside it, with its stamp and
those of its sources, and counts as damaged if any of them has changed. The record is written only
once the file is on the disk, and its mtime is the time of the file's last use.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from wherry.config import EngineConfig
from wherry.errors import NoRoomError
from wherry.system.disk_cache import DiskCache
from wherry.system.files import FileStamp, remove_unless_in_use, write_atomically
from wherry.system.native import MappedFile
from wherry.units import format_size

# A disk keeps this part free, or that many bytes if they are fewer.
_FREE_PART, _FREE_BYTES = 0.1, 10 * 10**9
_DATA, _RECORD = ".weights", ".record"


class Contents(msgspec.Struct, frozen=True):
    """All that a file's bytes depend on."""

    sources: tuple[FileStamp, ...]
    # Digests of which weights it holds and in which shapes, and of the code that repacked them.
    layout: str
    code: str
    size: int

    @property
    def name(self) -> str:
        """The name of its file, which one from other code or changed sources replaces."""
        return DiskCache.name_of(repr(([source.path for source in self.sources], self.layout)))


class _Record(msgspec.Struct):
    contents: Contents
    file: FileStamp


class _Entry(NamedTuple):
    used_ns: int
    size: int
    name: str


class WeightCache:
    """A folder that any number of processes share. One of them writes at a time."""

    def __init__(self, config: EngineConfig) -> None:
        self.max_bytes = config.weight_cache_bytes
        self._folder = config.cache_folder / "weights"

    def open(self, contents: Contents) -> MappedFile | None:
        path, record = self._path(contents.name, _DATA), self._record(contents.name)
        if (
            record
            and record.contents == contents
            and record.file.size == contents.size <= self.max_bytes
        ):
            with suppress(OSError), path.open("rb") as file:
                if FileStamp.of(path, os.fstat(file.fileno())) == record.file:
                    with suppress(OSError):  # The folder may be read-only.
                        os.utime(self._path(contents.name, _RECORD))
                    return MappedFile(file)
        return None

    def write(
        self,
        contents: Contents,
        pieces: Iterable[NDArray[np.uint8]],
        may_go_on: Callable[[], bool] = lambda: True,
    ) -> None:
        """Goes on from where an earlier write was stopped. Raises OSError or NoRoomError."""
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with FileLock(self._folder / "lock"):
            name, record = contents.name, self._record(contents.name)
            is_begun = record and record.contents == contents and record.file.is_current
            if (done := record.file.size if record and is_begun else 0) == contents.size:
                return
            if not (done or self._remove(name)):
                raise self._no_room(contents.size)
            self._make_room(contents.size, name, done)
            path, at = self._path(name, _DATA), 0
            with path.open("ab") as file:
                for piece in pieces:
                    rest, at = piece[max(0, done - at) :], at + len(piece)
                    if self._disk_room() < len(rest):
                        raise self._no_room(contents.size)
                    file.write(rest.data)
                    file.flush()
                    # Pages that wait for the disk are memory that no one can have.
                    os.fsync(file.fileno())
                    if not (may_go_on() and all(file.is_current for file in contents.sources)):
                        break
            record = _Record(contents, FileStamp.of(path, path.stat()))
            write_atomically(self._path(name, _RECORD), msgspec.json.encode(record))
            # This removes the file if its model has been deleted meanwhile.
            self._entry(name)

    def prune(self) -> None:
        """Removes what is damaged, has lost its source, or is too much, unless another writes."""
        if self._folder.is_dir():
            with suppress(OSError, NoRoomError), FileLock(self._folder / "lock", blocking=False):
                self._make_room(0)

    def _make_room(self, size: int, own: str = "", written: int = 0) -> None:
        """Makes room for the file `own`, of which some bytes may have been written."""
        for scratch in self._folder.glob(".wherry-*"):
            scratch.unlink()
        names = {path.stem for kind in (_DATA, _RECORD) for path in self._folder.glob(f"*{kind}")}
        entries = sorted(filter(None, map(self._entry, names - {own})))
        used = sum(entry.size for entry in entries)
        most = max(0, min(self.max_bytes, used + written + self._disk_room()))
        for entry in entries if size <= most else ():
            if used + size > most and self._remove(entry.name):
                used -= entry.size
        if used + size > most:
            raise self._no_room(size)

    def _entry(self, name: str) -> _Entry | None:
        """Gives None for a file that is of no use, once that has been removed."""
        record = self._record(name)
        if record and all(stamp.is_current for stamp in (record.file, *record.contents.sources)):
            return _Entry(self._path(name, _RECORD).stat().st_mtime_ns, record.file.size, name)
        return (
            None if self._remove(name) else _Entry(0, self._path(name, _DATA).stat().st_size, name)
        )

    def _record(self, name: str) -> _Record | None:
        with suppress(OSError, msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(self._path(name, _RECORD).read_bytes(), type=_Record)
        return None

    def _remove(self, name: str) -> bool:
        if not remove_unless_in_use(self._path(name, _DATA)):
            return False
        self._path(name, _RECORD).unlink(missing_ok=True)
        return True

    def _disk_room(self) -> int:
        total, _, free = shutil.disk_usage(self._folder)
        return free - min(_FREE_BYTES, int(_FREE_PART * total))

    def _no_room(self, size: int) -> NoRoomError:
        return NoRoomError(
            f"there is no room for {format_size(size)} of repacked weights in {self._folder}; "
            "free some of that disk, or set WHERRY_CACHE to another"
        )

    def _path(self, name: str, kind: str) -> Path:
        return self._folder / f"{name}{kind}"
