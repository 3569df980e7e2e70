"""The memory that a graph needs on each kind of device, worked out from the file's header alone."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from wherry.backends.devices import CPU, Driver, Speed
from wherry.backends.drivers import drivers_for
from wherry.backends.gpu.fusion import left_to_the_cpu
from wherry.config import EngineConfig
from wherry.graph.cost import CostModel
from wherry.graph.graph import Graph
from wherry.graph.memory import workspace_bytes
from wherry.graph.ops import Linear, Op
from wherry.graph.stages import is_experts, page_layout, placed_layers
from wherry.protocol.step import (
    MAX_DRAFT_TOKENS,
    PAGE_TOKENS,
    CacheGroup,
    Capacity,
    Chunk,
    RecurrentState,
    cache_bytes_for,
)
from wherry.units import ceil_div
from wherry.weights.tensor import Weight

# Enough to hide the reading of the weights behind arithmetic, and a whole number of tiles.
_HOST_STEP_TOKENS, _GPU_STEP_TOKENS = 192, 1024
# The tokenizer takes this much for each of its tokens.
_BYTES_A_TOKEN = 700
# The cache stops growing when it could hold this many full contexts, or this many tokens, and
# this many recurrent states.
_AMPLE_CONTEXTS, _AMPLE_TOKENS, _AMPLE_STATES = 4, 4096, 256
# A draft model's cache, or a draft head's, holds this many tokens for all sequences together.
_DRAFT_CONTEXT, _DRAFT_HEAD_CONTEXT = 16384, 65536
# The tokens of a usual request.
_USUAL_PROMPT, _USUAL_REPLY = 1024, 256


class Layer(NamedTuple):
    # By driver: bytes by the tensor's name, since two layers may share one.
    weights: dict[str, dict[str, int]]
    # Its part of each group's pages.
    page_bytes: tuple[int, ...]
    experts: frozenset[str] = frozenset()

    def part(self, of_experts: bool) -> "Layer":
        """The layer's experts alone, or all the rest of it."""
        weights = {
            driver: {name: n for name, n in sizes.items() if (name in self.experts) == of_experts}
            for driver, sizes in self.weights.items()
        }
        return Layer(weights, tuple(0 if of_experts else n for n in self.page_bytes))


class Stepping(NamedTuple):
    # With no cache, and the longest context.
    capacity: Capacity
    workspace_bytes: int


class Cost(NamedTuple):
    """The memory that some layers take on one device."""

    weights: int
    workspace: int
    # The part of every byte of the cache that lies with them.
    cache_share: float

    @property
    def fixed_bytes(self) -> int:
        return self.weights + self.workspace

    def plus(self, other: "Cost") -> "Cost":
        share = self.cache_share + other.cache_share
        return Cost(self.weights + other.weights, self.workspace + other.workspace, share)

    def total(self, cache_bytes: int) -> int:
        return self.fixed_bytes + round(self.cache_share * cache_bytes)

    def cache_within(self, room: int) -> float:
        spare = room - self.fixed_bytes
        return spare / self.cache_share if self.cache_share else math.copysign(math.inf, spare)


