"""Nomic's BERT: rotary positions and a gated feed-forward layer, as a sentence embedder."""

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.models import rope
from wherry.models.blocks import Block, encoder_attention, mlp, post_norm_layer, stack
from wherry.models.family import Conversion, Family, HparamValues
from wherry.models.pooling import convert_pooling, pooling_of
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
    hparams = g.metadata
    width, heads = hparams.size("embedding_length"), hparams.size("attention.head_count")
    epsilon = hparams.number("attention.layer_norm_epsilon", 1e-12)
    g.pooling = pooling_of(hparams) or "mean"
    if g.pooling == "rank" or width % heads:
        raise ModelFileError(f"{hparams.source} is not a sentence embedder; choose one that is")
    x = g.add(g.token_embeddings(width), g.embed_token_type("token_types", width))
    x, size = g.layer_norm("token_embd_norm", x, epsilon), width // heads
    rope_config = rope.plain(hparams, hparams.number("rope.freq_base", _USUAL_BASE), size)

    def layer(n: int) -> Block:
        return post_norm_layer(n, encoder_attention(n, heads, rope_config), mlp(n), epsilon)

    g.output("embeddings", stack(g, x, map(layer, range(hparams.size("block_count")))))


def _convert(config: Metadata) -> Conversion:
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
    hparams: HparamValues = {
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
    return Conversion(hparams | convert_pooling(config))


FAMILY = Family(("nomic-bert",), ("nomic_bert",), _build, _convert, _TENSOR_NAMES)
