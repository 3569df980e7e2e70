"""A whole model: its ops in order, and what follows from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from wherry.graph.ops import Attention, Cache, Embed, Linear, MoeDispatch, Op, Rope, Rows, Tensor
from wherry.protocol.step import CacheGroup, Capacity

Pooling = Literal["mean", "first", "last", "rank"]


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    context_length: int
    cache_groups: tuple[CacheGroup, ...]
    # An embedding model's output has a row for every token, and this makes them one.
    pooling: Pooling | None = None
    # What whoever loads the model should know.
    notes: tuple[str, ...] = ()

    def max_rows(self, rows: Rows, capacity: Capacity) -> int:
        if rows is Rows.OUTPUTS:
            return capacity.step_outputs
        return capacity.step_tokens * (self.experts_used if rows is Rows.EXPERT_TOKENS else 1)

    @cached_property
    def experts_used(self) -> int:
        """By each token. It is the same in every layer."""
        return next((op.routing.used for op in self.ops if isinstance(op, MoeDispatch)), 0)

    @cached_property
    def attending_rows(self) -> tuple[Rows, ...]:
        """The kinds of rows that have queries."""
        kinds = (op.out.rows for op in self.ops if isinstance(op, Attention))
        return tuple(dict.fromkeys((Rows.TOKENS, *kinds)))

    @cached_property
    def long_after(self) -> int | None:
        return next((op.rope_config.long_after for op in self.ops if isinstance(op, Rope)), None)

    @cached_property
    def reads_whole_texts(self) -> bool:
        """Whether a text must be computed in one step, with an output for every token."""
        is_causal = all(op.causal for op in self.ops if isinstance(op, Attention))
        return self.pooling is not None and not (self.pooling == "last" and is_causal)

    def group_of(self, cache: Cache) -> int:
        return [group.kind for group in self.cache_groups].index(cache.kind)

    @property
    def output(self) -> Tensor:
        return self.ops[-1].out

    @property
    def gives_logits(self) -> bool:
        return self.pooling is None and self.output.rows is Rows.OUTPUTS

    @cached_property
    def vocabulary_size(self) -> int:
        return min(op.table.rows for op in self.ops if isinstance(op, Embed) and op.by == "token")

    @property
    def attention_cost(self) -> float:
        """Multiply-adds per token of context, as a share of those that a token costs anyway."""
        attending = sum(2 * op.queries.width for op in self.ops if isinstance(op, Attention))
        products = sum(
            op.out.width * op.x.width * (op.routing.used if op.routing else 1)
            for op in self.ops
            if isinstance(op, Linear) and op.out.rows is not Rows.OUTPUTS
        )
        return attending / products
