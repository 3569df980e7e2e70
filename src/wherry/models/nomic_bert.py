"""Nomic's BERT: rotary positions and a gated feed-forward layer, as a sentence embedder."""

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import KeyValueCache
from wherry.models import rope
from wherry.models.family import Conversion, Family, Settings
from wherry.models.pooling import pooling_of, translate_pooling
from wherry.protocol.step import FullHistory
from wherry.weights.metadata import Metadata

_IN_LAYERS = {
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm1": "attn_output_norm",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
    "norm2": "layer_output_norm",
}
_TENSOR_NAMES: dict[str, str | None] = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "emb_ln": "token_embd_norm",
    "pooler.dense": None,
    **{f"encoder.layers.#.{old}": f"blk.#.{new}" for old, new in _IN_LAYERS.items()},
}
# The names that its makers' own configs use.
_OLDER_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "max_trained_positions",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}
_USUAL_BASE = 1000.0


def _build(g: GraphBuilder) -> None:
    settings = g.metadata
    width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    epsilon = settings.number("attention.layer_norm_epsilon", 1e-12)
    g.pooling = pooling_of(settings) or "mean"
    if g.pooling == "rank" or width % heads:
        raise ModelFileError(f"{settings.source} is not a sentence embedder; choose one that is")
    x = g.add(g.embed("token_embd", width), g.embed_segment("token_types", width))
    x, size = g.layer_norm("token_embd_norm", x, epsilon), width // heads
    rope_config = rope.plain(settings, settings.number("rope.freq_base", _USUAL_BASE), size)
    for layer in range(settings.size("block_count")):
        g.split_qkv(block := f"blk.{layer}", width, width, width)
        q, k, v = (g.linear(f"{block}.attn_{part}", x, width) for part in "qkv")
        q, k = g.rope(q, size, rope_config), g.rope(k, size, rope_config)
        mixed = g.attention(q, k, v, KeyValueCache(block, heads, size, FullHistory()), causal=False)
        x = g.add(x, g.linear(f"{block}.attn_output", mixed, width))
        x = g.layer_norm(f"{block}.attn_output_norm", x, epsilon)
        gate = g.linear(f"{block}.ffn_gate", x)
        hidden = g.activation("silu", gate, g.linear(f"{block}.ffn_up", x, gate.width))
        x = g.add(x, g.linear(f"{block}.ffn_down", hidden, width))
        x = g.layer_norm(f"{block}.layer_output_norm", x, epsilon)
    g.select_rows(x)


def _translate(config: Metadata) -> Conversion:
    config = config.with_defaults({new: config.values.get(old) for new, old in _OLDER_KEYS.items()})
    is_unusual = (
        config.flag("prenorm", False)
        or config.flag("rotary_emb_interleaved", False)
        or config.number("rotary_emb_fraction", 1) != 1
        or config.integer("moe_every_n_layers", 0)
        or config.text("activation_function", config.text("hidden_act", "silu"))
        not in ("swiglu", "silu")
    )
    if is_unusual:
        raise ModelFileError(
            f"{config.source} is a variant that wherry does not run; choose nomic-embed-text"
        )
    base = rope.parameters(config).number("rope_theta", config.number("rope_theta", _USUAL_BASE))
    settings: Settings = {
        "block_count": config.size("num_hidden_layers"),
        "context_length": config.size("max_position_embeddings", 2048),
        "embedding_length": config.size("hidden_size"),
        "feed_forward_length": config.size("intermediate_size"),
        "attention.head_count": config.size("num_attention_heads"),
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
        "attention.causal": False,
        "rope.freq_base": base,
        "pooling_type": 1,
    }
    return Conversion(settings | translate_pooling(config))


FAMILY = Family(("nomic-bert",), ("nomic_bert",), _build, _translate, _TENSOR_NAMES)
