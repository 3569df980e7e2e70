"""gpt-oss: experts with capped activations, attention sinks, and a window in every other layer."""

import numpy as np

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import CAPPED_SILU_SLOPE, SILU_CAP
from wherry.models import decoder_config, rope
from wherry.models.blocks import Block, attention, decoder, moe, pre_norm_layer
from wherry.models.family import Conversion, Family, each
from wherry.models.hparams import Hparams
from wherry.weights.derived import Indexes, transposed
from wherry.weights.metadata import Metadata

_TENSOR_NAMES = (
    decoder_config.TENSOR_NAMES
    | decoder_config.expert_names("mlp.experts")
    | decoder_config.in_layers(
        {
            "post_attention_layernorm": "post_attention_norm",
            "self_attn.sinks": "attn_sinks.weight",
            "mlp.router": "ffn_gate_inp",
            **{f"mlp.experts.{p}_proj_bias": f"ffn_{p}_exps.bias" for p in ("gate_up", "down")},
        }
    )
)
_ALIASES = {
    r"\.attn_out\.": ".attn_output.",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.ffn_norm\.": ".post_attention_norm.",
}


def _build(g: GraphBuilder) -> None:
    hparams = Hparams(g, sliding_period=2)
    # Files leave out that its YaRN is not truncated, and Ollama's that it is YaRN at all.
    known = {"scaling.type": "yarn", "scaling.yarn_truncate": False}
    rotary = rope.read(g, hparams.metadata.under("rope").with_defaults(known), hparams.head_size)

    def layer(n: int) -> Block:
        mixer, experts = attention(hparams, n, rotary), moe(n, "capped_silu", _in_turns)
        return pre_norm_layer(hparams, n, mixer, experts, ffn_norm="post_attention_norm")

    decoder(g, hparams, g.token_embeddings(hparams.width), layer)


def _in_turns(rows: int) -> list[Indexes]:
    return [np.arange(first, rows, 2) for first in (0, 1)]


def _convert(config: Metadata) -> Conversion:
    usual = {"swiglu_limit": SILU_CAP, "swiglu_alpha": CAPPED_SILU_SLOPE}
    if any(config.number(key, value) != value for key, value in usual.items()):
        raise ModelFileError(f"{config.source} has unusual swiglu settings; choose another model")
    slides = decoder_config.layer_kinds(config, "sliding_attention", 2)
    conversion = decoder_config.convert(config)
    is_usual = slides == [layer % 2 == 0 for layer in range(len(slides))]
    return conversion.plus(
        decoder_config.experts(config, "num_experts_per_tok", "intermediate_size")
        | {
            "attention.sliding_window_pattern": 2 if is_usual else slides,
            "rope.scaling.type": conversion.hparams.get("rope.scaling.type", "none"),
        },
        # Unless they are quantized, a checkpoint's experts have a row for each input.
        each(r"_exps\.weight$", lambda w: transposed(w) if w.format.block == 1 else w),
        decoder_config.parting_experts(_in_turns),
    )


FAMILY = Family(
    ("gpt-oss", "gptoss"), ("gpt_oss",), _build, _convert, _TENSOR_NAMES, aliases=_ALIASES
)
