"""The blocks from which a family's file composes its model.

A block uses tensors that only some models have, such as experts or heads' norms, if they are there.
"""

from collections.abc import Callable, Iterable
from functools import reduce

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import ActivationKind, Blocks, KeyValueCache, RopeConfig, Routing, Tensor
from wherry.models.decoder_config import in_halves
from wherry.models.hparams import Hparams
from wherry.models.pooling import pooling_of
from wherry.protocol.step import FullHistory
from wherry.weights.derived import Indexes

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
    g: GraphBuilder, name: str, x: Tensor, head_size: int, hparams: Hparams, rope: RopeConfig
) -> Tensor:
    if g.has(f"{name}_norm"):
        x = g.rms_norm(f"{name}_norm", x, hparams.epsilon, head_size)
    return g.rope(x, head_size, rope)


def attention(
    hparams: Hparams,
    layer: int,
    rope: RopeConfig,
    *,
    query_rope: RopeConfig | None = None,
    scale: float | None = None,
    blocks: Blocks = Blocks.IGNORED,
) -> Block:
    """Grouped-query attention, up to its output projection."""
    block, size, kv_heads = f"blk.{layer}", hparams.head_size, hparams.kv_heads(layer)

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        g.split_qkv(block, hparams.heads * size, kv_heads * size, x.width)
        q = g.linear(f"{block}.attn_q", x, hparams.heads * size)
        k, v = (g.linear(f"{block}.attn_{part}", x, kv_heads * size) for part in "kv")
        q = qk_norm_rope(g, f"{block}.attn_q", q, size, hparams, query_rope or rope)
        k = qk_norm_rope(g, f"{block}.attn_k", k, size, hparams, rope)
        sinks = f"{block}.attn_sinks" if g.has(f"{block}.attn_sinks") else None
        cache = hparams.kv_cache(layer, kv_heads, size)
        return g.attention(
            q, k, v, cache, causal=hparams.is_causal, scale=scale, sinks=sinks, blocks=blocks
        )

    return run


def mlp(layer: int, activation: ActivationKind = "silu", suffix: str = "") -> Block:
    """A gated feed-forward block."""

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        gate = g.linear(f"blk.{layer}.ffn_gate{suffix}", x)
        up = g.linear(f"blk.{layer}.ffn_up{suffix}", x, gate.width)
        hidden = g.activation(activation, gate, up)
        return g.linear(f"blk.{layer}.ffn_down{suffix}", hidden, x.width)

    return run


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
        used = g.metadata.size("expert_used_count")
        routing = Routing(routed_by.width, used, g.metadata.flag("norm_top_k_prob", True))
        rows = g.moe_dispatch(x, routed_by, routing)
        gate = g.expert_linear(f"{name}_gate_exps", rows, routing)
        up = g.expert_linear(f"{name}_up_exps", rows, routing, gate.width)
        hidden = g.activation(activation, gate, up)
        down = g.expert_linear(f"{name}_down_exps", hidden, routing, x.width)
        return g.moe_combine(down, routing)

    return run


def mlp_or_moe(layer: int) -> Block:
    return lambda g, x: (moe if g.has(f"blk.{layer}.ffn_gate_inp") else mlp)(layer)(g, x)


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
            "choose a reranker of the bert family"
        )
    g.skip(*(f"blk.{n}." for n in range(hparams.layers, hparams.blocks)[:64]))
    x = stack(g, x, map(layer, range(hparams.layers)))
    x = g.rms_norm("output_norm", x, hparams.epsilon)
    if g.pooling:
        g.skip("output.")
        g.output("embeddings", chain(*embedding_head)(g, x))
    else:
        vocabulary = g.weight("token_embd.weight", None, hparams.width).rows
        logits = g.linear("output" if g.has("output") else "token_embd", x, vocabulary)
        g.output("logits", g.soft_cap(logits, logit_cap))


def post_norm_layer(layer: int, mixer: Block, feed_forward: Block, epsilon: float) -> Block:
    """BERT's layer."""
    block = f"blk.{layer}"

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        x = residual(mixer, linear(f"{block}.attn_output", x.width))(g, x)
        x = g.layer_norm(f"{block}.attn_output_norm", x, epsilon)
        return g.layer_norm(f"{block}.layer_output_norm", residual(feed_forward)(g, x), epsilon)

    return run


def encoder_attention(layer: int, heads: int, rope: RopeConfig | None = None) -> Block:
    """Attention in which every token sees the whole text, up to its output projection."""
    block = f"blk.{layer}"

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        size = x.width // heads
        g.split_qkv(block, x.width, x.width, x.width)
        q, k, v = (g.linear(f"{block}.attn_{part}", x, x.width) for part in "qkv")
        if rope:
            q, k = g.rope(q, size, rope), g.rope(k, size, rope)
        return g.attention(q, k, v, KeyValueCache(block, heads, size, FullHistory()), causal=False)

    return run
