"""Tries again what a registry could not do at once, after the wait that it asks for."""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

import httpx

from wherry.errors import RegistryError
from wherry.store.progress import Report, Status

T = TypeVar("T")

TRIES = 6
FIRST_WAIT_SECONDS = 0.5
MAX_WAIT_SECONDS = 600


class TransientError(RegistryError):
    """A failure that another try may not meet. `wait` is set if the host has asked for one."""

    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


def transient(message: str, status: int, retry_after: str | None) -> RegistryError:
    """The error for an answer that may change. `retry_after` is seconds, or a date."""
    wait = 0.0 if status == 429 else None
    with suppress(ValueError):
        if retry_after and retry_after.isdecimal():
            wait = float(retry_after)
        elif retry_after:
            wait = max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    if wait and wait > MAX_WAIT_SECONDS:
        return RegistryError(f"{message}; it asks for a wait of {wait:.0f} s, so try again then")
    return TransientError(message, wait)


def wait_after(error: Exception, failures: int) -> float:
    asked = error.wait if isinstance(error, TransientError) else None
    return max(asked or 0.0, FIRST_WAIT_SECONDS * 2.0 ** (failures - 1))


def patiently(action: Callable[[], T], report: Report, *, on_any_fault: bool = False) -> T:
    """Retries an action.

    By default the host must ask for a wait, so being offline shows at once.
    """
    for failures in range(1, TRIES):
        try:
            return action()
        except (httpx.TransportError, TransientError) as error:
            if not on_any_fault and getattr(error, "wait", None) is None:
                raise
            seconds = wait_after(error, failures)
            status, end = (
                Status(f"waiting {seconds:.0f} s to try again"),
                time.perf_counter() + seconds,
            )
        # A report is also where a job learns that its client has left.
        while (left := end - time.perf_counter()) > 0:
            report(status)
            time.sleep(min(left, 1))
    return action()
