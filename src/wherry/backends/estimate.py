"""The memory that a graph needs on each kind of device, worked out from the file's header alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from wherry.backends.cuda.packing import packing_for
from wherry.graph.graph import Graph
from wherry.graph.memory import workspace_bytes
from wherry.graph.ops import Embed, Linear, Op
from wherry.graph.stages import is_experts, layers_of, page_layout
from wherry.protocol.step import MAX_DRAFT_TOKENS, PAGE_TOKENS, CacheGroup, Capacity, RecurrentState
from wherry.units import ceil_div
from wherry.weights.tensor import Weight

# Enough to hide the reading of the weights behind arithmetic, and a whole number of tiles.
_HOST_STEP_TOKENS, _GPU_STEP_TOKENS = 192, 1024
# The interpreter, its libraries and compiled kernels; and the tokenizer, for each of its tokens.
# Machines differ by some 30 MB, so this is the middle of those that were measured.
_RUNTIME_BYTES, _BYTES_A_TOKEN = 145_000_000, 700
# What PyTorch, Triton and NVIDIA's driver add to that.
CUDA_RUNTIME_BYTES = 1_000_000_000
# On a GPU: kernels, captured graphs, the repacking of weights, and the allocator's rounding.
_GPU_SLACK_BYTES = 300_000_000
# The cache stops growing when it could hold this many full contexts, or this many tokens, and
# this many recurrent states.
_AMPLE_CONTEXTS, _AMPLE_TOKENS, _AMPLE_STATES = 4, 4096, 256
# A draft model's cache holds this many tokens, for all of its sequences together.
_DRAFT_CONTEXT = 16384


class Layer(NamedTuple):
    # Bytes by the tensor's name, since two layers may share one.
    on_host: dict[str, int]
    on_gpu: dict[str, int]
    # Its part of each group's pages.
    page_bytes: tuple[int, ...]
    experts: frozenset[str] = frozenset()

    def part(self, of_experts: bool) -> "Layer":
        """Its experts alone, or all the rest."""
        on_host, on_gpu = (
            {name: size for name, size in sizes.items() if (name in self.experts) == of_experts}
            for sizes in (self.on_host, self.on_gpu)
        )
        return Layer(on_host, on_gpu, tuple(0 if of_experts else n for n in self.page_bytes))


class Stepping(NamedTuple):
    # All but the context and the cache, which depend on the grant.
    capacity: Capacity
    workspace_bytes: int


class Cost(NamedTuple):
    """Of some layers, on one device."""

    weights: int
    workspace: int
    # The part of every byte of the cache that lies with them.
    cache_share: float

    @property
    def fixed_bytes(self) -> int:
        return self.weights + self.workspace

    def total(self, cache_bytes: int) -> int:
        return self.fixed_bytes + round(self.cache_share * cache_bytes)

    def cache_within(self, room: int) -> float:
        spare = room - self.fixed_bytes
        return spare / self.cache_share if self.cache_share else spare * float("inf")


@dataclass(frozen=True)
class MemoryEstimate:
    layers: tuple[Layer, ...]
    groups: tuple[CacheGroup, ...]
    trained_context: int
    runtime_bytes: int
    # If the processor runs any of the model, and if GPUs run all of it.
    host_stepping: Stepping
    gpu_stepping: Stepping
    # A draft model runs where the last layer does, and counts as a part of it.
    draft_capacity: Capacity | None = None

    @classmethod
    def of(cls, graph: Graph, sequences: int, draft: Graph | None = None) -> "MemoryEstimate":
        layers, capacity = [_layer(graph, ops) for ops in layers_of(graph)], None
        if draft:
            small = cls.of(draft, sequences)
            stepping, context = small.host_stepping, min(_DRAFT_CONTEXT, draft.context_length)
            cache = small.cache_bytes(context, stepping)
            capacity = replace(stepping.capacity, context=context, cache_bytes=cache)
            for sizes, is_gpu in ((layers[-1].on_host, False), (layers[-1].on_gpu, True)):
                sizes["the draft model"] = small.cost(small.layers, stepping, is_gpu).total(cache)
        return cls(
            tuple(layers),
            graph.cache_groups,
            graph.context_length,
            _RUNTIME_BYTES + _BYTES_A_TOKEN * graph.vocabulary_size,
            _stepping(graph, sequences, _HOST_STEP_TOKENS),
            _stepping(graph, sequences, _GPU_STEP_TOKENS),
            capacity,
        )

    def without_experts(self, count: int) -> "MemoryEstimate":
        """Those of the first `count` layers."""
        lighter = (layer.part(of_experts=False) for layer in self.layers[:count])
        return replace(
            self, layers=(*lighter, *self.layers[count:]), gpu_stepping=self.host_stepping
        )

    def cost(self, layers: Sequence[Layer], stepping: Stepping, is_gpu: bool) -> Cost:
        if not layers:
            return Cost(0, 0, 0.0)
        held = (layer.on_gpu if is_gpu else layer.on_host for layer in layers)
        sizes = {name: size for weights in held for name, size in weights.items()}
        shares = (
            sum(layer.page_bytes[n] for layer in layers) / group.page_bytes
            for n, group in enumerate(self.groups)
        )
        workspace = stepping.workspace_bytes + _GPU_SLACK_BYTES * is_gpu
        return Cost(sum(sizes.values()), workspace, max(shares, default=0.0))

    def cache_bytes(self, context: int, stepping: Stepping) -> int:
        """The least that can serve one request of that length."""
        context, step_tokens = min(context, self.trained_context), stepping.capacity.step_tokens
        return sum(g.most_pages(context, step_tokens) * g.page_bytes for g in self.groups)

    @property
    def ample_cache_bytes(self) -> int:
        # Each request may need a page for a copy.
        tokens = max(_AMPLE_CONTEXTS * (self.trained_context + PAGE_TOKENS), _AMPLE_TOKENS)
        recurrent = [g.page_bytes for g in self.groups if isinstance(g.kind, RecurrentState)]
        paged = sum(group.page_bytes for group in self.groups) - sum(recurrent)
        return ceil_div(tokens, PAGE_TOKENS) * paged + _AMPLE_STATES * sum(recurrent)


def _layer(graph: Graph, ops: list[Op]) -> Layer:
    # On the host, embedding tables stay in the file's mapping, which the system can reclaim.
    on_host = {w.name: w.size for w in _weights(op for op in ops if not isinstance(op, Embed))}
    on_gpu = {
        w.name: packing_for(w.format).size(w.rows, w.columns)
        if _is_matrix(w, op)
        else 4 * w.rows * w.columns
        for op in ops
        for w in op.parts(Weight)
    }
    experts = frozenset(weight.name for weight in _weights(filter(is_experts, ops)))
    return Layer(on_host, on_gpu, page_layout(graph, ops).sizes, experts)


def _is_matrix(weight: Weight, op: Op) -> bool:
    return isinstance(op, Embed) or (isinstance(op, Linear) and weight is op.weight)


def _weights(ops: Iterable[Op]) -> list[Weight]:
    return [weight for op in ops for weight in op.parts(Weight)]


def _stepping(graph: Graph, sequences: int, tokens: int) -> Stepping:
    if graph.reads_whole_texts:
        tokens = outputs = max(tokens, graph.context_length)
    else:
        tokens, outputs = max(tokens, 2 * sequences), sequences + MAX_DRAFT_TOKENS
    capacity = Capacity(tokens, outputs, sequences, context=0, cache_bytes=0)
    return Stepping(capacity, workspace_bytes(graph, capacity))
