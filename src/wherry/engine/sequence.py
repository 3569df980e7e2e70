"""A run of tokens that the engine works through."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from wherry.engine.cache.pool import Page
from wherry.engine.cache.prefix import PrefixNode
from wherry.engine.stats import SequenceStats
from wherry.protocol.messages import CacheScope
from wherry.protocol.step import Outputs


@dataclass
class BlockTable:
    """A sequence's pages in one group. `first` counts those that have left the window."""

    first: int = 0
    pages: list[Page] = field(default_factory=list)


class CachedSequence:
    """Tokens, and the pages that have been computed for them."""

    # Its tokens all see each other. So it is computed in one chunk, has a row of output for every
    # token, and shares no page with another.
    needs_single_chunk = False

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        # How many of the tokens are in the cache. The rest are the backlog.
        self.computed = 0
        self.block_tables: list[BlockTable] = []
        # The prefix cache's node for the last whole page computed.
        self.last_node: PrefixNode | None = None
        # Where recurrent state is worth saving, such as before the end of a message.
        self.checkpoints: set[int] = set()
        # The index at which its second segment begins. If 0, it shares pages only with its like.
        self.second_segment: int | None = None
        self.scope = CacheScope()

    @property
    def namespace(self) -> tuple[str, bool]:
        """Sequences share pages only if this is equal."""
        return self.scope.salt, self.second_segment == 0

    @property
    def backlog(self) -> int:
        return len(self.tokens) - self.computed


class Sequence(CachedSequence, ABC):
    def __init__(self, tokens: list[int]) -> None:
        super().__init__(tokens)
        # Both are set when the sequence first runs, and not again after a preemption.
        self.cached_tokens: int | None = None
        self.started_ns: int | None = None
        self.first_output_ns = 0
        self.preemptions = 0
        # The id of its request, and whether that wants its kernels timed.
        self.owner, self.times_kernels = "", False
        # Until its first output, and after it.
        self.stats = SequenceStats(), SequenceStats()
        # Right draft tokens that a recurrent state has yet to take in, since a wrong one followed them.
        self.repeats = 0
        self._first_length = len(tokens)

    @property
    def max_draft_tokens(self) -> int:
        """How many tokens beyond the known ones its next step may try."""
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
        """Whether it has given more than its first token, so that a pause would show."""
        return len(self.tokens) - self._first_length not in (0, 1)

    @abstractmethod
    def accept(self, rows: Outputs, drafts: list[int]) -> list[int] | None:
        """Take the output for the last token and for each draft token, as far as the draft tokens were right.

        Returns None to end, or the tokens to go on with: `self.tokens` itself, grown, or a new list
        that must be computed afresh.
        """

    def emit(self) -> bool:
        """Pass on what has been accepted, which may wait until the next step is under way.

        Returns whether to go on.
        """
        return True

    @abstractmethod
    def fail(self, error: Exception) -> None: ...
