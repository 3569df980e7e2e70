"""Builds a graph from a file's tensors, checking every shape before a kernel can see it."""

from collections import Counter
from dataclasses import replace

import numpy as np

from wherry.config import CacheFormat
from wherry.graph import ops
from wherry.graph.graph import Graph, Pooling
from wherry.graph.ops import (
    ActivationKind,
    Cache,
    KeyValueCache,
    Op,
    RopeConfig,
    Routing,
    Rows,
    State,
    Tensor,
)
from wherry.graph.passes import fuse_residuals, select_rows
from wherry.graph.tensors import OTHER_MODELS, FileTensors
from wherry.protocol.step import CacheGroup, CacheKind
from wherry.weights.derived import constant
from wherry.weights.gguf_file import GgufFile
from wherry.weights.tensor import Weight
from wherry.weights.widen import widening_notes

# Larger ones would not fit the kernels' stacks, and no model has them.
_MAX_HEAD_SIZE, _MAX_GQA_RATIO, _MAX_EXPERTS, _MAX_EXPERTS_USED, _MAX_TAPS = 1024, 128, 1024, 32, 8
# Each expert's rows must fill whole panels.
_EXPERT_ROWS = 32
_MAMBA_VECTORS = "a", "dt.bias", "d"


class GraphBuilder(FileTensors):
    """Methods take a tensor's GGUF name without `.weight`, and use its `.bias` if there is one."""

    def __init__(
        self, file: GgufFile, cache_format: CacheFormat, others: tuple[str, ...] = OTHER_MODELS
    ) -> None:
        super().__init__(file, others)
        self.cache_format = cache_format
        self.pooling: Pooling | None = None
        # Whether a draft head will read the port "hidden", for every token.
        self.gives_hidden = False
        self._layers: list[list[Op]] = [[]]
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}

    def begin_layer(self, layer: int) -> None:
        """Starts a layer. The ops that come before layer 0 belong to it."""
        if layer:
            self._layers.append([])

    def output(self, name: str, x: Tensor) -> None:
        self._outputs[name] = x

    def token_embeddings(self, width: int, scale: float = 1.0) -> Tensor:
        """The input port "embeddings"."""
        self._inputs["embeddings"] = self.embed("token_embd", width, scale)
        return self._inputs["embeddings"]

    def input(self, name: str, width: int) -> Tensor:
        """An input port, which is zero for the tokens that a step gives no row for."""
        zeros = constant(name, np.zeros((1, width)))
        self._inputs[name] = self._add(ops.Embed(Tensor(width), zeros, "token_type"))
        return self._inputs[name]

    def embed(self, name: str, width: int, scale: float = 1.0) -> Tensor:
        table = self.weight(f"{name}.weight", None, width)
        return self._add(ops.Embed(Tensor(width), table, scale=scale * self._own_scale(name)))

    def embed_position(self, name: str, width: int) -> Tensor:
        table = self.weight(f"{name}.weight", None, width)
        if table.rows < self.metadata.size("context_length"):
            raise self.metadata.damaged(f"{name} is shorter than its context")
        return self._add(ops.Embed(Tensor(width), table, "position"))

    def embed_token_type(self, name: str, width: int) -> Tensor:
        """A model that has only one type gives it to both texts of a pair."""
        weight = self._runnable(f"{name}.weight")
        if weight.rows == 1:
            weight = constant(weight.name, np.tile(weight.floats().ravel(), (2, 1)))
        self.put(f"{name}.weight", weight)
        table = self.weight(f"{name}.weight", None, width)
        return self._add(ops.Embed(Tensor(width), table, "token_type"))

    def layer_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        weight, bias = (self.weight(f"{name}.{part}", x.width) for part in ("weight", "bias"))
        return self._add(ops.Norm(_like(x), x, weight, epsilon, bias))

    def default_bias(self, name: str, width: int) -> None:
        """Gives a layer norm a bias of zeros, unless it has one."""
        if not self.optional(f"{name}.bias", width):
            self.put(f"{name}.bias", constant(f"{name}.bias", np.zeros(width)))

    def rms_norm(self, name: str, x: Tensor, epsilon: float, width: int | None = None) -> Tensor:
        return self.norm_by(self.weight(f"{name}.weight", width or x.width), x, epsilon)

    def norm_by(self, weight: Weight | int, x: Tensor, epsilon: float) -> Tensor:
        """An RMS norm by that weight. A number stands for that many ones."""
        weight = constant("ones", np.ones(weight)) if isinstance(weight, int) else weight
        return self._add(ops.Norm(_like(x), x, weight, epsilon))

    def linear(self, name: str, x: Tensor, width: int | None = None, scale: float = 1.0) -> Tensor:
        weight = self.weight(f"{name}.weight", width, x.width)
        bias, scale = self.optional(f"{name}.bias", weight.rows), scale * self._own_scale(name)
        return self._add(ops.Linear(Tensor(weight.rows, x.rows), x, weight, bias, scale=scale))

    def linear_by_head(self, name: str, x: Tensor, heads: int, size: int | None = None) -> Tensor:
        weight = self.weight(f"{name}.weight", heads, size, x.width // heads)
        if any(side % _EXPERT_ROWS for side in weight.shape[1:]):
            raise self.metadata.damaged(f"the sides of {name} are no multiples of {_EXPERT_ROWS}")
        out, scale = Tensor(weight.rows, x.rows), self._own_scale(name)
        return self._add(ops.Linear(out, x, weight, scale=scale, heads=heads))

    def join_heads(self, left: Tensor, right: Tensor, heads: int) -> Tensor:
        return self._add(ops.JoinHeads(Tensor(left.width + right.width), left, right, heads))

    def rope(self, x: Tensor, head_size: int, rope_config: RopeConfig) -> Tensor:
        return self._add(ops.Rope(_like(x), x, head_size, rope_config))

    def attention(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        cache: KeyValueCache,
        *,
        causal: bool = True,
        scale: float | None = None,
        sinks: str | None = None,
        blocks: ops.Blocks = ops.Blocks.IGNORED,
        cap: float = 0.0,
        position_bias: Weight | None = None,
    ) -> Tensor:
        gqa_ratio, rest = divmod(queries.width, cache.heads * cache.head_size)
        if rest or gqa_ratio > _MAX_GQA_RATIO:
            raise self.metadata.damaged("its query heads do not divide among its key heads")
        if cache.head_size % 2 or cache.head_size > _MAX_HEAD_SIZE:
            raise self.metadata.damaged(f"its heads have the impossible size {cache.head_size}")
        scale = scale or cache.head_size**-0.5
        own = self.weight(f"{sinks}.weight", cache.heads * gqa_ratio) if sinks else None
        out = Tensor(cache.heads * gqa_ratio * cache.value_size, queries.rows)
        op = ops.Attention(out, queries, keys, values, cache, scale, causal, own, blocks)
        return self._add(replace(op, cap=cap, position_bias=position_bias))

    def causal_conv1d(self, name: str, x: Tensor, has_silu: bool = True) -> Tensor:
        taps = self.weight(f"{name}.weight", x.width, None)
        if not 1 < taps.columns <= _MAX_TAPS:
            raise self.metadata.damaged(f"{name} has the impossible length {taps.columns}")
        state = State(name, (taps.columns - 1) * x.width)
        bias = self.optional(f"{name}.bias", x.width)
        return self._add(ops.CausalConv1d(_like(x), x, taps, state, bias, has_silu))

    def mamba2(self, block: str, x: Tensor, steps: Tensor, gate: Tensor, groups: int) -> Tensor:
        heads, (size, rest) = steps.width, divmod(x.width - gate.width, 2 * groups)
        if rest or heads % groups or gate.width % (8 * heads) or size > _MAX_HEAD_SIZE:
            raise self.metadata.damaged("the heads of its recurrent layers do not fit together")
        rates, biases, skips = (self.vector(f"{block}.ssm_{n}", heads) for n in _MAMBA_VECTORS)
        state = State(rates.name, gate.width * size)
        op = ops.Mamba2(_like(gate), x, steps, gate, rates, biases, skips, state, groups)
        return self._add(op)

    def gated_delta_net(
        self,
        x: Tensor,
        alpha: Tensor,
        beta: Tensor,
        rates: Weight,
        biases: Weight,
        size: int,
        in_turns: bool = True,
    ) -> Tensor:
        """Value heads go round the key heads in turns, or else neighbours share one."""
        heads = alpha.width
        key_heads, rest = divmod(x.width - heads * size, 2 * size)
        if rest or key_heads < 1 or heads % key_heads or size % 8 or size > _MAX_HEAD_SIZE:
            raise self.metadata.damaged("the heads of its recurrent layers do not fit together")
        state = State(rates.name, heads * size * size)
        op = ops.GatedDeltaNet(
            Tensor(heads * size), x, alpha, beta, rates, biases, state, key_heads
        )
        return self._add(op if in_turns else replace(op, repeats=heads // key_heads))

    def moe_dispatch(
        self, x: Tensor, scores: Tensor, routing: Routing, bias: Weight | None = None
    ) -> Tensor:
        """Gives a row for each of the experts that score best for each token."""
        if routing.used > min(routing.experts, _MAX_EXPERTS_USED) or routing.experts > _MAX_EXPERTS:
            raise self.metadata.damaged(f"it uses {routing.used} of {routing.experts} experts")
        size, rest = divmod(routing.experts, routing.groups)
        if routing.groups > 1 and (
            rest or size < 2 or not routing.used <= size * routing.groups_used <= routing.experts
        ):
            raise self.metadata.damaged("its experts do not divide among their groups")
        if bias and not routing.is_sigmoid:
            raise self.metadata.damaged("its router has a bias, but no sigmoid")
        out = Tensor(x.width, Rows.EXPERT_TOKENS)
        return self._add(ops.MoeDispatch(out, x, scores, routing, bias))

    def expert_linear(
        self, name: str, x: Tensor, routing: Routing, width: int | None = None
    ) -> Tensor:
        experts = routing.experts
        weight = self.weight(f"{name}.weight", experts, width, x.width)
        if (rows := weight.shape[1]) % _EXPERT_ROWS:
            raise self.metadata.damaged(f"{name} has {rows} rows, no multiple of {_EXPERT_ROWS}")
        bias, scales = (
            self.optional(f"{name}.bias", experts, rows),
            self.optional(f"{name}.scale", experts),
        )
        self.skip(f"{name}.input_scale")
        out = Tensor(rows, Rows.EXPERT_TOKENS)
        return self._add(ops.Linear(out, x, weight, bias, routing=routing, expert_scales=scales))

    def moe_combine(self, x: Tensor, routing: Routing) -> Tensor:
        return self._add(ops.MoeCombine(Tensor(x.width), x, routing))

    def activation(self, kind: ActivationKind, x: Tensor, times: Tensor | None = None) -> Tensor:
        return self._add(ops.Activation(_like(times or x), x, kind, times))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        op = ops.Activation(_like(x), x, "identity", None, after=factor)
        return x if factor == 1 else self._add(op)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._add(ops.Activation(_like(x), x, "tanh", None, 1 / cap, cap)) if cap else x

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return self._add(ops.Clamp(_like(x), x, low, high))

    def slice(self, x: Tensor, start: int, width: int) -> Tensor:
        assert start + width <= x.width
        return self._add(ops.Slice(Tensor(width, x.rows), x, start))

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return self._add(ops.Add(_like(left), left, right))

    def finish(self) -> Graph:
        self.check_all_used()
        graph, context_length = self.for_every_row(), self.metadata.size("context_length")
        # An embedder may have been trained on shorter texts than its positions allow.
        context_length = min(context_length, self.metadata.size("max_seq_length", context_length))
        whole = graph.outputs.get("hidden") if self.gives_hidden else None
        return select_rows(replace(graph, context_length=context_length), whole)

    def for_every_row(self, context_length: int = 0) -> Graph:
        """The graph so far, whose outputs have all of a step's rows. Another can be begun."""
        made = [op for layer in self._layers for op in layer]
        sizes: Counter[CacheKind] = Counter()
        for cache in dict.fromkeys(cache for op in made for cache in op.parts(Cache)):
            sizes[cache.kind] += cache.page_bytes
        groups = tuple(CacheGroup(kind, size) for kind, size in sizes.items())
        notes = widening_notes(weight for op in made for weight in op.parts(Weight))
        layers, ports = tuple(map(tuple, self._layers)), (self._inputs, self._outputs)
        graph = Graph(layers, *ports, context_length, groups, self.pooling, notes)
        self._layers, self._inputs, self._outputs = [[]], {}, {}
        return fuse_residuals(graph)

    def _own_scale(self, name: str) -> float:
        # It serves engines that round activations to four bits too.
        self.skip(f"{name}.input_scale")
        return own.floats().item() if (own := self.optional(f"{name}.scale", 1)) else 1.0

    def _add(self, op: Op) -> Tensor:
        self._layers[-1].append(op)
        return op.out


def _like(x: Tensor) -> Tensor:
    return Tensor(x.width, x.rows)
