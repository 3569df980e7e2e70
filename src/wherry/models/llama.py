"""Llama 2 and 3, Mistral, Mixtral and SmolLM."""

import numpy as np

from wherry.graph.builder import GraphBuilder
from wherry.models import decoder_config, rope
from wherry.models.blocks import Block, attention, decoder, mlp_or_moe, pre_norm_layer
from wherry.models.family import Conversion, Family, Reorders, TensorTransform, reordering
from wherry.models.hparams import Hparams
from wherry.weights.derived import Indexes
from wherry.weights.metadata import Metadata

_MOST_ROWS = 1 << 20


def build(g: GraphBuilder, interleaved: bool = True) -> None:
    hparams = Hparams(g)
    rotary = rope.read(g, hparams.metadata.under("rope"), hparams.head_size, interleaved)

    def layer(n: int) -> Block:
        return pre_norm_layer(hparams, n, attention(hparams, n, rotary), mlp_or_moe(n))

    decoder(g, hparams, g.token_embeddings(hparams.width), layer)


def convert(config: Metadata) -> Conversion:
    heads, size = config.size("num_attention_heads"), decoder_config.head_size(config)
    keys = config.size("num_key_value_heads", heads)
    if max(heads, keys) * size > _MOST_ROWS or size % 2:
        raise config.damaged("its heads are impossibly many or large")
    conversion = decoder_config.convert(config).plus({}, *_pairings(heads, keys, size))
    if config.integer("num_local_experts", 0) <= 0:
        return conversion
    experts = decoder_config.experts(config, "num_experts_per_tok", "intermediate_size")
    return conversion.plus(experts, decoder_config.parting_experts())


def reorders(metadata: Metadata) -> Reorders:
    heads = metadata.size("attention.head_count")
    size = metadata.size("attention.key_length", metadata.size("embedding_length") // heads)
    key = "attention.head_count_kv"
    keys = (
        max(metadata.items(key, int), default=0)
        if metadata.is_list(key)
        else metadata.size(key, heads)
    )
    return _pairings(heads, keys or heads, size), []


def _pairings(heads: int, keys: int, size: int) -> list[TensorTransform]:
    counts = {"attn_q": heads, "attn_k": keys}
    return [reordering(name, pairs_side_by_side(n, size)) for name, n in counts.items()]


def pairs_side_by_side(heads: int, size: int) -> Indexes:
    """Checkpoints turn a head's first half with its second. This family's GGUFs turn neighbours."""
    return np.arange(heads * size).reshape(heads, 2, -1).transpose(0, 2, 1).ravel()


FAMILY = Family(
    ("llama",),
    ("llama", "mistral", "mixtral", "idefics3", "smolvlm"),
    build,
    convert,
    decoder_config.TENSOR_NAMES
    | decoder_config.expert_names("mlp.experts")
    | decoder_config.numbered_names("block_sparse_moe.experts", "_exps")
    | decoder_config.in_layers(
        dict.fromkeys(("block_sparse_moe.gate", "mlp.gate"), "ffn_gate_inp")
    ),
    reorders=reorders,
)
