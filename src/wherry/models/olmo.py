"""OLMo 2 and 3, whose norms come after each half of a layer."""

from wherry.graph.builder import GraphBuilder
from wherry.models import decoder_config, gemma3, rope
from wherry.models.blocks import Block, attention, chain, decoder, linear, mlp, residual, rms_norm
from wherry.models.family import Conversion, Family
from wherry.models.hparams import Hparams
from wherry.weights.metadata import Metadata

_PERIOD = 4


def _build(g: GraphBuilder) -> None:
    hparams, settings = Hparams(g, sliding_period=_PERIOD), g.metadata.under("rope")
    # Ollama's files have YaRN's whole factor there, which is the usual one.
    if "scaling.yarn_truncate" not in settings:
        settings = settings.with_values({"scaling.attn_factor": None})
    full_rope = rope.read(g, settings, hparams.head_size)
    base = settings.number("freq_base_swa", settings.number("freq_base"))
    sliding_rope = rope.plain(settings, base, hparams.head_size)

    def layer(n: int) -> Block:
        block = f"blk.{n}"
        mixer = attention(hparams, n, sliding_rope if hparams.is_sliding(n) else full_rope)
        projection = linear(f"{block}.attn_output", hparams.width)
        return chain(
            residual(mixer, projection, rms_norm(f"{block}.post_attention_norm", hparams)),
            residual(mlp(n), rms_norm(f"{block}.post_ffw_norm", hparams)),
        )

    decoder(g, hparams, g.token_embeddings(hparams.width), layer)


def _convert(config: Metadata) -> Conversion:
    decoder_config.require_activation(config, "hidden_act", "silu")
    full, sliding = rope.by_layer_kind(config)
    rotary = rope.convert(config, full, decoder_config.head_size(config))
    conversion = Conversion(decoder_config.sizes(config)) | rotary
    if "sliding_window" not in config:
        return conversion
    slides = decoder_config.layer_kinds(config, "sliding_attention", _PERIOD)
    return conversion.plus(
        {
            "attention.sliding_window": config.size("sliding_window"),
            "attention.sliding_window_pattern": decoder_config.period_of(slides),
            "rope.freq_base_swa": sliding.number("rope_theta", config.number("rope_theta")),
        }
    )


FAMILY = Family(
    ("olmo2", "olmo3"),
    ("olmo2", "olmo3"),
    _build,
    _convert,
    gemma3.TENSOR_NAMES,
    {"rope_theta": 5e5, "rms_norm_eps": 1e-5},
)
