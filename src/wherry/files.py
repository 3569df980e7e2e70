"""Writing files so that a crash leaves the old content or the new, never a part."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wherry.errors import RequestError

# A process's start is known only to about a second.
_CLOCK_SLACK_SECONDS = 2


@contextmanager
def scratch_file(folder: Path) -> Iterator[Path]:
    """A fresh path in `folder`. Whatever is still there afterwards is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".wherry-{os.getpid()}-{secrets.token_hex(6)}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def is_abandoned(scratch: Path) -> bool:
    """Whether its writer has ended. In a container, the next one often has the same id."""
    import psutil  # Every command imports this module, and few need that one.

    try:
        writer = psutil.Process(int(scratch.name.split("-")[1]))
        return bool(scratch.stat().st_mtime < writer.create_time() - _CLOCK_SLACK_SECONDS)
    except (psutil.NoSuchProcess, FileNotFoundError):
        return True
    except psutil.AccessDenied:
        return False


def publish(scratch: Path, target: Path) -> None:
    """Move a finished file into place, once its bytes are on the disk."""
    with scratch.open("rb+") as file:
        os.fsync(file.fileno())
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch.replace(target)


def write_atomically(target: Path, data: bytes, scratch_folder: Path | None = None) -> None:
    with scratch_file(scratch_folder or target.parent) as scratch:
        scratch.write_bytes(data)
        publish(scratch, target)


def check_writable(path: Path) -> None:
    """Before long work whose result goes there."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise RequestError(f"{path} cannot be written; name a file in a folder that exists")


def as_path(model: str) -> Path | None:
    """The file or folder that a text names, unless it is better read as a stored model's name."""
    path = Path(model).expanduser()
    if model.startswith((".", "~")) or path.is_absolute():
        return path
    if model.lower().endswith((".gguf", ".safetensors")) and ":" not in model:
        return path
    # A project's folder often has the name of the model that it makes.
    with suppress(OSError):  # A name can be too long to be a path.
        if any(path.glob("*.safetensors")) or ("/" in model and path.exists()):
            return path
    return None
