"""LFM2, dense or with experts. Most layers have a short gated convolution for attention."""

from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import Tensor
from wherry.models import decoder_config, rope
from wherry.models.blocks import Block, attention, decoder, mlp_or_moe, pre_norm_layer
from wherry.models.decoder_config import SIGMOID_ROUTER, numbered_names
from wherry.models.family import Conversion, Family, HparamValues, flat_taps
from wherry.models.hparams import Hparams
from wherry.units import round_up
from wherry.weights.metadata import Metadata

_TENSOR_NAMES = (
    decoder_config.TENSOR_NAMES
    | {"model.embedding_norm": "token_embd_norm"}
    | numbered_names("feed_forward")
    | numbered_names("feed_forward.experts", "_exps")
    | decoder_config.expert_names("feed_forward.experts")
    | decoder_config.in_layers(
        {
            "operator_norm": "attn_norm",
            "ffn_norm": "ffn_norm",
            "self_attn.out_proj": "attn_output",
            **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in "qk"},
            **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
            "feed_forward.gate": "ffn_gate_inp",
            "feed_forward.expert_bias": "exp_probs_b.bias",
        }
    )
)


def _build(g: GraphBuilder) -> None:
    g.metadata = g.metadata.with_defaults({"expert_gating_func": SIGMOID_ROUTER})
    hparams = Hparams(g)
    rotary = rope.read(g, hparams.metadata.under("rope"), hparams.head_size)

    def layer(n: int) -> Block:
        if g.has(f"blk.{n}.shortconv.conv"):
            mixer, output = _short_convolution(f"blk.{n}.shortconv"), "shortconv.out_proj"
        else:
            mixer, output = attention(hparams, n, rotary), "attn_output"
        return pre_norm_layer(hparams, n, mixer, mlp_or_moe(n), mixer_output=output)

    decoder(g, hparams, g.token_embeddings(hparams.width), layer)


def _short_convolution(name: str) -> Block:
    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        parts = {f"{name}.in_{part}": x.width for part in ("before", "after", "values")}
        g.split_rows(f"{name}.in_proj", parts)
        before, after, values = (g.linear(part, x) for part in parts)
        gated = g.activation("identity", before, values)
        return g.activation("identity", after, g.causal_conv1d(f"{name}.conv", gated, False))

    return run


def _convert(config: Metadata) -> Conversion:
    hidden = config.size("block_ff_dim", config.integer("intermediate_size", 0))
    hparams: HparamValues = {"shortconv.l_cache": config.size("conv_L_cache", 3)}
    if "num_experts" in config:
        hparams |= decoder_config.experts(config, "num_experts_per_tok", "moe_intermediate_size")
        hparams |= decoder_config.router(config, is_sigmoid=True)
        hparams["leading_dense_block_count"] = config.integer("num_dense_layers", 2)
    elif config.flag("block_auto_adjust_ff_dim", True):
        hidden = int(config.number("block_ffn_dim_multiplier", 1) * (2 * hidden // 3))
        hidden = round_up(hidden, config.size("block_multiple_of", 256))
    attends = decoder_config.layer_kinds(config, "full_attention", 1)
    if "layer_types" not in config:
        listed = config.items("full_attn_idxs", int)
        attends = [n in listed for n in range(len(attends))]
    own = {"intermediate_size": hidden, "rms_norm_eps": config.number("norm_eps", 1e-5)}
    return decoder_config.convert(config.with_values(own)).plus(
        hparams | decoder_config.recurrent_layers(config, attends),
        flat_taps(r"shortconv\.conv"),
        decoder_config.parting_experts(),
    )


FAMILIES = tuple(
    Family(
        (name,),
        (model_type,),
        _build,
        _convert,
        _TENSOR_NAMES,
        {"rope_theta": 1e6},
        # llama.cpp has the last norm under this name.
        {r"^token_embd_norm\.": "output_norm."},
    )
    for name, model_type in (("lfm2", "lfm2"), ("lfm2moe", "lfm2_moe"))
)
