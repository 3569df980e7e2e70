"""Gemma 4: two sizes of head, shared keys and values, an input for each layer, perhaps experts."""

from dataclasses import replace

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import Blocks, KeyValueCache, RopeConfig, Tensor
from wherry.models import decoder_config, gemma3, rope
from wherry.models.blocks import (
    Block,
    chain,
    decoder,
    linear,
    moe,
    qk_norm_rope,
    residual,
    rms_norm,
)
from wherry.models.family import Conversion, Family, HparamValues, Weights, dropping
from wherry.models.hparams import Hparams
from wherry.weights.derived import constant
from wherry.weights.metadata import Metadata

_TENSOR_NAMES = (
    gemma3.TENSOR_NAMES
    | decoder_config.expert_names("experts")
    | {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
    }
    | decoder_config.in_layers(
        {
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
            "layer_scalar": "layer_output_scale.weight",
            "router.proj": "ffn_gate_inp",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_gate_inp.per_expert_scale",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            **{f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in (1, 2)},
        }
    )
)
_DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}
_ALIASES = {
    r"\.layer_scalar$": ".layer_output_scale.weight",
    r"\.attn_post_norm\.": ".post_attention_norm.",
    r"\.ffn_pre_norm\.": ".ffn_norm.",
    r"\.ffn_pre_norm_2\.": ".pre_ffw_norm_2.",
    r"\.ffn_post_norm": ".post_ffw_norm",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
}


def _build(g: GraphBuilder) -> None:
    hparams, metadata = gemma3.read_hparams(g), g.metadata
    full_rope = rope.read(g, metadata.under("rope"), metadata.size("attention.key_length"))
    x = g.token_embeddings(hparams.width, hparams.width**0.5)
    inputs = _per_layer_inputs(g, hparams, x)
    # The latest cache of the sliding layers, and that of the others.
    caches: dict[bool, KeyValueCache] = {}

    def layer(n: int) -> Block:
        mixer = _attention(hparams, n, full_rope, caches)
        blocks = [gemma3.sandwich_layer(hparams, n, mixer, _feed_forward(hparams, n))]
        if inputs:
            blocks.append(_own_input(hparams, n, inputs))
        if factor := g.optional(f"blk.{n}.layer_output_scale.weight", 1):
            blocks.append(lambda g, x: g.scale(x, factor.floats().item()))
        return chain(*blocks)

    decoder(g, hparams, x, layer, logit_cap=metadata.number("final_logit_softcapping", 0))


def _per_layer_inputs(g: GraphBuilder, hparams: Hparams, x: Tensor) -> Tensor | None:
    """The inputs of all layers, side by side."""
    if (size := hparams.metadata.integer("embedding_length_per_layer_input", 0)) <= 0:
        return None
    own = g.embed("per_layer_token_embd", hparams.layers * size, size**0.5)
    projected = g.linear("per_layer_model_proj", x, own.width, hparams.width**-0.5)
    normed = g.rms_norm("per_layer_proj_norm", projected, hparams.epsilon, size)
    return g.scale(g.add(own, normed), 0.5**0.5)


def _own_input(hparams: Hparams, layer: int, inputs: Tensor) -> Block:
    block, size = f"blk.{layer}", inputs.width // hparams.layers

    def gated(g: GraphBuilder, x: Tensor) -> Tensor:
        own = g.slice(inputs, layer * size, size)
        return g.activation(gemma3.ACTIVATION, g.linear(f"{block}.inp_gate", x, size), own)

    projection = linear(f"{block}.proj", hparams.width)
    return residual(gated, projection, rms_norm(f"{block}.post_norm", hparams))


def _attention(
    hparams: Hparams, layer: int, full_rope: RopeConfig, caches: dict[bool, KeyValueCache]
) -> Block:
    """The last layers have no keys of their own, and read the latest cache of their kind."""
    block, metadata, is_sliding = f"blk.{layer}", hparams.metadata, hparams.is_sliding(layer)
    size = metadata.size("attention.key_length_swa" if is_sliding else "attention.key_length")
    rotary = gemma3.sliding_rope(hparams, size) if is_sliding else full_rope
    # In the larger models, which have no inputs for each layer, a picture's tokens see each other.
    is_large = metadata.integer("embedding_length_per_layer_input", 0) <= 0
    sees_ahead = is_sliding and metadata.flag("attention.bidirectional_pictures", is_large)
    blocks = Blocks.SEEN if sees_ahead else Blocks.IGNORED

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        q = g.linear(f"{block}.attn_q", x, hparams.heads * size)
        q = qk_norm_rope(g, f"{block}.attn_q", q, size, hparams, rotary)
        if layer >= hparams.layers - metadata.integer("attention.shared_kv_layers", 0):
            if is_sliding not in caches:
                raise metadata.damaged(f"no layer has keys for layer {layer} to share")
            g.skip(f"{block}.attn_k", f"{block}.attn_v")
            return g.attention(q, None, None, caches[is_sliding], scale=1.0, blocks=blocks)
        heads = hparams.kv_heads(layer)
        heads = heads if is_sliding else metadata.size("attention.global_head_count_kv", heads)
        k = g.linear(f"{block}.attn_k", x, heads * size)
        v = g.linear(f"{block}.attn_v", x, k.width) if g.has(f"{block}.attn_v") else k
        k = qk_norm_rope(g, f"{block}.attn_k", k, size, hparams, rotary)
        v = g.norm_by(size, v, hparams.epsilon)
        caches[is_sliding] = hparams.kv_cache(layer, heads, size)
        return g.attention(q, k, v, caches[is_sliding], scale=1.0, blocks=blocks)

    return run


