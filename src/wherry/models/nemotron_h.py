"""Nemotron-H and Nemotron 3: a layer is Mamba-2, attention with no positions, or feed-forward."""

from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import ActivationKind, Tensor
from wherry.models import decoder_config, mamba2
from wherry.models.blocks import (
    Block,
    attention,
    chain,
    decoder,
    linear,
    mlp,
    moe,
    residual,
    rms_norm,
)
from wherry.models.decoder_config import SIGMOID_ROUTER, in_layers
from wherry.models.family import Conversion, Family, HparamValues
from wherry.models.hparams import Hparams
from wherry.weights.metadata import Metadata

_ACTIVATION: ActivationKind = "relu_squared"
_IN_MODEL = (
    {
        "model.embeddings": "token_embd",
        "model.embedding": "token_embd",
        "model.norm_f": "output_norm",
        "lm_head": "output",
    }
    | mamba2.tensor_names("mixer")
    | decoder_config.expert_names("mixer.experts")
    | decoder_config.shared_expert_names("mixer.shared_experts")
    | in_layers(
        {
            "norm": "attn_norm",
            **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
            "mixer.o_proj": "attn_output",
            **{f"mixer.{part}_proj": f"ffn_{part}" for part in ("up", "down")},
            "mixer.gate": "ffn_gate_inp",
            "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
            "mixer.fc1_latent_proj": "ffn_latent_down",
            "mixer.fc2_latent_proj": "ffn_latent_up",
        }
    )
)
_TENSOR_NAMES = _IN_MODEL | {
    old.replace("model.", "backbone."): new for old, new in _IN_MODEL.items()
}
_ALIASES = {r"\.ffn_latent_in\.": ".ffn_latent_down.", r"\.ffn_latent_out\.": ".ffn_latent_up."}
_LETTERS = {"full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}


def _build(g: GraphBuilder) -> None:
    usual = {"expert_gating_func": SIGMOID_ROUTER, "expert_weights_norm": False}
    g.metadata = g.metadata.with_defaults(usual)
    hparams = Hparams(g, epsilon=g.metadata.number("attention.layer_norm_epsilon", 1e-5))

    def layer(n: int) -> Block:
        block = f"blk.{n}"
        if g.has(f"{block}.ssm_out"):
            own = chain(mamba2.mixer(hparams, n), linear(f"{block}.ssm_out", hparams.width))
        elif g.has(f"{block}.attn_output"):
            own = chain(attention(hparams, n, None), linear(f"{block}.attn_output", hparams.width))
        else:
            own = _experts(n) if g.has(f"{block}.ffn_gate_inp") else mlp(n, _ACTIVATION)
        return residual(rms_norm(f"{block}.attn_norm", hparams), own)

    decoder(g, hparams, g.token_embeddings(hparams.width), layer)


def _experts(layer: int) -> Block:
    """The larger models' experts work in a narrower space. Their router and shared one do not."""
    name = f"blk.{layer}.ffn"

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        routed = moe(layer, _ACTIVATION, scores=g.linear(f"{name}_gate_inp", x))
        if g.has(f"{name}_latent_down"):
            routed = chain(
                linear(f"{name}_latent_down"), routed, linear(f"{name}_latent_up", x.width)
            )
        return g.add(routed(g, x), mlp(layer, _ACTIVATION, "_shexp")(g, x))

    return run


def has_experts(config: Metadata) -> bool:
    return "E" in _pattern(config)


def _pattern(config: Metadata) -> str:
    """A letter for each layer."""
    kinds = config.items("layers_block_type", str, config.items("layer_types", str, []))
    letters = "".join(_LETTERS.get(kind, "M") for kind in kinds)
    return letters or config.text("hybrid_override_pattern")


def _convert(config: Metadata) -> Conversion:
    decoder_config.require_activation(config, "mlp_hidden_act", "relu2")
    decoder_config.require_activation(config, "mamba_hidden_act", "silu")
    pattern, epsilon = _pattern(config), config.number("layer_norm_epsilon", 1e-5)
    config = config.with_values({"num_hidden_layers": len(pattern), "rms_norm_eps": epsilon})
    config = config.with_defaults({"head_dim": config.values.get("attention_head_dim")})
    widths = {"-": config.size("intermediate_size")}
    hparams: HparamValues = {
        "attention.layer_norm_epsilon": epsilon,
        "rope.scaling.finetuned": False,
    }
    if has_experts(config):
        widths["E"] = config.size("moe_intermediate_size")
        hparams |= decoder_config.experts(config, "num_experts_per_tok", "moe_intermediate_size")
        hparams |= decoder_config.router(config, is_sigmoid=True)
        shared = config.size("moe_shared_expert_intermediate_size")
        hparams |= {"expert_shared_feed_forward_length": shared, "expert_shared_count": 1}
        hparams["moe_latent_size"] = config.integer("moe_latent_size", 0)
    hparams["feed_forward_length"] = [widths.get(letter, 0) for letter in pattern]
    hparams |= decoder_config.recurrent_layers(config, (letter == "*" for letter in pattern))
    keys = "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
    recurrence = mamba2.convert(config, *map(config.size, keys))
    return Conversion(decoder_config.sizes(config) | hparams) | recurrence


FAMILY, WITH_EXPERTS = (
    Family((name,), types, _build, _convert, _TENSOR_NAMES, aliases=_ALIASES)
    for name, types in (("nemotron_h", ("nemotron_h",)), ("nemotron_h_moe", ()))
)
