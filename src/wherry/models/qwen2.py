"""Qwen2 and Qwen2.5. Their files carry biases for queries, keys and values."""

from wherry.graph.builder import GraphBuilder
from wherry.models import decoder
from wherry.models.family import Family


def _build(g: GraphBuilder) -> None:
    decoder.Decoder(g, rope_neighbours=False).build()


FAMILY = Family("qwen2", ("qwen2",), _build, decoder.translate, decoder.TENSOR_NAMES)
