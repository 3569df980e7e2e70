"""The phases of a trace, and the means of measuring them."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from msgspec import Struct, field

# Gives nanoseconds, and never goes back.
Clock = Callable[[], int]


class KernelUse(Struct):
    calls: int = 0
    duration: int = 0
    bytes: int = 0
    operations: int = 0

    def add(self, other: "KernelUse") -> None:
        self.calls += other.calls
        self.duration += other.duration
        self.bytes += other.bytes
        self.operations += other.operations


class Phase(Struct):
    """A stretch of time, in nanoseconds. Any children add up to it, each a sum of stretches."""

    name: str
    duration: int
    children: list["Phase"] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)


def filled(phases: list[Phase], duration: int, rest: str) -> list[Phase]:
    """The phases that took any time, and then one for whatever they leave of the duration."""
    left = duration - sum(phase.duration for phase in phases)
    return [phase for phase in (*phases, Phase(rest, left)) if phase.duration > 0]


class Stopwatch:
    """While a stopwatch is entered, `timed` adds to it on this thread.

    Inner sections count once.
    """

    def __init__(self) -> None:
        self.spent: Counter[str] = Counter()
        self.sections: list[str] = []

    def __enter__(self) -> "Stopwatch":
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)

    def phases(self) -> list[Phase]:
        return [Phase(name, duration) for name, duration in self.spent.items()]


_current: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)


@contextmanager
def timed(name: str) -> Iterator[None]:
    watch, started = _current.get() or Stopwatch(), time.perf_counter_ns()
    watch.sections.append(name)
    try:
        yield
    finally:
        duration = time.perf_counter_ns() - started
        watch.spent[watch.sections.pop()] += duration
        if watch.sections:
            watch.spent[watch.sections[-1]] -= duration
