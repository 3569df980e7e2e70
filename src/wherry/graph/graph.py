"""A whole model: its ops in order, and what follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

from wherry.graph.ops import Attention, Cache, Embed, Linear, MoeDispatch, Op, Rope, Rows, Tensor
from wherry.protocol.step import CacheGroup, Capacity
from wherry.system.files import FileStamp

Pooling = Literal["mean", "first", "last", "rank"]


@dataclass(frozen=True, eq=False)
class Graph:
    # The embeddings go with the first layer, and the output head with the last.
    layers: tuple[tuple[Op, ...], ...]
    # Tensors whose rows a step may give, side by side: "embeddings", and perhaps others.
    inputs: Mapping[str, Tensor]
    # Tensors that outlast a step: "logits", or a pooling model's "embeddings". For a draft head,
    # "hidden" has the last layer's normed rows.
    outputs: Mapping[str, Tensor]
    context_length: int
    cache_groups: tuple[CacheGroup, ...]
    # An embedding model's output has a row for every token, and this makes them one.
    pooling: Pooling | None = None
    # What whoever loads the model should know.
    notes: tuple[str, ...] = ()
    # The files that hold its weights.
    sources: tuple[FileStamp, ...] = ()
    # The most tokens in a block of a chunk, if a step may have any.
    longest_block: int = 0

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        return tuple(op for layer in self.layers for op in layer)

    @cached_property
    def places(self) -> dict[Tensor, int]:
        """For each tensor, the place among `ops` of the one that writes it."""
        return {op.out: place for place, op in enumerate(self.ops)}

    def max_rows(self, rows: Rows, capacity: Capacity) -> int:
        if rows is Rows.OUTPUTS:
            return capacity.step_outputs
        return capacity.step_tokens * (self.experts_used if rows is Rows.EXPERT_TOKENS else 1)

    @cached_property
    def experts_used(self) -> int:
        """The number of experts that each token uses, which is the same in every layer."""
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
    def axes(self) -> int:
        """The number of positions that a token has."""
        return 3 if any(isinstance(op, Rope) and op.rope_config.axes for op in self.ops) else 1

    @cached_property
    def input_columns(self) -> dict[Tensor, slice]:
        """Each input's part of a row that a step gives."""
        ends = accumulate(tensor.width for tensor in self.inputs.values())
        return {
            t: slice(end - t.width, end) for t, end in zip(self.inputs.values(), ends, strict=True)
        }

    @cached_property
    def reads_whole_texts(self) -> bool:
        """True if a text must be computed in one step, with an output for every token."""
        is_causal = all(op.causal for op in self.ops if isinstance(op, Attention))
        return self.pooling is not None and not (self.pooling == "last" and is_causal)

    def group_of(self, cache: Cache) -> int:
        return [group.kind for group in self.cache_groups].index(cache.kind)

    @property
    def output(self) -> Tensor:
        """The port whose rows a step returns."""
        return self.outputs["logits" if self.gives_logits else "embeddings"]

    @property
    def gives_logits(self) -> bool:
        return "logits" in self.outputs

    @property
    def side_outputs(self) -> tuple[Tensor, ...]:
        """The ports that are read from a back end after its step."""
        return tuple(tensor for tensor in self.outputs.values() if tensor is not self.output)

    @cached_property
    def vocabulary_size(self) -> int:
        tables = (op.table for op in self.ops if isinstance(op, Embed) and op.by == "token")
        return min((table.rows for table in tables), default=1)

    @property
    def attention_cost(self) -> float:
        """Multiply-adds per token of context, as a share of those that a token costs anyway."""
        attention = (op for op in self.ops if isinstance(op, Attention))
        scores = sum(op.queries.width + op.out.width for op in attention)
        multiply_adds = sum(
            op.multiply_adds
            for op in self.ops
            if isinstance(op, Linear) and op.out.rows is not Rows.OUTPUTS
        )
        return scores / multiply_adds
