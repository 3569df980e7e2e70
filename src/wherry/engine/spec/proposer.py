"""The interface of a source of draft tokens."""

from collections import abc
from collections.abc import Iterator
from typing import NamedTuple, Protocol, runtime_checkable

from wherry.engine.sequence import Sequence
from wherry.protocol.step import Chunk

# What was believed beforehand counts as this many tries, and each try fades by this factor.
_PRIOR_TRIES, _FADING = 2.0, 0.97


class DraftToken(NamedTuple):
    token: int
    # That it is right, if those before it are.
    chance: float


class AcceptanceRate:
    """The share of draft tokens of each grade that have been accepted of late."""

    def __init__(self, priors: abc.Sequence[float]) -> None:
        self._priors = priors
        self._hits, self._tries = [0.0] * len(priors), [0.0] * len(priors)

    def chance(self, grade: int) -> float:
        hits = self._hits[grade] + _PRIOR_TRIES * self._priors[grade]
        return hits / (self._tries[grade] + _PRIOR_TRIES)

    def record(self, grade: int, was_right: bool) -> None:
        self._hits[grade] = _FADING * self._hits[grade] + was_right
        self._tries[grade] = _FADING * self._tries[grade] + 1


class Price(NamedTuple):
    """The price that a draft token must be worth in the next step."""

    # The least chance of acceptance at which verifying it pays.
    min_chance: float
    # The time that the step is expected to take without any.
    step_seconds: float


class Proposer(Protocol):
    def propose(
        self, followed: list[Sequence], asking: list[Sequence], price: Price
    ) -> dict[Sequence, Iterator[DraftToken]]:
        """Gives draft tokens for some of `asking`. It is called before every step.

        `followed` are all of the running sequences that may ask, now or later.
        """

    def discard_pages(self) -> None:
        """Gives back the memory of any cache of its own, after which it is of no use."""


@runtime_checkable
class StepObserver(Protocol):
    """A proposer that reads the model's own rows."""

    def observe(self, sequences: abc.Iterable[Sequence], chunks: abc.Iterable[Chunk]) -> None:
        """It is called once a step's outputs have been collected."""
