"""Mistral Small 3 and Ministral 3, whose queries grow at far positions."""

import math
from dataclasses import replace

from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import RopeConfig
from wherry.models import decoder_config, llama, rope
from wherry.models.blocks import Block, attention, decoder, mlp_or_moe, pre_norm_layer
from wherry.models.family import Conversion, Family
from wherry.models.hparams import Hparams
from wherry.weights.metadata import Metadata


def _build(g: GraphBuilder) -> None:
    hparams = Hparams(g)
    rotary = rope.read(g, hparams.metadata.under("rope"), hparams.head_size, interleaved=True)
    growing = _query_rope(hparams, rotary)

    def layer(n: int) -> Block:
        mixer = attention(hparams, n, rotary, query_rope=growing)
        return pre_norm_layer(hparams, n, mixer, mlp_or_moe(n))

    decoder(g, hparams, g.token_embeddings(hparams.width), layer)


def _query_rope(hparams: Hparams, usual: RopeConfig) -> RopeConfig:
    metadata = hparams.metadata
    growth = metadata.number("attention.temperature_scale", metadata.number("rope.scaling_beta", 0))
    if not growth:
        return usual
    context = metadata.size("context_length")
    span = metadata.size("rope.scaling.original_context_length", context)
    if 2 * len(usual.frequencies) < hparams.head_size or context > span << 16:
        raise metadata.damaged("its queries cannot grow as it says")
    scales = (usual.scales[0] * (1 + growth * math.log1p(n)) for n in range(context // span + 1))
    return replace(usual, scales=tuple(scales), scale_span=span)


def _convert(config: Metadata) -> Conversion:
    growth = rope.parameters(config).number("llama_4_scaling_beta", 0)
    # Under llama.cpp's name, and under Ollama's.
    names = ("attention.temperature_scale", "rope.scaling_beta")
    return llama.convert(config).plus(dict.fromkeys(names, growth))


FAMILY = Family(
    ("mistral3",),
    ("mistral3", "ministral3"),
    _build,
    _convert,
    decoder_config.TENSOR_NAMES,
    reorders=llama.reorders,
)
