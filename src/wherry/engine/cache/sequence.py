"""A sequence as the KV cache sees it."""

from dataclasses import dataclass, field

from wherry.engine.cache.pool import Page
from wherry.engine.cache.prefix import PrefixNode
from wherry.engine.prompt_scores import PromptScores
from wherry.protocol.sequence_input import SequenceInput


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

    def __init__(self, input: SequenceInput) -> None:
        self.input = input
        # How many of the tokens are in the cache. The rest are the backlog.
        self.computed = 0
        self.block_tables: list[BlockTable] = []
        # The prefix cache's node for the last whole page computed.
        self.last_node: PrefixNode | None = None
        # Where recurrent state is worth saving, such as before the end of a message.
        self.checkpoints: set[int] = set()
        # Whether it is computed with long RoPE, which changes the keys of all of its tokens.
        self.long_rope = False
        self.prompt_scores: PromptScores | None = None

    @property
    def open_scores(self) -> PromptScores | None:
        """Its prompt's scores, for as long as some are lacking."""
        scores = self.prompt_scores
        return scores if scores and not scores.is_whole else None

    @property
    def tokens(self) -> list[int]:
        return self.input.tokens

    @property
    def namespace(self) -> tuple[str, bool, str]:
        """Sequences share pages only if this is equal."""
        input = self.input
        return input.scope.salt, self.long_rope, input.adapter.key if input.adapter else ""

    @property
    def backlog(self) -> int:
        return len(self.tokens) - self.computed
