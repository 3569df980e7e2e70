"""The blocks from which a family's file composes its model.

A block uses tensors that only some models have, such as experts or heads' norms, if they are there.
"""

from collections.abc import Callable, Iterable
from functools import reduce

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import ActivationKind, Blocks, KeyValueCache, RopeConfig, Routing, Tensor
from wherry.models.decoder_config import SIGMOID_ROUTER, in_halves
from wherry.models.hparams import Hparams
from wherry.models.pooling import pooling_of
from wherry.protocol.step import FullHistory, SlidingWindow
from wherry.weights.derived import Indexes, reshaped
from wherry.weights.metadata import Metadata
from wherry.weights.tensor import Weight

Block = Callable[[GraphBuilder, Tensor], Tensor]
# Gives the places of the gate's rows, and of the up projection's, in a matrix that holds both.
GateUpOrder = Callable[[int], list[Indexes]]


def chain(*blocks: Block) -> Block:
    return lambda g, x: reduce(lambda h, block: block(g, h), blocks, x)


def residual(*blocks: Block) -> Block:
    return lambda g, x: g.add(x, chain(*blocks)(g, x))


def rms_norm(name: str, hparams: Hparams) -> Block:
    return lambda g, x: g.rms_norm(name, x, hparams.epsilon)


def linear(name: str, width: int | None = None) -> Block:
    return lambda g, x: g.linear(name, x, width)


def qk_norm_rope(
    g: GraphBuilder, name: str, x: Tensor, head_size: int, hparams: Hparams, rope: RopeConfig | None
) -> Tensor:
    """A norm is of each head, or of all of them together."""
    if g.has(f"{name}_norm"):
        is_whole = g.weight(f"{name}_norm.weight", None).columns == x.width
        x = g.rms_norm(f"{name}_norm", x, hparams.epsilon, None if is_whole else head_size)
    return g.rope(x, head_size, rope) if rope else x


def attention(
    hparams: Hparams,
    layer: int,
    rope: RopeConfig | None,
    *,
    query_rope: RopeConfig | None = None,
    scale: float | None = None,
    blocks: Blocks = Blocks.IGNORED,
    cap: float = 0.0,
) -> Block:
    """Grouped-query attention, up to its output projection."""
    block, size, kv_heads = f"blk.{layer}", hparams.head_size, hparams.kv_heads(layer)

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        g.split_qkv(block, hparams.heads * size, kv_heads * size)
        q = g.linear(f"{block}.attn_q", x, hparams.heads * size)
        k, v = (g.linear(f"{block}.attn_{part}", x, kv_heads * size) for part in "kv")
        q = qk_norm_rope(g, f"{block}.attn_q", q, size, hparams, query_rope or rope)
        k = qk_norm_rope(g, f"{block}.attn_k", k, size, hparams, rope)
        sinks = f"{block}.attn_sinks" if g.has(f"{block}.attn_sinks") else None
        cache = hparams.kv_cache(layer, kv_heads, size)
        return g.attention(
            q,
            k,
            v,
            cache,
            causal=hparams.is_causal,
            scale=scale,
            sinks=sinks,
            blocks=blocks,
            cap=cap,
        )

    return run


def mlp(layer: int, activation: ActivationKind = "silu", suffix: str = "") -> Block:
    """A feed-forward block."""
    return lambda g, x: _feed_forward(g, g.linear, f"blk.{layer}.ffn_#{suffix}", x, activation)


def _feed_forward(
    g: GraphBuilder,
    project: Callable[[str, Tensor, int | None], Tensor],
    name: str,
    x: Tensor,
    activation: ActivationKind,
) -> Tensor:
    """It has a gate, unless the activation is a squared ReLU. `name` has # for the matrix."""
    gate, up, down = (name.replace("#", part) for part in ("gate", "up", "down"))
    if activation == "relu_squared":
        return project(down, g.activation(activation, project(up, x, None)), x.width)
    gates = project(gate, x, None)
    return project(down, g.activation(activation, gates, project(up, x, gates.width)), x.width)


def moe(
    layer: int,
    activation: ActivationKind = "silu",
    order: GateUpOrder = in_halves,
    scores: Tensor | None = None,
) -> Block:
    """A mixture of experts. Unless `scores` are given, its router reads what its experts do."""
    name = f"blk.{layer}.ffn"

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        routed_by = scores or g.linear(f"{name}_gate_inp", x)
        if g.has(fused := f"{name}_gate_up_exps"):
            gates, ups = order(g.weight(f"{fused}.weight", None, None, None).shape[1])
            g.split(fused, {f"{name}_gate_exps": gates, f"{name}_up_exps": ups})
        routing = _routing(g.metadata, routed_by.width)
        bias = g.optional(f"blk.{layer}.exp_probs_b.bias", routing.experts)
        rows = g.moe_dispatch(x, routed_by, routing, bias)

        def project(name: str, x: Tensor, width: int | None) -> Tensor:
            return g.expert_linear(name, x, routing, width)

        down = _feed_forward(g, project, f"{name}_#_exps", rows, activation)
        factor = g.metadata.number("expert_weights_scale", 1) or 1
        return g.scale(g.moe_combine(down, routing), factor)

    return run


