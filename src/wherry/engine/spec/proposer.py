"""The interface of a source of draft tokens."""

from collections import abc
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, runtime_checkable

from wherry.engine.sequence import Sequence
from wherry.protocol.step import Chunk

# What was believed beforehand counts as this many tries, and each try fades by this factor.
_PRIOR_TRIES, _FADING = 2.0, 0.97
# A chance is an estimate, so it must lie this far from breaking even towards certainty.
_MARGIN = 0.2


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
    """What one more draft token must be worth in the next step, which rises with each."""

    # The time of a step, by its cost.
    seconds_of: Callable[[float], float]
    # The step's cost so far, the tokens that it is expected to yield, and a usual token's cost.
    cost: float
    expected: float
    token_cost: float

    def plus(self, chance: float) -> "Price":
        return self._replace(cost=self.cost + self.token_cost, expected=self.expected + chance)

    def min_chance(self, drafting_seconds: float = 0.0) -> float:
        """The least chance at which a token pays for verifying it, and for any drafting too."""
        seconds = self.seconds_of(self.cost)
        longer = self.seconds_of(self.cost + self.token_cost) / seconds - 1
        verifying = _MARGIN + (1 - _MARGIN) * longer * self.expected
        return max(verifying, (longer + drafting_seconds / seconds) * self.expected)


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
