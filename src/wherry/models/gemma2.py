"""Gemma 2, which caps its attention's scores and has a window in every other layer."""

from wherry.graph.builder import GraphBuilder
from wherry.models import gemma3, rope
from wherry.models.blocks import Block, attention, decoder
from wherry.models.family import Conversion, Family
from wherry.models.hparams import Hparams
from wherry.weights.metadata import Metadata

_LARGEST_LAYERS = 46
_DEFAULTS = gemma3.DEFAULTS | {
    "max_position_embeddings": 8192,
    "rope_theta": 1e4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 2,
}


def _build(g: GraphBuilder) -> None:
    # The first files left these out.
    usual = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    g.metadata = metadata = g.metadata.with_defaults(usual | {"attention.sliding_window": 4096})
    hparams = Hparams(g, epsilon=1e-6, sliding_period=2)
    size, width = hparams.head_size, hparams.width
    scaled_by = width // hparams.heads if hparams.layers == _LARGEST_LAYERS else size
    scale = metadata.number("attention.scale", max(1, scaled_by) ** -0.5)
    rotary, cap = (
        rope.read(g, metadata.under("rope"), size),
        metadata.number("attn_logit_softcapping"),
    )

    def layer(n: int) -> Block:
        mixer = attention(hparams, n, rotary, scale=scale, cap=cap)
        return gemma3.sandwich_layer(hparams, n, mixer, gemma3.dense(hparams, n))

    x = g.token_embeddings(width, width**0.5)
    decoder(g, hparams, x, layer, logit_cap=metadata.number("final_logit_softcapping"))


def _convert(config: Metadata) -> Conversion:
    cap = config.number("attn_logit_softcapping", 0)
    return gemma3.FAMILY.convert(config).plus({"attn_logit_softcapping": cap})


FAMILY = Family(("gemma2",), ("gemma2",), _build, _convert, gemma3.TENSOR_NAMES, _DEFAULTS)
