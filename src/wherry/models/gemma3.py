"""Gemma 3, and EmbeddingGemma, in which tokens also see later ones."""

from dataclasses import replace

from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import ActivationKind, Blocks, RopeConfig
from wherry.models import decoder_config, rope
from wherry.models.blocks import Block, attention, chain, decoder, linear, mlp, residual, rms_norm
from wherry.models.family import Conversion, Family, HparamValues, plus_one
from wherry.models.hparams import Hparams
from wherry.weights.metadata import Metadata

TENSOR_NAMES = decoder_config.TENSOR_NAMES | decoder_config.in_layers(
    {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
)
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_OWN_DEFAULTS = {
    "vocab_size": 262208,
    "num_hidden_layers": 26,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}
_DENSE_NAMES = {f"{n}_Dense.linear": f"dense_{n}" for n in (2, 3)}
_ALIASES = {r"^dense\.0\.": "dense_2.", r"^dense\.1\.": "dense_3.", r"^norm\.": "output_norm."}
# Those of the 4B, 12B and 27B models, which stretch their positions eightfold.
_STRETCHED_LAYERS, _LARGEST_LAYERS = (34, 48, 62), 62
ACTIVATION: ActivationKind = "gelu_tanh"


def read_hparams(g: GraphBuilder, is_causal: bool = True) -> Hparams:
    return Hparams(g, epsilon=1e-6, is_causal=is_causal, sliding_period=6)


def sliding_rope(hparams: Hparams, head_size: int) -> RopeConfig:
    metadata = hparams.metadata.under("rope")
    base = metadata.number("freq_base_swa", metadata.number("local.freq_base", 1e4))
    return rope.plain(metadata, base, head_size)


def dense(hparams: Hparams, layer: int) -> Block:
    return chain(rms_norm(f"blk.{layer}.ffn_norm", hparams), mlp(layer, ACTIVATION))


def sandwich_layer(hparams: Hparams, layer: int, mixer: Block, feed_forward: Block) -> Block:
    """Each half has a norm after it too. `feed_forward` brings the norm before it."""
    block = f"blk.{layer}"
    return chain(
        residual(
            rms_norm(f"{block}.attn_norm", hparams),
            mixer,
            linear(f"{block}.attn_output", hparams.width),
            rms_norm(f"{block}.post_attention_norm", hparams),
        ),
        residual(feed_forward, rms_norm(f"{block}.post_ffw_norm", hparams)),
    )


def _build(g: GraphBuilder) -> None:
    metadata = g.metadata
    # Ollama's EmbeddingGemma does not say that it is not causal.
    hparams = read_hparams(g, is_causal=not metadata.integer("pooling_type", 0))
    size, width = hparams.head_size, hparams.width
    scaled_by = width // hparams.heads if hparams.layers == _LARGEST_LAYERS else size
    scale = metadata.number("attention.scale", max(1, scaled_by) ** -0.5)
    # Ollama's files have these keys, and lack or misstate some others.
    is_ollamas = "rope.local.freq_base" in metadata or "mm.tokens_per_image" in metadata
    full_rope = _full_rope(g, hparams, is_ollamas)
    # Ollama's 1B model states a cap that it does not have.
    is_capped = not (is_ollamas and hparams.layers == 26)

    def layer(n: int) -> Block:
        rotary = sliding_rope(hparams, size) if hparams.is_sliding(n) else full_rope
        mixer = attention(hparams, n, rotary, scale=scale, blocks=Blocks.SEEN)
        return sandwich_layer(hparams, n, mixer, dense(hparams, n))

    decoder(
        g,
        hparams,
        g.token_embeddings(width, width**0.5),
        layer,
        logit_cap=metadata.number("final_logit_softcapping", 0) * is_capped,
        # They are meant for the mean of the rows, and give the same on each row before it.
        embedding_head=map(linear, filter(g.has, _DENSE_NAMES.values())),
    )


def _full_rope(g: GraphBuilder, hparams: Hparams, is_ollamas: bool) -> RopeConfig:
    metadata = hparams.metadata.under("rope")
    known: HparamValues = {"freq_base": metadata.number("global.freq_base", 1e6)}
    if is_ollamas and hparams.layers in _STRETCHED_LAYERS and hparams.is_sliding(0):
        metadata = metadata.with_values({"scaling.type": "linear", "scaling.factor": 8.0})
    return rope.read(g, metadata.with_defaults(known), hparams.head_size)


def convert(config: Metadata, full_size: int) -> Conversion:
    """The conversion that Gemma 3 and 4 have in common."""
    decoder_config.require_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    full, sliding = rope.by_layer_kind(config)
    local = sliding.number("rope_theta", config.number("rope_local_base_freq"))
    rotary = rope.convert(config, full, full_size)
    return rotary.plus(
        decoder_config.sizes(config)
        | {
            "attention.sliding_window": config.size("sliding_window"),
            "attention.sliding_window_pattern": slides(config),
            "rope.freq_base_swa": local,
            "final_logit_softcapping": config.number("final_logit_softcapping", 0),
        }
    )


def slides(config: Metadata) -> list[bool]:
    period = config.size("sliding_window_pattern", 6)
    return decoder_config.layer_kinds(config, "sliding_attention", period)


def _convert(config: Metadata) -> Conversion:
    hparams: HparamValues = {"attention.scale": config.size("query_pre_attn_scalar") ** -0.5}
    hparams["attention.sliding_window_pattern"] = decoder_config.period_of(slides(config))
    return convert(config, decoder_config.head_size(config)).plus(
        hparams, plus_one(r"_norm\.weight$")
    )


def _convert_embedder(config: Metadata) -> Conversion:
    # Its own flag also halves the window, which is_causal does not.
    conversion = _convert(config.with_values({"is_causal": None}))
    pooling = conversion.hparams.get("pooling_type", 1)
    return conversion.plus({"attention.causal": False, "pooling_type": pooling})


FAMILY = Family(
    ("gemma3",),
    ("gemma3", "gemma3_text"),
    _build,
    _convert,
    TENSOR_NAMES,
    DEFAULTS | _OWN_DEFAULTS,
    _ALIASES,
)
EMBEDDER = replace(
    FAMILY,
    architectures=("gemma-embedding",),
    model_types=(),
    convert=_convert_embedder,
    tensor_names=TENSOR_NAMES | _DENSE_NAMES,
)
