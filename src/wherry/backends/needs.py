"""The memory that a graph needs on each kind of device, worked out from the file's header alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from wherry.backends.cuda.packing import packing_for
from wherry.graph.memory import workspace_bytes
from wherry.graph.ops import Embed, Graph, Op
from wherry.graph.stages import layers_of, page_layout
from wherry.step import MOST_GUESSES, PAGE_TOKENS, CacheGroup, Limits
from wherry.units import ceil_div
from wherry.weights.tensor import Weight

# Enough to hide the reading of the weights behind arithmetic, and a whole number of tiles.
_HOST_STEP_TOKENS, _CARD_STEP_TOKENS = 192, 1024
# The interpreter, its libraries, compiled kernels and a large tokenizer.
RUNTIME_BYTES = 200_000_000
# What PyTorch, Triton and NVIDIA's driver add to that.
CUDA_RUNTIME_BYTES = 1_000_000_000
# On a card: kernels, recorded graphs, the repacking of weights, and the allocator's rounding.
_CARD_SLACK_BYTES = 300_000_000
# The cache stops growing when it could hold this many full contexts, or this many tokens.
_AMPLE_CONTEXTS, _AMPLE_TOKENS = 4, 4096
# A draft model's cache holds this many tokens, for all of its sequences together.
_DRAFT_CONTEXT = 16384


class Layer(NamedTuple):
    # Bytes by the tensor's name, since two layers may share one.
    on_host: dict[str, int]
    on_card: dict[str, int]
    # Its part of each group's pages.
    page_bytes: tuple[int, ...]


class Stepping(NamedTuple):
    # All but the context and the cache, which depend on the grant.
    limits: Limits
    workspace_bytes: int


class Cost(NamedTuple):
    """Of some layers, on one device."""

    fixed_bytes: int
    # The part of every byte of the cache that lies with them.
    cache_share: float

    def total(self, cache_bytes: int) -> int:
        return self.fixed_bytes + round(self.cache_share * cache_bytes)

    def cache_within(self, room: int) -> float:
        spare = room - self.fixed_bytes
        return spare / self.cache_share if self.cache_share else spare * float("inf")


@dataclass(frozen=True)
class Needs:
    layers: tuple[Layer, ...]
    groups: tuple[CacheGroup, ...]
    trained_context: int
    # If the processor runs any of the model, and if cards run all of it.
    host_stepping: Stepping
    card_stepping: Stepping
    # A draft model runs where the last layer does, and counts as a part of it.
    draft_limits: Limits | None = None

    @classmethod
    def of(cls, graph: Graph, sequences: int, draft: Graph | None = None) -> "Needs":
        layers, limits = [_layer(graph, ops) for ops in layers_of(graph)], None
        if draft:
            small = cls.of(draft, sequences)
            stepping, context = small.host_stepping, min(_DRAFT_CONTEXT, draft.context_length)
            cache = small.cache_bytes(context, stepping)
            limits = replace(stepping.limits, context=context, cache_bytes=cache)
            for sizes, is_card in ((layers[-1].on_host, False), (layers[-1].on_card, True)):
                sizes["the draft model"] = small.cost(small.layers, stepping, is_card).total(cache)
        return cls(
            tuple(layers),
            graph.cache_groups,
            graph.context_length,
            _stepping(graph, sequences, _HOST_STEP_TOKENS),
            _stepping(graph, sequences, _CARD_STEP_TOKENS),
            limits,
        )

    def cost(self, layers: Sequence[Layer], stepping: Stepping, is_card: bool) -> Cost:
        if not layers:
            return Cost(0, 0.0)
        held = (layer.on_card if is_card else layer.on_host for layer in layers)
        sizes = {name: size for weights in held for name, size in weights.items()}
        shares = (
            sum(layer.page_bytes[n] for layer in layers) / group.page_bytes
            for n, group in enumerate(self.groups)
        )
        fixed = sum(sizes.values()) + stepping.workspace_bytes + _CARD_SLACK_BYTES * is_card
        return Cost(fixed, max(shares, default=0.0))

    def cache_bytes(self, context: int, stepping: Stepping) -> int:
        """The least that can serve one request of that length."""
        context, step_tokens = min(context, self.trained_context), stepping.limits.step_tokens
        return sum(g.most_pages(context, step_tokens) * g.page_bytes for g in self.groups)

    @property
    def ample_cache_bytes(self) -> int:
        tokens = max(_AMPLE_CONTEXTS * self.trained_context, _AMPLE_TOKENS)
        return ceil_div(tokens, PAGE_TOKENS) * sum(group.page_bytes for group in self.groups)


def _layer(graph: Graph, ops: list[Op]) -> Layer:
    # On the host, embedding tables stay in the file's mapping, which the system can reclaim.
    on_host = {w.name: w.size for w in _weights(op for op in ops if not isinstance(op, Embed))}
    on_card = {
        w.name: packing_for(w.format).size(w.rows, w.columns) if w.rows > 1 else 4 * w.columns
        for w in _weights(ops)
    }
    return Layer(on_host, on_card, page_layout(graph, ops).sizes)


def _weights(ops: Iterable[Op]) -> list[Weight]:
    return [weight for op in ops for weight in op.parts(Weight)]


def _stepping(graph: Graph, sequences: int, tokens: int) -> Stepping:
    if graph.pooling:
        # A text to embed is computed in one step.
        tokens = outputs = max(tokens, graph.context_length)
    else:
        tokens, outputs = max(tokens, 2 * sequences), sequences + MOST_GUESSES
    limits = Limits(tokens, outputs, sequences, context=0, cache_bytes=0)
    return Stepping(limits, workspace_bytes(graph, limits))