class Effort(NamedTuple):
    """The work of a usual request, by which devices are compared."""

    multiply_adds: int
    decode_bytes: int
    ops: int

    @classmethod
    def of(cls, graph: Graph) -> Self:
        cost_model, replies = CostModel(graph.ops), _USUAL_REPLY * graph.gives_logits
        prefill = cost_model.of([Chunk(range(_USUAL_PROMPT), 0, ())])
        decode = cost_model.of([Chunk([0], _USUAL_PROMPT, (), 1)])
        return cls(prefill.operations // 2, replies * decode.bytes, (1 + replies) * len(graph.ops))

    def seconds(self, speed: Speed) -> float:
        prefill = self.multiply_adds / speed.multiply_adds_per_second
        # Devices fuse about every other op.
        return (
            prefill + self.decode_bytes / speed.bytes_per_second + self.ops * speed.op_seconds / 2
        )


@dataclass(frozen=True)
class MemoryEstimate:
    layers: tuple[Layer, ...]
    groups: tuple[CacheGroup, ...]
    trained_context: int
    tokenizer_bytes: int
    drivers: Mapping[str, Driver]
    # One holds if the processor runs any of the model, and the other if GPUs run all of it.
    host_stepping: Stepping
    gpu_stepping: Stepping
    # The cap on repacked weights on disk.
    weight_cache_bytes: int
    effort: Effort
    # What the processor runs beside `layers`, wherever they are, and the names of those parts.
    host_part: tuple[Layer, ...] = ()
    host_part_names: tuple[str, ...] = ()
    # A draft model counts as a part of the last layer, or as the processor's if it needs that.
    draft_capacity: Capacity | None = None

    @classmethod
    def of(cls, graph: Graph, config: EngineConfig, draft: Graph | None = None) -> Self:
        drivers, capacity = drivers_for(config), None
        left = left_to_the_cpu(graph)
        portable = ([op for op in ops if op.out not in left] for ops in placed_layers(graph))
        layers = [_layer(graph, ops, drivers) for ops in portable]
        host_ops = [op for op in graph.ops if op.out in left]
        host_part = [_layer(graph, host_ops, drivers)] if host_ops else []
        if draft:
            small = cls.of(draft, config)
            stepping, context = small.host_stepping, min(_DRAFT_CONTEXT, draft.context_length)
            if draft.side_outputs:
                context = min(_DRAFT_HEAD_CONTEXT, draft.context_length)
            cache = small.cache_bytes(context, stepping)
            capacity = replace(stepping.capacity, context=context, cache_bytes=cache)
            if small.host_part and not host_part:
                host_part = [_layer(graph, [], drivers)]
            for driver, sizes in (host_part if small.host_part else layers)[-1].weights.items():
                cost = small.cost(small.layers + small.host_part, stepping, driver)
                sizes["the draft model"] = cost.total(cache)
                if driver == CPU:
                    sizes["the draft model"] -= sum(
                        w.size for w in _matrices(graph) & _matrices(draft)
                    )
        return cls(
            tuple(layers),
            graph.cache_groups,
            graph.context_length,
            _BYTES_A_TOKEN * graph.vocabulary_size,
            drivers,
            _stepping(graph, config.max_sequences, _HOST_STEP_TOKENS),
            _stepping(graph, config.max_sequences, _GPU_STEP_TOKENS),
            config.weight_cache_bytes,
            Effort.of(graph),
            tuple(host_part),
            tuple(dict.fromkeys(left.values())),
            capacity,
        )

    def runtime_bytes(self, drivers: Iterable[str]) -> int:
        """The host's bytes that a runner takes beside the model, if it uses those drivers."""
        return self.tokenizer_bytes + sum(self.drivers[name].runtime_bytes for name in set(drivers))

    def without_experts(self, count: int) -> "MemoryEstimate":
        """The estimate without the experts of the first `count` layers."""
        lighter = (layer.part(of_experts=False) for layer in self.layers[:count])
        return replace(
            self, layers=(*lighter, *self.layers[count:]), gpu_stepping=self.host_stepping
        )

    def cost(self, layers: Sequence[Layer], stepping: Stepping, driver: str) -> Cost:
        if not layers:
            return Cost(0, 0, 0.0)
        sizes = {name: size for layer in layers for name, size in layer.weights[driver].items()}
        shares = (
            sum(layer.page_bytes[n] for layer in layers) / group.page_bytes
            for n, group in enumerate(self.groups)
        )
        workspace = stepping.workspace_bytes + self.drivers[driver].slack_bytes
        return Cost(sum(sizes.values()), workspace, max(shares, default=0.0))

    def cache_bytes(self, context: int, stepping: Stepping) -> int:
        """The smallest cache that can serve one request of that length."""
        context = min(context, self.trained_context)
        return cache_bytes_for(self.groups, context, stepping.capacity.step_tokens)

    @property
    def ample_cache_bytes(self) -> int:
        # Each request may need a page for a copy.
        tokens = max(_AMPLE_CONTEXTS * (self.trained_context + PAGE_TOKENS), _AMPLE_TOKENS)
        recurrent = [g.page_bytes for g in self.groups if isinstance(g.kind, RecurrentState)]
        paged = sum(group.page_bytes for group in self.groups) - sum(recurrent)
        return ceil_div(tokens, PAGE_TOKENS) * paged + _AMPLE_STATES * sum(recurrent)


def _matrices(graph: Graph) -> set[Weight]:
    return {op.weight for op in graph.ops if isinstance(op, Linear)}


def _layer(graph: Graph, ops: list[Op], drivers: Mapping[str, Driver]) -> Layer:
    uses = [(weight, op) for op in ops for weight in op.parts(Weight)]
    weights = {
        name: {w.name: size for w, op in uses if (size := driver.weight_bytes(w, op))}
        for name, driver in drivers.items()
    }
    experts = frozenset(weight.name for weight, op in uses if is_experts(op))
    return Layer(weights, page_layout(graph, ops).sizes, experts)


def _stepping(graph: Graph, sequences: int, tokens: int) -> Stepping:
    if graph.reads_whole_texts:
        most = outputs = max(tokens, graph.context_length)
    else:
        tokens = max(tokens, 2 * sequences)
        most = tokens + graph.longest_block
        outputs = sequences + MAX_DRAFT_TOKENS
    capacity = Capacity(most, outputs, sequences, graph.context_length, 0, batch_tokens=tokens)
    return Stepping(capacity, workspace_bytes(graph, capacity))
