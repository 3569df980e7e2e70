"""The ops. Each works on a flat batch: one row per token, from any number of sequences."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import cached_property
from typing import Literal, Never, TypeVar

import numpy as np

from wherry.config import CacheFormat
from wherry.errors import WherryError
from wherry.protocol.step import (
    PAGE_TOKENS,
    CacheKind,
    Floats,
    RecurrentState,
    SlidingWindow,
    head_bytes,
)
from wherry.units import round_up
from wherry.weights.tensor import Weight

T = TypeVar("T")
# capped_silu is gpt-oss's: with both inputs capped at 7, x * sigmoid(1.702 x) * (times + 1).
ActivationKind = Literal[
    "identity", "silu", "gelu", "gelu_tanh", "tanh", "sigmoid", "capped_silu", "relu_squared"
]
SILU_CAP, CAPPED_SILU_SLOPE = 7.0, 1.702
# Added to the squared length of a delta rule's queries and keys.
DELTA_EPSILON = 1e-6


class Rows(Enum):
    TOKENS = "every token of the step"
    OUTPUTS = "only the tokens whose output is wanted"
    EXPERT_TOKENS = "a row for each token and each of its experts, sorted by expert"

    # Every step looks these up many times, and Enum's own hash is written in Python.
    __hash__ = object.__hash__


class Blocks(IntEnum):
    IGNORED = 0
    SEEN = 1
    ALONE = 2


@dataclass(frozen=True, eq=False)
class Tensor:
    """Rows of 32-bit floats that one op writes and others read."""

    width: int
    rows: Rows = Rows.TOKENS


class Cache:
    """A named resource, of which every sequence has its own part."""

    kind: CacheKind

    @property
    def page_bytes(self) -> int:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class KeyValueCache(Cache):
    name: str
    heads: int
    head_size: int
    kind: CacheKind
    format: CacheFormat = "f16"
    # In latent attention, this many of a key's first numbers are its value too, and are kept once.
    latent: int = 0

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    @property
    def page_bytes(self) -> int:
        halves = 1 if self.latent else 2
        return halves * PAGE_TOKENS * self.heads * head_bytes(self.head_size, self.format)


@dataclass(frozen=True, eq=False)
class State(Cache):
    name: str
    floats: int
    kind = RecurrentState()

    @property
    def page_bytes(self) -> int:
        return round_up(4 * self.floats, 64)


@dataclass(frozen=True)
class Routing:
    """A token goes to the `used` experts that score best, weighed by the softmax of the scores."""

    experts: int
    used: int
    # Whether the chosen ones' weights are made to add up to one.
    normalizes: bool
    # Whether a weight is its own score's sigmoid instead.
    is_sigmoid: bool = False
    # Experts may be chosen only from the best few of some equal groups. A group counts by its best
    # expert, or with sigmoids by the sum of its best two.
    groups: int = 1
    groups_used: int = 1


@dataclass(frozen=True)
class RopeConfig:
    """Pair `i` of each head turns by position * frequencies[i], and grows by a scale."""

    frequencies: tuple[float, ...]
    # Whether a pair is two neighbours, or one value from each half of the turned part.
    interleaved: bool
    # One for each `scale_span` positions.
    scales: tuple[float, ...] = (1.0,)
    scale_span: int = 1 << 30
    # Once a sequence is longer than `long_after`, all of its tokens turn by these.
    long_frequencies: tuple[float, ...] = ()
    long_after: int | None = None
    # For each pair, if not all follow the main position: 0 for that, 1 for a picture's height and 2
    # for its width.
    axes: tuple[int, ...] = ()

    @property
    def short_and_long(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.frequencies, self.long_frequencies or self.frequencies

    @cached_property
    def by_axis(self) -> Floats:
        """The short and the long frequencies for each axis, with zeros for the others' pairs."""
        own = np.arange(3 if self.axes else 1)[:, None] == (self.axes or 0)
        return np.asarray(np.array(self.short_and_long)[:, None] * own, np.float32)


@dataclass(frozen=True)
class BaseOp:
    out: Tensor

    def parts(self, kind: type[T]) -> Iterator[T]:
        """The op's inputs of one kind: tensors, weights or caches."""
        return (v for name, v in vars(self).items() if isinstance(v, kind) and name != "out")


@dataclass(frozen=True)
class Embed(BaseOp):
    table: Weight
    # What picks the row. A text that is not a pair is all of type 0.
    by: Literal["token", "position", "token_type"] = "token"
    # It does not apply to rows that a step gives in place of the table's.
    scale: float = 1.0


@dataclass(frozen=True)
class Norm(BaseOp):
    """RMS norm, or with a bias layer norm, over each slice of a row that is as wide as `weight`.

    A weight of several rows has one for each slice.
    """

    x: Tensor
    weight: Weight
    epsilon: float
    bias: Weight | None = None


@dataclass(frozen=True)
class Linear(BaseOp):
    x: Tensor
    weight: Weight
    bias: Weight | None = None
    residual: Tensor | None = None
    # A factor of the whole matrix, which formats with a narrow range of scales need.
    scale: float = 1.0
    # With these, the weight, the bias and the scales have a first axis for the experts.
    routing: Routing | None = None
    expert_scales: Weight | None = None
    # With several, the weight has a first axis for them, and each takes its own slice of `x`.
    heads: int = 1

    @property
    def multiply_adds(self) -> int:
        """For one token."""
        return self.weight.columns * self.out.width * (self.routing.used if self.routing else 1)


