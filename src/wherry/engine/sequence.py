"""A run of tokens that the engine works through."""

import time
from abc import ABC, abstractmethod

from wherry.engine.cache.sequence import CachedSequence
from wherry.engine.sampler import Draw
from wherry.engine.stats import SequenceStats
from wherry.errors import NoRoomError
from wherry.protocol.sequence_input import SequenceInput
from wherry.protocol.step import PAGE_TOKENS, Outputs, TopLogits


class SequenceGroup:
    """A request's sequences. They share its turns, however many they are."""

    def __init__(self, id: str = "", priority: int = 0) -> None:
        """A lower `priority` goes first."""
        self.id, self.priority, self.arrived_ns = id, priority, time.perf_counter_ns()

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.arrived_ns


class Sequence(CachedSequence, ABC):
    def __init__(self, input: SequenceInput) -> None:
        super().__init__(input)
        # Both are set when the sequence first runs, and not again after a preemption.
        self.cached_tokens: int | None = None
        self.started_ns: int | None = None
        self.first_output_ns = 0
        self.preemptions = 0
        self.group, self.times_kernels = SequenceGroup(), False
        # Until its first output, and after it.
        self.stats = SequenceStats(), SequenceStats()
        # Accepted tokens that a recurrent state has yet to take in, since a rejected one followed.
        self.repeats = 0
        # The result of `draw_from`'s draw, if the engine has made it.
        self.drawn: int | None = None
        self._first_length = len(input.tokens)

    @property
    def max_draft_tokens(self) -> int:
        """The most draft tokens that the next step may verify for this sequence."""
        return 0

    @property
    def current_stats(self) -> SequenceStats:
        return self.stats[bool(self.first_output_ns)]

    @property
    def is_running(self) -> bool:
        return self.last_node is not None

    @property
    def is_decoding(self) -> bool:
        return self.backlog == 1 + self.repeats

    @property
    def is_streaming(self) -> bool:
        """True once the sequence has given two tokens, so that a pause would show."""
        return len(self.tokens) - self._first_length not in (0, 1)

    def draw_from(self, row: TopLogits) -> Draw | None:
        """The draw that `accept` would make from its first row, if it needs no more of that."""
        return None

    def score(self, rows: Outputs) -> bool:
        """Takes the outputs that predict the prompt's next tokens. Returns whether to go on."""
        assert self.prompt_scores and self.last_node
        for row in rows:
            self.prompt_scores.add(row)
        self.prompt_scores.publish(self.last_node, self.computed // PAGE_TOKENS * PAGE_TOKENS)
        return True

    @abstractmethod
    def accept(self, rows: Outputs, drafts: list[int]) -> SequenceInput | None:
        """Takes the output for the last token, and for each draft token that is accepted.

        Returns None to end, or what to go on with: `self.input` itself, grown, or a new input
        that must be computed afresh.
        """

    def emit(self) -> bool:
        """Passes on the accepted tokens, which may wait until the next step is under way.

        Returns whether to go on.
        """
        return True

    def outgrow(self) -> SequenceInput | None:
        """Memory no longer holds the sequence. Returns None to end, or a shorter input."""
        raise NoRoomError(
            f"memory ran short while the request waited, and no longer holds its "
            f"{len(self.tokens)} tokens; free some memory, or shorten it"
        )

    @abstractmethod
    def fail(self, error: Exception) -> None: ...
