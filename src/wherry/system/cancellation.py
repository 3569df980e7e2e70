"""Lets long work on a thread stop once nobody waits for it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_signal: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class Cancelled(BaseException):
    """The end of cancelled work. As with asyncio's, no handler of errors takes it for one."""


@contextmanager
def until(signal: threading.Event) -> Iterator[None]:
    """Ends the block at the first `check` after the signal is set."""
    token = _signal.set(signal)
    try:
        yield
    except Cancelled:
        pass
    finally:
        _signal.reset(token)


def check() -> None:
    if (signal := _signal.get()) and signal.is_set():
        raise Cancelled
