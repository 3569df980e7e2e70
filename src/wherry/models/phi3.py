"""Phi-3 and Phi-4, which keep several projections in one matrix."""

from wherry.graph.builder import GraphBuilder
from wherry.models import decoder_config, llama
from wherry.models.family import Conversion, Family
from wherry.models.hparams import Hparams
from wherry.weights.metadata import Metadata

_TENSOR_NAMES = decoder_config.TENSOR_NAMES | decoder_config.in_layers(
    {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
)


def _build(g: GraphBuilder) -> None:
    for layer in range(Hparams(g).layers):
        gate, up = (f"blk.{layer}.ffn_{part}" for part in ("gate", "up"))
        gates, ups = decoder_config.in_halves(g.weight(f"{up}.weight", None, None).rows)
        g.split(up, {gate: gates, up: ups})
    llama.build(g, interleaved=False)


def _convert(config: Metadata) -> Conversion:
    original = config.size("original_max_position_embeddings", 4096)
    return decoder_config.convert(config).plus(
        {
            "rope.scaling.original_context_length": original,
            "attention.sliding_window": config.integer("sliding_window", 0),
        }
    )


FAMILY = Family(("phi3",), ("phi3",), _build, _convert, _TENSOR_NAMES)
