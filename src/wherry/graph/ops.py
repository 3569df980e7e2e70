"""The ops. Each works on a flat batch: one row per token, from any number of sequences."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from enum import Enum
from functools import cached_property
from typing import Literal, TypeVar

from wherry.step import PAGE_TOKENS, CacheFormat, CacheGroup, Retention, head_bytes
from wherry.weights.tensor import Weight

T = TypeVar("T")
ActivationKind = Literal["silu", "gelu", "tanh"]
Pooling = Literal["mean", "first", "last", "rank"]


class Rows(Enum):
    TOKENS = "every token of the step"
    OUTPUTS = "only the tokens whose output is wanted"


@dataclass(frozen=True, eq=False)
class Tensor:
    """Rows of 32-bit floats that one op writes and others read."""

    width: int
    rows: Rows = Rows.TOKENS


@dataclass(frozen=True, eq=False)
class KeyValueCache:
    """A named resource: past keys and values."""

    name: str
    heads: int
    head_size: int
    retention: Retention
    format: CacheFormat = "f16"

    @property
    def page_bytes(self) -> int:
        return 2 * PAGE_TOKENS * self.heads * head_bytes(self.head_size, self.format)


@dataclass(frozen=True)
class Rotation:
    """Pair `i` of each head turns by position * frequencies[i], and grows by `gain`."""

    frequencies: tuple[float, ...]
    # Whether a pair is two neighbours, or one value from each half of the turned part.
    neighbours: bool
    gain: float = 1.0


@dataclass(frozen=True)
class BaseOp:
    out: Tensor

    def parts(self, kind: type[T]) -> Iterator[T]:
        """What the op reads of one kind: tensors, weights or caches."""
        values = (getattr(self, field.name) for field in fields(self) if field.name != "out")
        return (value for value in values if isinstance(value, kind))


@dataclass(frozen=True)
class Embed(BaseOp):
    table: Weight
    # What picks the row. A text that is not a pair is all segment 0.
    by: Literal["token", "position", "segment"] = "token"


@dataclass(frozen=True)
class Norm(BaseOp):
    """RMS norm, or with a bias layer norm, over each slice of a row that is as wide as `gain`."""

    x: Tensor
    gain: Weight
    epsilon: float
    bias: Weight | None = None


@dataclass(frozen=True)
class Linear(BaseOp):
    x: Tensor
    weight: Weight
    bias: Weight | None = None
    residual: Tensor | None = None
    # A factor of the whole matrix, which formats with a narrow range of scales need.
    gain: float = 1.0


@dataclass(frozen=True)
class Rope(BaseOp):
    x: Tensor
    head_size: int
    rotation: Rotation


@dataclass(frozen=True)
class Attention(BaseOp):
    """Writes the new keys and values to the cache, then attends to what the cache holds."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    cache: KeyValueCache
    scale: float
    # If not, a token also sees the later tokens of its chunk.
    causal: bool = True


@dataclass(frozen=True)
class Activation(BaseOp):
    x: Tensor
    kind: ActivationKind
    times: Tensor | None


@dataclass(frozen=True)
class Add(BaseOp):
    left: Tensor
    right: Tensor


@dataclass(frozen=True)
class PickOutputs(BaseOp):
    x: Tensor


Op = Embed | Norm | Linear | Rope | Attention | Activation | Add | PickOutputs


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    context_length: int
    cache_groups: tuple[CacheGroup, ...]
    # An embedding model's output has a row for every token, and this makes them one.
    pooling: Pooling | None = None
    # What whoever loads the model should know.
    notes: tuple[str, ...] = ()

    def group_of(self, cache: KeyValueCache) -> int:
        return [group.retention for group in self.cache_groups].index(cache.retention)

    @property
    def output(self) -> Tensor:
        return self.ops[-1].out

    @property
    def gives_logits(self) -> bool:
        return self.pooling is None and self.output.rows is Rows.OUTPUTS

    @cached_property
    def vocabulary_size(self) -> int:
        return next(op.table.rows for op in self.ops if isinstance(op, Embed))

    @property
    def attention_cost(self) -> float:
        """Multiply-adds per token of context, as a share of those that a token costs anyway."""
        attending = sum(2 * op.queries.width for op in self.ops if isinstance(op, Attention))
        products = sum(
            op.weight.rows * op.weight.columns
            for op in self.ops
            if isinstance(op, Linear) and op.out.rows is Rows.TOKENS
        )
        return attending / products
