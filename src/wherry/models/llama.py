"""Llama 2 and 3, Mistral and SmolLM."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from wherry.graph.builder import GraphBuilder
from wherry.models import decoder
from wherry.models.family import Family, Translation
from wherry.weights.metadata import Metadata


def _build(g: GraphBuilder) -> None:
    decoder.Decoder(g, rope_neighbours=True).build()


def _translate(config: Metadata) -> Translation:
    heads, size = config.size("num_attention_heads"), decoder.head_size(config)
    orders = {
        "attn_q": _pairs_side_by_side(heads, size),
        "attn_k": _pairs_side_by_side(config.size("num_key_value_heads", heads), size),
    }
    return replace(decoder.translate(config), row_orders=orders)


def _pairs_side_by_side(heads: int, size: int) -> NDArray[np.intp]:
    """Checkpoints turn a head's first half with its second. This family's GGUFs turn neighbours."""
    return np.arange(heads * size).reshape(heads, 2, -1).transpose(0, 2, 1).ravel()


FAMILY = Family("llama", ("llama", "mistral"), _build, _translate, decoder.TENSOR_NAMES)
