"""BERT, RoBERTa and MPNet encoders, as sentence embedders and as rerankers."""

import math

import numpy as np

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.models.blocks import Block, chain, encoder_attention, linear, post_norm_layer, stack
from wherry.models.family import Conversion, Family, HparamValue, dropping, each
from wherry.models.pooling import convert_pooling, is_classifier, pooling_of
from wherry.weights.derived import constant, outputs_of
from wherry.weights.metadata import Metadata
from wherry.weights.tensor import Weight

_MODULES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "embeddings": None,
    "encoder.layer.#.attention.self.query": "blk.#.attn_q",
    "encoder.layer.#.attention.self.key": "blk.#.attn_k",
    "encoder.layer.#.attention.self.value": "blk.#.attn_v",
    "encoder.layer.#.attention.output.dense": "blk.#.attn_output",
    "encoder.layer.#.attention.output.LayerNorm": "blk.#.attn_output_norm",
    "encoder.layer.#.intermediate.dense": "blk.#.ffn_up",
    "encoder.layer.#.output.dense": "blk.#.ffn_down",
    "encoder.layer.#.output.LayerNorm": "blk.#.layer_output_norm",
    "pooler.dense": "cls",
    "classifier": "cls.output",
    "classifier.dense": "cls",
    "classifier.out_proj": "cls.output",
    # MPNet's.
    **{f"encoder.layer.#.attention.attn.{part}": f"blk.#.attn_{part}" for part in "qkv"},
    "encoder.layer.#.attention.attn.o": "blk.#.attn_output",
    "encoder.layer.#.attention.LayerNorm": "blk.#.attn_output_norm",
    "encoder.relative_attention_bias": "attn_rel_b",
    # Those of a masked language model's head.
    **dict.fromkeys(("lm_head", "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder")),
}
# MPNet's biases tell distances up to the first apart, and then ever fewer up to the second.
_EXACT, _FAR = 8, 128


def _build(g: GraphBuilder) -> None:
    hparams = g.metadata
    width, heads = hparams.size("embedding_length"), hparams.size("attention.head_count")
    epsilon = hparams.number("attention.layer_norm_epsilon", 1e-12)
    g.pooling = "rank" if g.has("cls.output") else pooling_of(hparams) or "mean"
    if width % heads:
        raise ModelFileError(f"{hparams.source} is not a sentence embedder; choose one that is")

    x, bias = g.token_embeddings(width), _position_bias(g, heads)
    x = x if bias else g.add(x, g.embed_token_type("token_types", width))
    x = g.add(x, g.embed_position("position_embd", width))
    x = g.layer_norm("token_embd_norm", x, epsilon)

    def layer(n: int) -> Block:
        up, down = linear(f"blk.{n}.ffn_up"), linear(f"blk.{n}.ffn_down", width)
        feed_forward = chain(up, lambda g, h: g.activation("gelu", h), down)
        return post_norm_layer(n, encoder_attention(n, heads, None, bias), feed_forward, epsilon)

    x = stack(g, x, map(layer, range(hparams.size("block_count"))))
    if g.pooling == "rank":
        x = g.linear("cls.output", g.activation("tanh", g.linear("cls", x, width)))
        if x.width > 2:
            raise ModelFileError(f"{hparams.source} is a classifier, not a reranker; choose one")
    g.output("embeddings", x)


def _position_bias(g: GraphBuilder, heads: int) -> Weight | None:
    if not (table := g.optional("attn_rel_b.weight", 4 * _EXACT, heads)):
        return None
    context = g.weight("position_embd.weight", None, None).rows
    after = np.arange(1 - context, context)
    steps = np.log(np.abs(after).clip(1) / _EXACT) / math.log(_FAR / _EXACT) * _EXACT + 1e-6
    far = (_EXACT + steps.astype(int)).clip(max=2 * _EXACT - 1)
    buckets = np.where(np.abs(after) < _EXACT, np.abs(after), far) + 2 * _EXACT * (after > 0)
    return constant(table.name, table.floats()[buckets].T)


def _convert(config: Metadata) -> Conversion:
    variant = config.text("hidden_act", "gelu"), config.text("position_embedding_type", "absolute")
    if variant != ("gelu", "absolute"):
        raise ModelFileError(
            f"{config.source} uses {' and '.join(variant)}, and wherry runs this family with gelu "
            "and absolute positions; choose another model"
        )
    hparams: dict[str, HparamValue] = {
        "block_count": config.size("num_hidden_layers"),
        "context_length": config.size("max_position_embeddings"),
        "embedding_length": config.size("hidden_size"),
        "feed_forward_length": config.size("intermediate_size"),
        "attention.head_count": config.size("num_attention_heads"),
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
        "attention.causal": False,
        "pooling_type": 1,
    }
    conversion = Conversion(hparams)
    if config.text("model_type") != "bert":
        # Their positions start after the padding token's id.
        first = config.integer("pad_token_id", 1) + 1
        conversion = conversion.plus(
            {"context_length": config.size("max_position_embeddings") - first},
            each("^position_embd", lambda w: outputs_of(w, np.arange(first, w.rows), w.name)),
        )
    if is_classifier(config):
        return conversion.plus({"pooling_type": 4})
    return conversion.plus(convert_pooling(config), dropping(r"^cls\."))


_PREFIXES = "", "bert.", "roberta.", "mpnet."
_TENSOR_NAMES = {prefix + old: new for old, new in _MODULES.items() for prefix in _PREFIXES}
FAMILIES = (
    Family(
        ("bert",), ("bert", "roberta", "xlm-roberta", "camembert"), _build, _convert, _TENSOR_NAMES
    ),
    Family(("mpnet",), ("mpnet",), _build, _convert, _TENSOR_NAMES),
)
