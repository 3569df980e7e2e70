"""Runs what loads a GPU's driver in a process of its own, since a driver may crash or hang."""

import ctypes
import subprocess
import sys
from functools import cache
from typing import TypeVar

import msgspec

from wherry.backends.devices import DeviceError

T = TypeVar("T")


@cache
def has_library(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


def probed(
    arguments: list[str], type: type[T], subject: str, remedy: str, seconds: float = 60
) -> T:
    """Gives the JSON that Python prints when it is run with those arguments."""
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(f"{subject} does not answer; {remedy}") from None
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last if done.returncode == 1 else f"it crashed with status {done.returncode}"
        raise DeviceError(f"{subject} failed ({cause}); {remedy}")
    # A driver may print lines of its own.
    return msgspec.json.decode(done.stdout.strip().rpartition(b"\n")[2], type=type)
