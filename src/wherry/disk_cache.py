"""Keeps on disk what is slow to make. Whatever is missing or damaged there is made again."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress

from wherry import settings
from wherry.files import write_atomically

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = 32


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    name = hashlib.sha256(key.encode()).hexdigest()
    path = settings.cache_folder() / kind / name
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(name, data := stored[_CHECKSUM_BYTES:]):
            return data
    data = make()
    try:
        write_atomically(path, _checksum(name, data) + data)
    except OSError as error:
        _log.warning(
            "%s cannot be cached, and will be made again (%s); set WHERRY_CACHE", kind, error
        )
    return data


def _checksum(name: str, data: bytes) -> bytes:
    checksum = hashlib.sha256(name.encode())
    checksum.update(data)
    return checksum.digest()
