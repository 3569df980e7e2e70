"""Granite 3 and 4: Llama with four multipliers, perhaps with experts and Mamba-2 layers."""

from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import Tensor
from wherry.models import decoder_config, llama, mamba2, rope
from wherry.models.blocks import (
    Block,
    attention,
    chain,
    decoder,
    linear,
    mlp_or_moe,
    residual,
    rms_norm,
)
from wherry.models.family import Conversion, Family, HparamValues, Weights
from wherry.models.hparams import Hparams
from wherry.weights.metadata import Metadata

_TENSOR_NAMES = (
    decoder_config.TENSOR_NAMES
    | mamba2.tensor_names("mamba")
    | decoder_config.expert_names("block_sparse_moe.experts")
    | decoder_config.in_layers(
        {
            "block_sparse_moe.input_linear": "ffn_gate_up_exps",
            "block_sparse_moe.output_linear": "ffn_down_exps",
            "block_sparse_moe.router.layer": "ffn_gate_inp",
            "block_sparse_moe.router": "ffn_gate_inp",
            "shared_mlp.input_linear": "ffn_gate_up_shexp",
            "shared_mlp.output_linear": "ffn_down_shexp",
        }
    )
)
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def _build(g: GraphBuilder) -> None:
    hparams, metadata = Hparams(g), g.metadata
    rotary = rope.read(g, metadata.under("rope"), hparams.head_size, interleaved=True)
    # llama.cpp has borrowed this key to say whether there are positions at all.
    positions = rotary if metadata.flag("rope.scaling.finetuned", True) else None
    scale, embedding_scale, share, divisor = (metadata.number(key, 0) for key in _MULTIPLIERS)

    def damped(g: GraphBuilder, x: Tensor) -> Tensor:
        return g.scale(x, share or 1)

    def layer(n: int) -> Block:
        block = f"blk.{n}"
        if g.has(f"{block}.ssm_out"):
            mixer, output = mamba2.mixer(hparams, n), "ssm_out"
        else:
            mixer, output = attention(hparams, n, positions, scale=scale), "attn_output"
        projection = linear(f"{block}.{output}", hparams.width)
        return chain(
            residual(rms_norm(f"{block}.attn_norm", hparams), mixer, projection, damped),
            residual(rms_norm(f"{block}.ffn_norm", hparams), mlp_or_moe(n), damped),
        )

    x = g.token_embeddings(hparams.width, embedding_scale or 1)
    decoder(g, hparams, x, layer, logit_scale=1 / (divisor or 1))


def _convert(config: Metadata) -> Conversion:
    return llama.convert(config).plus(
        {key: config.number(own, 1) for key, own in _MULTIPLIERS.items()}
    )


def _convert_hybrid(config: Metadata) -> Conversion:
    heads, shared = config.size("mamba_n_heads"), config.size("shared_intermediate_size")
    inner = config.size("mamba_expand", 2) * config.size("hidden_size")
    sizes = (config.size(f"mamba_{key}") for key in ("n_groups", "d_state", "d_conv"))
    attends = (kind in ("full_attention", "attention") for kind in config.items("layer_types", str))
    hparams: HparamValues = decoder_config.recurrent_layers(config, attends)
    hparams["rope.scaling.finetuned"] = config.text("position_embedding_type", "") == "rope"
    conversion = _convert(config) | mamba2.convert(config, heads, inner // heads, *sizes)
    if config.integer("num_local_experts", 0) > 0:
        return conversion.plus(hparams | {"expert_shared_feed_forward_length": shared})
    hparams["feed_forward_length"] = shared
    return conversion.plus(hparams, decoder_config.parting_experts(), _unshare)


def _unshare(weights: Weights) -> None:
    """With no others, the shared expert is the layer's feed-forward block."""
    for name in [name for name in weights if "_shexp" in name]:
        weights[name.replace("_shexp", "")] = weights.pop(name)


FAMILIES = tuple(
    Family((name,), (model_type,), _build, convert, _TENSOR_NAMES, reorders=llama.reorders)
    for name, model_type, convert in (
        ("granite", "granite", _convert),
        ("granitemoe", "granitemoe", _convert),
        ("granitehybrid", "granitemoehybrid", _convert_hybrid),
    )
)
