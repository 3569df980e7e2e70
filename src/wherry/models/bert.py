"""BERT encoders, as sentence embedders and as rerankers."""

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.models.blocks import Block, chain, encoder_attention, linear, post_norm_layer, stack
from wherry.models.family import Conversion, Family, HparamValue, dropping
from wherry.models.pooling import convert_pooling, pooling_of
from wherry.weights.metadata import Metadata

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
}


def _build(g: GraphBuilder) -> None:
    hparams = g.metadata
    width, heads = hparams.size("embedding_length"), hparams.size("attention.head_count")
    epsilon = hparams.number("attention.layer_norm_epsilon", 1e-12)
    g.pooling = "rank" if g.has("cls.output") else pooling_of(hparams) or "mean"
    if width % heads:
        raise ModelFileError(f"{hparams.source} is not a sentence embedder; choose one that is")

    x = g.add(g.token_embeddings(width), g.embed_token_type("token_types", width))
    x = g.add(x, g.embed_position("position_embd", width))
    x = g.layer_norm("token_embd_norm", x, epsilon)

    def layer(n: int) -> Block:
        up, down = linear(f"blk.{n}.ffn_up"), linear(f"blk.{n}.ffn_down", width)
        feed_forward = chain(up, lambda g, h: g.activation("gelu", h), down)
        return post_norm_layer(n, encoder_attention(n, heads), feed_forward, epsilon)

    x = stack(g, x, map(layer, range(hparams.size("block_count"))))
    if g.pooling == "rank":
        g.weight("token_types.weight", 2, width)
        x = g.linear("cls.output", g.activation("tanh", g.linear("cls", x, width)))
        if x.width > 2:
            raise ModelFileError(f"{hparams.source} is a classifier, not a reranker; choose one")
    g.output("embeddings", x)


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
    if "BertForSequenceClassification" in config.items("architectures", str, []):
        return Conversion(hparams | {"pooling_type": 4})
    return Conversion(hparams | convert_pooling(config), (dropping(r"^cls\."),))


_TENSOR_NAMES = {prefix + old: new for old, new in _MODULES.items() for prefix in ("", "bert.")}
FAMILY = Family(("bert",), ("bert",), _build, _convert, _TENSOR_NAMES)
