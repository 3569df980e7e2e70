"""Files as people name and save them, and writing so that a crash leaves no part of one."""

import gc
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from wherry.config import expand_home
from wherry.errors import MAX_CHARACTERS, ModelFileError, RequestError, check_length
from wherry.system.platforms import PLATFORM

_PAUSES = (0, 0.01, 0.05, 0.2, 0.5, 1)


class FileStamp(NamedTuple):
    """A file as it was. Any write makes another stamp, since no program can set the ctime."""

    path: bytes
    size: int
    inode: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> Self:
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(bytes(path.resolve()), status.st_size, status.st_ino, *times)

    @property
    def is_current(self) -> bool:
        with suppress(OSError):
            path = Path(os.fsdecode(self.path))
            return self.of(path, path.stat()) == self
        return False


@contextmanager
def scratch_file(folder: Path) -> Iterator[Path]:
    """A fresh path in `folder`. Whatever is still there afterwards is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".wherry-{secrets.token_hex(8)}"
    try:
        yield path
    finally:
        remove_unless_in_use(path)


def publish(scratch: Path, target: Path) -> None:
    """Moves a finished file into place, once its bytes are on the disk."""
    with scratch.open("rb+") as file:
        os.fsync(file.fileno())
    target.parent.mkdir(parents=True, exist_ok=True)
    once_not_in_use(partial(scratch.replace, target))


def remove_unless_in_use(path: Path) -> bool:
    """Returns whether it is gone. Windows removes no file that is open or mapped."""
    try:
        once_not_in_use(partial(path.unlink, missing_ok=True), pauses=(0,))
    except OSError as error:
        if not PLATFORM.is_in_use(error):
            raise
        return False
    return True


def once_not_in_use(change: Callable[[], object], pauses: Iterable[float] = _PAUSES) -> None:
    """Moves or removes a file, which on Windows a reader or a virus scanner may briefly hold."""
    for pause in pauses:
        try:
            change()
            return
        except OSError as error:
            if not PLATFORM.is_in_use(error):
                raise
        # Garbage may hold a mapping of it.
        gc.collect()
        time.sleep(pause)
    change()


def write_atomically(target: Path, data: bytes) -> None:
    with scratch_file(target.parent) as scratch:
        scratch.write_bytes(data)
        publish(scratch, target)


def check_writable(path: Path) -> None:
    """Raises before long work whose result could not be written there."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise RequestError(f"{path} cannot be written; name a file in a folder that exists")


def read_at_most(file: BinaryIO) -> bytes:
    """All of a text file, unless it holds too many characters in any encoding."""
    data = file.read(4 * (MAX_CHARACTERS + 2))
    check_length(len(data) // 4 - 1)
    return data


def decode_text(data: bytes, label: str) -> str:
    """A file's text, whether it was saved as UTF-8, -16 or -32, and with whatever line ends."""
    try:
        return re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"line {line} of {label} is not UTF-8; save it as UTF-8") from None


def refuse_lfs_pointer(path: Path, label: str) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ModelFileError(
                f"{label} is only a Git LFS pointer; install Git LFS, and run `git lfs pull` in "
                "the clone"
            )


def as_path(model: str) -> Path | None:
    """The file or folder that a text names, unless it is better read as a stored model's name."""
    path = expand_home(model)
    if model.startswith((".", "~")) or path.is_absolute():
        return path
    if model.lower().endswith((".gguf", ".safetensors")) and ":" not in model:
        return path
    # A project's folder often has the name of the model that it makes.
    with suppress(OSError):  # A name can be too long to be a path.
        has_separator = len(path.parts) > 1 or model.endswith(("/", os.sep))
        if any(path.glob("*.safetensors")) or (has_separator and path.exists()):
            return path
    return None
