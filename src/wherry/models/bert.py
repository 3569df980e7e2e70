"""BERT encoders, as sentence embedders and as rerankers."""

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import KeyValueCache
from wherry.models.family import Conversion, Family, Setting, dropping
from wherry.models.pooling import pooling_of, translate_pooling
from wherry.protocol.step import FullHistory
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
    settings = g.metadata
    width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    epsilon = settings.number("attention.layer_norm_epsilon", 1e-12)
    g.pooling = "rank" if g.has("cls.output") else pooling_of(settings) or "mean"
    if width % heads:
        raise ModelFileError(f"{settings.source} is not a sentence embedder; choose one that is")

    x = g.add(g.embed("token_embd", width), g.embed_segment("token_types", width))
    x = g.add(x, g.embed_position("position_embd", width))
    x = g.layer_norm("token_embd_norm", x, epsilon)
    for layer in range(settings.size("block_count")):
        block = f"blk.{layer}"
        q, k, v = (g.linear(f"{block}.attn_{part}", x, width) for part in "qkv")
        cache = KeyValueCache(block, heads, width // heads, FullHistory())
        x = g.add(
            x, g.linear(f"{block}.attn_output", g.attention(q, k, v, cache, causal=False), width)
        )
        x = g.layer_norm(f"{block}.attn_output_norm", x, epsilon)
        hidden = g.activation("gelu", g.linear(f"{block}.ffn_up", x))
        x = g.add(x, g.linear(f"{block}.ffn_down", hidden, width))
        x = g.layer_norm(f"{block}.layer_output_norm", x, epsilon)
    x = g.select_rows(x)
    if g.pooling == "rank":
        g.weight("token_types.weight", 2, width)
        if g.linear("cls.output", g.activation("tanh", g.linear("cls", x, width))).width > 2:
            raise ModelFileError(f"{settings.source} is a classifier, not a reranker; choose one")


def _translate(config: Metadata) -> Conversion:
    variant = config.text("hidden_act", "gelu"), config.text("position_embedding_type", "absolute")
    if variant != ("gelu", "absolute"):
        raise ModelFileError(
            f"{config.source} uses {' and '.join(variant)}, and wherry runs this family with gelu "
            "and absolute positions; choose another model"
        )
    settings: dict[str, Setting] = {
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
        return Conversion(settings | {"pooling_type": 4})
    return Conversion(settings | translate_pooling(config), (dropping(r"^cls\."),))


_TENSOR_NAMES = {prefix + old: new for old, new in _MODULES.items() for prefix in ("", "bert.")}
FAMILY = Family(("bert",), ("bert",), _build, _translate, _TENSOR_NAMES)
