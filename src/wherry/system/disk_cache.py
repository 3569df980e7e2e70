"""Keeps on disk what is slow to make. Whatever is missing or damaged there is made again."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from wherry import settings
from wherry.system.files import write_atomically
from wherry.version import VERSION

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = 32


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    name = hashlib.sha256(key.encode()).hexdigest()
    path = settings.cache_folder() / kind / name
    if (stored := read_checked(path)) is not None:
        return bytes(stored)
    data = make()
    try:
        write_atomically(path, checksum(name, data) + data)
    except OSError as error:
        _log.warning(
            "%s cannot be cached, and will be made again (%s); set WHERRY_CACHE", kind, error
        )
    return data


def checksum(name: str, data: bytes | memoryview) -> bytes:
    """A file of that name starts with this, and goes on with the data."""
    digest = hashlib.sha256(name.encode())
    digest.update(data)
    return digest.digest()


def read_checked(path: Path) -> memoryview | None:
    with suppress(OSError):
        stored = memoryview(path.read_bytes())
        if stored[:_CHECKSUM_BYTES] == checksum(path.name, stored[_CHECKSUM_BYTES:]):
            return stored[_CHECKSUM_BYTES:]
    return None


@cache
def source_digest(patterns: tuple[str, ...]) -> str:
    """A hash of some of wherry's own files, so that what they made is not used after an edit."""
    digest = hashlib.sha256()
    for pattern in patterns:
        if not (sources := sorted(Path(__file__).parents[1].glob(pattern))):
            raise FileNotFoundError(f"no source of wherry matches {pattern}")
        digest.update(b"".join(map(Path.read_bytes, sources)))
    return f"{VERSION} {digest.hexdigest()}"