def _routing(metadata: Metadata, experts: int) -> Routing:
    groups = metadata.integer("expert_group_count", 1)
    used = metadata.size("expert_group_used_count") if groups > 1 else 1
    return Routing(
        experts,
        metadata.size("expert_used_count"),
        metadata.flag("expert_weights_norm", metadata.flag("norm_top_k_prob", True)),
        metadata.integer("expert_gating_func", 0) == SIGMOID_ROUTER,
        *((groups, used) if used < groups else (1, 1)),
    )


def mlp_or_moe(layer: int) -> Block:
    """Experts may have a shared one beside them, and that a gate."""
    name = f"blk.{layer}.ffn_gate_inp"

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        routed = (moe if g.has(name) else mlp)(layer)(g, x)
        if not g.has(f"blk.{layer}.ffn_up_shexp"):
            return routed
        if not (gate := g.take(f"{name}_shexp.weight")):
            return g.add(routed, mlp(layer, suffix="_shexp")(g, x))
        g.put(f"{name}_shexp.weight", reshaped(gate, gate.rows, gate.columns))
        share = g.linear(f"{name}_shexp", x, 1)
        return g.add(routed, g.activation("sigmoid", share, mlp(layer, suffix="_shexp")(g, x)))

    return run


def pre_norm_layer(
    hparams: Hparams,
    layer: int,
    mixer: Block,
    feed_forward: Block,
    *,
    mixer_output: str = "attn_output",
    ffn_norm: str = "ffn_norm",
) -> Block:
    """Llama's layer. `mixer` is attention, or whatever takes its place."""
    block = f"blk.{layer}"
    projection = linear(f"{block}.{mixer_output}", hparams.width)
    return chain(
        residual(rms_norm(f"{block}.attn_norm", hparams), mixer, projection),
        residual(rms_norm(f"{block}.{ffn_norm}", hparams), feed_forward),
    )


def stack(g: GraphBuilder, x: Tensor, layers: Iterable[Block]) -> Tensor:
    for n, layer in enumerate(layers):
        g.begin_layer(n)
        x = layer(g, x)
    return x


def decoder(
    g: GraphBuilder,
    hparams: Hparams,
    x: Tensor,
    layer: Callable[[int], Block],
    *,
    logit_cap: float = 0.0,
    logit_scale: float = 1.0,
    embedding_head: Iterable[Block] = (),
) -> None:
    """Takes the embeddings `x` through the layers, to the port "logits" or "embeddings"."""
    source, g.pooling = hparams.metadata.source, pooling_of(hparams.metadata)
    if not (hparams.is_causal or g.pooling):
        raise ModelFileError(
            f"{source} is not causal, and does not say how it pools; choose a model for "
            "generating, or one that sentence-transformers saved"
        )
    if g.pooling == "rank":
        raise ModelFileError(
            f"{source} is a reranker of a family that wherry runs only for text and embeddings; "
            "choose a reranker of the bert or modern-bert family"
        )
    g.skip(*(f"blk.{n}." for n in range(hparams.layers, hparams.blocks)[:64]))
    x = stack(g, x, map(layer, range(hparams.layers)))
    x = g.rms_norm("output_norm", x, hparams.epsilon)
    if g.pooling:
        g.skip("output.")
        g.output("embeddings", chain(*embedding_head)(g, x))
    else:
        vocabulary = g.weight("token_embd.weight", None, hparams.width).rows
        logits = g.linear(output_name(g), x, vocabulary, logit_scale)
        if g.gives_hidden:
            g.output("hidden", x)
        g.output("logits", g.soft_cap(logits, logit_cap))


def output_name(g: GraphBuilder) -> str:
    return "output" if g.has("output") else "token_embd"


def post_norm_layer(layer: int, mixer: Block, feed_forward: Block, epsilon: float) -> Block:
    """BERT's layer."""
    block = f"blk.{layer}"

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        x = residual(mixer, linear(f"{block}.attn_output", x.width))(g, x)
        x = g.layer_norm(f"{block}.attn_output_norm", x, epsilon)
        return g.layer_norm(f"{block}.layer_output_norm", residual(feed_forward)(g, x), epsilon)

    return run


def encoder_attention(
    layer: int,
    heads: int,
    rope: RopeConfig | None = None,
    position_bias: Weight | None = None,
    reach: int = 0,
) -> Block:
    """Attention up to its output projection. A token sees the whole text, or `reach` either way."""
    block = f"blk.{layer}"

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        size = x.width // heads
        g.split_qkv(block, x.width, x.width)
        q, k, v = (g.linear(f"{block}.attn_{part}", x, x.width) for part in "qkv")
        if rope:
            q, k = g.rope(q, size, rope), g.rope(k, size, rope)
        kind = SlidingWindow(reach + 1) if reach else FullHistory()
        cache = KeyValueCache(block, heads, size, kind)
        return g.attention(q, k, v, cache, causal=False, position_bias=position_bias)

    return run
