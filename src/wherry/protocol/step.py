"""The engine's demand on a back end: one step over a flat batch of tokens."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from wherry.config import CacheFormat
from wherry.protocol.phases import KernelUse
from wherry.system.native import Memory
from wherry.units import ceil_div

Floats = NDArray[np.float32]

PAGE_TOKENS = 16
# That a step checks for one sequence. There are always rows of output for this many.
MAX_DRAFT_TOKENS = 32
# In q8_0, this many of a head's numbers share a 16-bit scale.
CACHE_BLOCK = 32


def head_bytes(size: int, format: CacheFormat) -> int:
    """The bytes of one token's key for one head, or of its value."""
    return 2 * size if format == "f16" else size + 2 * ceil_div(size, CACHE_BLOCK)


@dataclass(frozen=True)
class FullHistory:
    """Keys and values of every token are kept."""


@dataclass(frozen=True)
class SlidingWindow:
    """A token sees the last `tokens` tokens, itself included. Older pages are let go."""

    tokens: int

    def first_page(self, index: int) -> int:
        """The earliest page that the token at `index` reads."""
        return max(0, index - self.tokens + 1) // PAGE_TOKENS


@dataclass(frozen=True)
class RecurrentState:
    """One page sums up the whole past. It is changed in place, and counts as zero at token 0."""


CacheKind = FullHistory | SlidingWindow | RecurrentState


@dataclass(frozen=True)
class CacheGroup:
    """Caches that are kept by the same rule. One page holds a slice of each of them."""

    kind: CacheKind
    page_bytes: int

    def pages_within(self, capacity: "Capacity") -> int:
        """The number below which the group's page numbers lie."""
        return max(capacity.cache_bytes, capacity.max_cache_bytes) // self.page_bytes

    def most_pages(self, tokens: int, step_tokens: int) -> int:
        """The most pages that a sequence holds on its way to `tokens`, and one for a copy."""
        if isinstance(self.kind, RecurrentState):
            return 2
        if isinstance(self.kind, SlidingWindow):
            tokens = min(tokens, self.kind.tokens + step_tokens + PAGE_TOKENS)
        return ceil_div(tokens, PAGE_TOKENS) + 1


def cache_bytes_for(groups: Sequence[CacheGroup], tokens: int, step_tokens: int) -> int:
    """The smallest cache that can serve one sequence of that length."""
    return sum(group.most_pages(tokens, step_tokens) * group.page_bytes for group in groups)


def context_within(groups: Sequence[CacheGroup], capacity: "Capacity", cache_bytes: float) -> int:
    """The longest sequence that a cache of that size can serve."""
    lengths, step_tokens = range(1, capacity.context + 1), capacity.step_tokens
    return bisect_right(lengths, cache_bytes, key=lambda n: cache_bytes_for(groups, n, step_tokens))


class PageTable(NamedTuple):
    """A sequence's pages in one group. `first` counts the pages that have left the window."""

    first: int
    pages: Sequence[int]


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter, which each sequence of a step may have its own of."""

    # It tells the adapter from all others, and stays the same from load to load.
    key: str
    # Its matrices, packed for the kernels.
    packed: Memory
    # Gives tokens' whole embeddings, if it changes those.
    embed: Callable[[Sequence[int]], Floats] | None = None


@dataclass(frozen=True)
class Chunk:
    """A run of one sequence's tokens, which go into its cache from index `start` on."""

    tokens: Sequence[int]
    start: int
    tables: Sequence[PageTable]
    # How many of the last tokens need a row of output.
    outputs: int = 0
    # Rotary positions, where they differ from the cache indexes.
    positions: Sequence[int] | None = None
    # Rows to use in place of the tokens' own embeddings, each run with its first token's offset.
    # A row holds the graph's inputs side by side.
    embeddings: Sequence[tuple[int, Floats]] = ()
    # As `SequenceInput` has it.
    token_type_split: int | None = None
    # Whether the sequence has outgrown the model's short RoPE frequencies.
    long_rope: bool = False
    # How many of the last tokens may be wrong. Recurrent state after them goes to a second page.
    drafts: int = 0
    # The positions along a picture's height and width, where they differ from `positions`.
    grid: tuple[Sequence[int], Sequence[int]] | None = None
    # Runs of cache indexes, in order, whose tokens see each other. None goes on past the chunk.
    blocks: Sequence[range] = ()
    adapter: Adapter | None = None

    @property
    def token_types(self) -> list[int]:
        count = len(self.tokens)
        first = count if self.token_type_split is None else self.token_type_split - self.start
        return [int(n >= first) for n in range(count)]


class CopyPage(NamedTuple):
    group: int
    source: int
    target: int


class DiscardPage(NamedTuple):
    """The page's memory can go back to the system."""

    group: int
    page: int


class MovePage(NamedTuple):
    """The page gets the number of one that was discarded, and its old number is discarded."""

    group: int
    page: int
    target: int


PageEdit = CopyPage | DiscardPage | MovePage


@dataclass(frozen=True)
class Step:
    chunks: Sequence[Chunk]
    # Applied in order, before any token is computed.
    edits: Sequence[PageEdit] = ()
    # If there is one, the back end times its kernels into it.
    kernels: dict[str, KernelUse] | None = None


@dataclass(frozen=True)
class Capacity:
    """The sizes that a back end's buffers are made for."""

    step_tokens: int
    step_outputs: int
    sequences: int
    context: int
    # The cache's size at first, and the most that it can be resized to, if that is more.
    cache_bytes: int
    max_cache_bytes: int = 0
    # A step is filled no further, if this is less. The rest is for a text that cannot be split.
    batch_tokens: int = 1 << 30
    # Whether the experts on the host are too many for its memory, and are read as they are used.
    pages_experts: bool = False


class TopLogits(NamedTuple):
    """The best of a row of logits that lies on a device."""

    # In rising order.
    ids: NDArray[np.intp]
    scores: Floats
    # No other token's score is higher.
    floor: float
    whole: Callable[[], Floats]


Logits = Floats | TopLogits
Outputs = Floats | list[TopLogits]


def whole_row(logits: Logits) -> Floats:
    return logits.whole() if isinstance(logits, TopLogits) else logits


class Backend(Protocol):
    def submit(self, step: Step) -> None:
        """Starts a step."""

    def collect(self) -> Outputs:
        """The step's output rows, in the order of the chunks.

        They are valid until the next step.
        """

    def edit(self, edits: Sequence[PageEdit]) -> None:
        """Applies the edits now, between steps."""

    def resize_cache(self, cache_bytes: int) -> bool:
        """Gives the cache that size, between steps, or returns False if there is no memory for it.

        The pages that are not discarded fit.
        """

    def read_page(self, group: int, page: int) -> bytes: ...

    def write_page(self, group: int, page: int, data: memoryview) -> None:
        """Writes a page between steps. Several threads may each write one at once."""

    def close(self) -> None: ...


class ReadableBackend(Backend, Protocol):
    def read(self, tensor: Any) -> Floats:
        """The rows that the last step left in one of its graph's ports."""


@runtime_checkable
class AsynchronousBackend(Backend, Protocol):
    """A back end whose `submit` returns at once, so that the host can work while the step runs."""

    def prepare_next(self, step: Step) -> None:
        """Prepares a step that has no edits. Its tokens may be changed before it is submitted.

        Another step may be submitted instead.
        """
