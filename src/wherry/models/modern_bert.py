"""ModernBERT: rotary positions, a window in two layers of three, and norms before each half."""

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import ActivationKind, KeyValueCache, Tensor
from wherry.models import decoder_config, rope
from wherry.models.blocks import Block, chain, encoder_attention, linear, mlp, residual, stack
from wherry.models.family import Conversion, Family, HparamValues, dropping
from wherry.models.pooling import convert_pooling, is_classifier, pooling_of
from wherry.protocol.step import FullHistory
from wherry.weights.metadata import Metadata

_TENSOR_NAMES: dict[str, str | None] = {
    "head.dense": "cls",
    "head.norm": "cls.norm",
    "classifier": "cls.output",
    "decoder": None,
    **{
        prefix + old: new
        for prefix in ("", "model.")
        for old, new in (
            ("embeddings.tok_embeddings", "token_embd"),
            ("embeddings.norm", "token_embd_norm"),
            ("final_norm", "output_norm"),
        )
    },
} | decoder_config.in_layers(
    {
        "attn_norm": "attn_norm",
        "attn.Wqkv": "attn_qkv",
        "attn.Wo": "attn_output",
        "mlp_norm": "ffn_norm",
        "mlp.Wi": "ffn_up",
        "mlp.Wo": "ffn_down",
    }
)
_ACTIVATIONS: dict[str, ActivationKind] = {"gelu": "gelu", "silu": "silu", "swish": "silu"}
_MEAN = 1


def _build(g: GraphBuilder) -> None:
    metadata = g.metadata
    width, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
    activation = _activation(metadata, "hidden_activation")
    period = metadata.size("attention.sliding_window_pattern", 3)
    if width % heads:
        raise metadata.damaged("its heads do not divide its width")

    def norm(name: str) -> Block:
        g.default_bias(name, width)
        return lambda g, x: g.layer_norm(name, x, metadata.number("attention.layer_norm_epsilon"))

    def layer(n: int) -> Block:
        block, reach = f"blk.{n}", metadata.integer("attention.sliding_window", 0) // 2
        reach, base = max(0, reach) * (n % period > 0), metadata.number("rope.freq_base")
        base = metadata.number("rope.freq_base_swa", 1e4) if reach else base
        mixer = encoder_attention(n, heads, rope.plain(metadata, base, width // heads), None, reach)
        hidden = g.weight(f"{block}.ffn_down.weight", width, None).columns
        g.split_rows(f"{block}.ffn_up", {f"{block}.ffn_{part}": hidden for part in ("gate", "up")})
        first = [norm(f"{block}.attn_norm")] if n else []
        return chain(
            residual(*first, mixer, linear(f"{block}.attn_output", width)),
            residual(norm(f"{block}.ffn_norm"), mlp(n, activation)),
        )

    x = norm("token_embd_norm")(g, g.token_embeddings(width))
    x = norm("output_norm")(g, stack(g, x, map(layer, range(metadata.size("block_count")))))
    g.pooling = "rank" if g.has("cls.output") else pooling_of(metadata) or "mean"
    if g.pooling == "rank":
        x = _mean(g, x) if metadata.integer("classifier.pooling_type", _MEAN) == _MEAN else x
        x = norm("cls.norm")(g, g.activation("gelu", g.linear("cls", x, width)))
        if (x := g.linear("cls.output", x)).width > 2:
            raise ModelFileError(f"{metadata.source} is a classifier, not a reranker; choose one")
    g.output("embeddings", x)


def _mean(g: GraphBuilder, x: Tensor) -> Tensor:
    """Gives every token the mean of all, as attention whose scores are equal."""
    heads, zeros = g.metadata.size("attention.head_count"), g.scale(x, 0)
    cache = KeyValueCache("mean", heads, x.width // heads, FullHistory())
    return g.attention(zeros, zeros, x, cache, causal=False)


def _activation(metadata: Metadata, key: str) -> ActivationKind:
    if (name := metadata.text(key, "gelu")) not in _ACTIVATIONS:
        raise ModelFileError(f"{metadata.source} uses the activation {name}; choose another model")
    return _ACTIVATIONS[name]


def _convert(config: Metadata) -> Conversion:
    (full, local), kinds = rope.by_layer_kind(config), config.items("layer_types", str, [])
    fulls = [n for n, kind in enumerate(kinds) if kind == "full_attention"]
    period = [*fulls, len(kinds)][1] if fulls else config.size("global_attn_every_n_layers", 3)
    if fulls != list(range(0, len(kinds), period)) or "factor" in full:
        raise ModelFileError(f"{config.source} has unusual layers or RoPE; choose another model")
    hparams: HparamValues = {
        "block_count": config.size("num_hidden_layers"),
        "context_length": config.size("max_position_embeddings"),
        "embedding_length": config.size("hidden_size"),
        "feed_forward_length": config.size("intermediate_size"),
        "hidden_activation": _activation(config, "hidden_activation"),
        "attention.head_count": config.size("num_attention_heads"),
        "attention.layer_norm_epsilon": config.number("norm_eps", 1e-5),
        "attention.causal": False,
        "attention.sliding_window": config.size("local_attention", 128),
        "attention.sliding_window_pattern": period,
        "rope.freq_base": full.number("rope_theta", config.number("global_rope_theta", 160000)),
        "rope.freq_base_swa": local.number("rope_theta", config.number("local_rope_theta", 1e4)),
        "pooling_type": _MEAN,
    }
    if not is_classifier(config):
        return Conversion(hparams | convert_pooling(config), (dropping(r"^cls\."),))
    decoder_config.require_activation(config, "classifier_activation", "gelu")
    own = _MEAN if config.text("classifier_pooling", "cls") == "mean" else 2
    return Conversion(hparams | {"pooling_type": 4, "classifier.pooling_type": own})


FAMILY = Family(("modern-bert",), ("modernbert",), _build, _convert, _TENSOR_NAMES)