@dataclass(frozen=True)
class Rope(BaseOp):
    x: Tensor
    head_size: int
    rope_config: RopeConfig


@dataclass(frozen=True)
class Attention(BaseOp):
    """Writes any new keys and values to the cache, then attends to what the cache holds.

    Without new ones, the queries may be those of the outputs alone.
    """

    queries: Tensor
    keys: Tensor | None
    values: Tensor | None
    cache: KeyValueCache
    scale: float
    # If not, a token also sees the later tokens of its chunk, as far as it sees earlier ones.
    causal: bool = True
    # For each query head, a score that takes its share of the softmax and adds no value.
    sinks: Weight | None = None
    # What a token in one of its chunk's blocks sees of that: all of it too, or only it.
    blocks: Blocks = Blocks.IGNORED
    # If it is not zero, a score becomes cap * tanh(score / cap).
    cap: float = 0.0
    # For each query head, what is added to a score, by how far the key lies after the query. The
    # middle column is for a token's own key.
    position_bias: Weight | None = None

    @property
    def gqa_ratio(self) -> int:
        return self.queries.width // (self.cache.heads * self.cache.head_size)

    @property
    def window(self) -> int:
        """The number of tokens that a query sees up to itself."""
        kind = self.cache.kind
        return kind.tokens if isinstance(kind, SlidingWindow) else 1 << 30

    @property
    def ahead(self) -> int:
        return 0 if self.causal else self.window - 1


@dataclass(frozen=True)
class CausalConv1d(BaseOp):
    """The sum of each channel's last few values, weighed by its `taps`, or that sum's SiLU."""

    x: Tensor
    taps: Weight
    state: State
    bias: Weight | None = None
    has_silu: bool = True


@dataclass(frozen=True)
class Mamba2(BaseOp):
    """A selective state space. `x` holds the heads' inputs, then each group's B, then each one's C.

    For each token, with dt = softplus(step + bias), a head's state S fades by exp(rate * dt) and
    gains dt * x B. The result is (S C + skip * x) * SiLU(gate). Neighbouring heads share a group.
    """

    x: Tensor
    steps: Tensor
    gate: Tensor
    rates: Weight
    biases: Weight
    skips: Weight
    state: State
    groups: int

    @property
    def state_size(self) -> int:
        return self.state.floats // self.out.width


@dataclass(frozen=True)
class GatedDeltaNet(BaseOp):
    """Gated linear attention. `x` holds the queries, the keys and the values, each head by head.

    Value head `h` uses key head `h // repeats % key_heads`, with its query and key made unit
    vectors. For each token, its state S fades by exp(rate * softplus(alpha + bias)). Then
    sigmoid(beta) of the gap between S's answer to the key and the value is mended, and S answers
    the query over sqrt(size).
    """

    x: Tensor
    alpha: Tensor
    beta: Tensor
    rates: Weight
    biases: Weight
    state: State
    key_heads: int
    repeats: int = 1

    @property
    def size(self) -> int:
        return self.out.width // self.alpha.width


@dataclass(frozen=True)
class MoeDispatch(BaseOp):
    """Chooses each token's experts, which holds until the next `MoeCombine`."""

    x: Tensor
    scores: Tensor
    routing: Routing
    # It is added to each expert's sigmoid for the choice, and not for the weight.
    bias: Weight | None = None


@dataclass(frozen=True)
class MoeCombine(BaseOp):
    """The weighted sum of what each token's experts gave."""

    x: Tensor
    routing: Routing


@dataclass(frozen=True)
class Activation(BaseOp):
    """The result is after * kind(before * x) * times. An `x` of one column serves every column."""

    x: Tensor
    kind: ActivationKind
    times: Tensor | None
    before: float = 1.0
    after: float = 1.0


@dataclass(frozen=True)
class Clamp(BaseOp):
    x: Tensor
    low: float
    high: float


@dataclass(frozen=True)
class Slice(BaseOp):
    x: Tensor
    start: int


@dataclass(frozen=True)
class JoinHeads(BaseOp):
    """Each head of the result is that head of `left`, and then that of `right`."""

    left: Tensor
    right: Tensor
    heads: int


@dataclass(frozen=True)
class Add(BaseOp):
    left: Tensor
    right: Tensor


@dataclass(frozen=True)
class SelectRows(BaseOp):
    x: Tensor


RowOp = Embed | Norm | Activation | Clamp | Slice | Add | SelectRows
RecurrentOp = CausalConv1d | GatedDeltaNet | Mamba2
Op = RowOp | JoinHeads | Linear | Rope | Attention | RecurrentOp | MoeDispatch | MoeCombine


def unknown_op(op: Never, backend: str) -> WherryError:
    """The error for a back end's last case. mypy refuses the call while any op can reach it."""
    return WherryError(
        f"the {backend} back end cannot run the op {type(op).__name__}; "
        "choose another with WHERRY_BACKEND"
    )
