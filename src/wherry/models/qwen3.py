"""Qwen3, which normalizes each head of its queries and keys."""

from wherry.graph.builder import GraphBuilder
from wherry.models import decoder
from wherry.models.family import Family

_TENSOR_NAMES = decoder.TENSOR_NAMES | {
    "model.layers.#.self_attn.q_norm": "blk.#.attn_q_norm",
    "model.layers.#.self_attn.k_norm": "blk.#.attn_k_norm",
}


def _build(g: GraphBuilder) -> None:
    decoder.Decoder(g, rope_neighbours=False, norm_heads=True).build()


FAMILY = Family("qwen3", ("qwen3",), _build, decoder.translate, _TENSOR_NAMES)