def _feed_forward(hparams: Hparams, layer: int) -> Block:
    """Any experts work beside the dense block, and their router has a norm of its own."""
    block, epsilon = f"blk.{layer}", hparams.epsilon

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        dense = gemma3.dense(hparams, layer)(g, x)
        if not g.has(f"{block}.ffn_gate_inp"):
            return dense
        weight = g.weight(name := f"{block}.ffn_gate_inp.scale", x.width).floats()
        g.take(name)
        plain = g.norm_by(constant(name, weight * x.width**-0.5), x, epsilon)
        experts = moe(layer, gemma3.ACTIVATION, scores=g.linear(f"{block}.ffn_gate_inp", plain))
        routed = experts(g, g.rms_norm(f"{block}.pre_ffw_norm_2", x, epsilon))
        parts = enumerate((dense, routed), 1)
        return g.add(*(g.rms_norm(f"{block}.post_ffw_norm_{n}", h, epsilon) for n, h in parts))

    return run


def _convert(config: Metadata) -> Conversion:
    if config.text("use_bidirectional_attention", "") == "all":
        raise ModelFileError(f"{config.source} is not causal; choose a model for generating")
    slides = [*gemma3.slides(config)[:-1], False]
    heads, size = config.size("num_key_value_heads"), config.size("head_dim")
    own_heads = config.size("num_global_key_value_heads", heads)
    full = {
        "head_dim": config.size("global_head_dim"),
        "num_key_value_heads": own_heads if config.flag("attention_k_eq_v", False) else heads,
    }
    # Newer versions of transformers list the full layers' sizes one by one.
    listed = config.nested("per_layer_config")
    last = next((listed.nested(key) for key in reversed(list(listed.values))), None)
    own = (
        last.with_defaults({"head_dim": size, "num_key_value_heads": heads})
        if last
        else config.with_values(full)
    )
    full_size, full_heads = own.size("head_dim"), own.size("num_key_value_heads")
    shared, hidden = config.integer("num_kv_shared_layers", 0), config.size("intermediate_size")
    if not 0 <= shared <= len(slides):
        raise config.damaged(f"{shared} of its {len(slides)} layers cannot share keys")
    wide = hidden * (1 + config.flag("use_double_wide_mlp", False))
    hparams: HparamValues = {
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": [heads if kind else full_heads for kind in slides],
        "attention.shared_kv_layers": shared,
        "feed_forward_length": [hidden] * (len(slides) - shared) + [wide] * shared,
        "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input"),
        "rope.dimension_count_swa": size,
        "attention.bidirectional_pictures": config.text("use_bidirectional_attention", "")
        == "vision",
    }
    for part in ("key", "value"):
        hparams |= {f"attention.{part}_length": full_size, f"attention.{part}_length_swa": size}
    if config.flag("enable_moe_block", False):
        hparams |= decoder_config.experts(config, "top_k_experts", "moe_intermediate_size")
    sharing = "|".join(map(str, range(len(slides) - shared, len(slides))))
    unused = dropping(rf"^blk\.({sharing})\.attn_[kv]")
    return gemma3.convert(config, full_size).plus(
        hparams, unused, decoder_config.parting_experts(), _fold_expert_scales
    )


def _fold_expert_scales(weights: Weights) -> None:
    """The router's factor for an expert joins any that its quantized matrix has."""
    for name in [name for name in weights if name.endswith(".per_expert_scale")]:
        target = name.replace("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale")
        factors = weights.pop(name).floats() * (
            weights[target].floats() if target in weights else 1
        )
        weights[target] = constant(target, factors)


FAMILY = Family(
    ("gemma4",),
    ("gemma4", "gemma4_text"),
    _build,
    _convert,
    _TENSOR_NAMES,
    _DEFAULTS,
    _ALIASES,
)
# Gemma 4 12B, which has no towers and no inputs for each layer.
UNIFIED = replace(
    FAMILY,
    model_types=("gemma4_unified", "gemma4_unified_text"),
    defaults=_DEFAULTS
    | {"sliding_window": 1024, "max_position_embeddings": 262144, "hidden_size_per_layer_input": 0},
)
