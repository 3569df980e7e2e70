"""Gemma 3, and EmbeddingGemma, in which tokens also see later ones."""

from dataclasses import replace
from functools import cached_property

from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import RopeConfig, Tensor
from wherry.models import decoder_config, rope
from wherry.models.decoder import Decoder
from wherry.models.family import Conversion, Family, Settings, plus_one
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


class Gemma(Decoder):
    activation = "gelu_tanh"
    usual_epsilon = 1e-6

    def embed(self) -> Tensor:
        return self.g.embed("token_embd", self.width, self.width**0.5)

    def layer(self, layer: int, block: str, x: Tensor) -> Tensor:
        g = self.g
        x, mixed = self.narrowed(
            layer, x, self.mix(layer, block, self.norm(f"{block}.attn_norm", x))
        )
        mixed = g.linear(f"{block}.attn_output", mixed, self.width)
        x = g.add(x, self.norm(f"{block}.post_attention_norm", mixed))
        return g.add(x, self.norm(f"{block}.post_ffw_norm", self.feed_forward(block, x)))

    def feed_forward(self, block: str, h: Tensor) -> Tensor:
        return self.gated(f"{block}.ffn_{{}}", self.norm(f"{block}.ffn_norm", h))

    def slides(self, layer: int, usual_period: int = 6) -> bool:
        has_window = self.settings.integer("attention.sliding_window", 0) > 0
        return has_window and super().slides(layer, usual_period)

    def rope_config(self, layer: int, is_query: bool) -> RopeConfig:
        if not self.slides(layer):
            return self.usual_rotation
        settings = self.settings.under("rope")
        base = settings.number("freq_base_swa", settings.number("local.freq_base", 1e4))
        return rope.plain(settings, base, self.head_size(layer))


class _Gemma3(Gemma):
    def __init__(self, g: GraphBuilder) -> None:
        super().__init__(g)
        # Ollama's EmbeddingGemma does not say.
        self.is_causal = self.settings.flag(
            "attention.causal", not self.settings.integer("pooling_type", 0)
        )
        usual = self.width // self.heads if self.layers == _LARGEST_LAYERS else self.head_size(0)
        self.scale = self.settings.number("attention.scale", usual**-0.5)
        # Ollama's files have these keys, and lack or misstate some others.
        self._is_ollamas = (
            "rope.local.freq_base" in self.settings or "mm.tokens_per_image" in self.settings
        )

    @cached_property
    def usual_rotation(self) -> RopeConfig:
        settings = self.settings.under("rope")
        known: Settings = {"freq_base": settings.number("global.freq_base", 1e6)}
        if self._is_ollamas and self.layers in _STRETCHED_LAYERS and self.slides(0):
            settings = settings.with_values({"scaling.type": "linear", "scaling.factor": 8.0})
        return rope.rope_config(
            self.g, settings.with_defaults(known), self.head_size(0), interleaved=False
        )

    def head(self, x: Tensor) -> Tensor:
        cap = self.settings.number("final_logit_softcapping", 0)
        # Ollama's 1B model states a cap that it does not have.
        return self.g.soft_cap(
            super().head(x), 0 if self._is_ollamas and self.layers == 26 else cap
        )

    def embedding_head(self, x: Tensor) -> None:
        """They are meant for the mean of the rows, and give the same on each row before it."""
        super().embedding_head(x)
        for name in filter(self.g.has, _DENSE_NAMES.values()):
            x = self.g.linear(name, x)


def translate(config: Metadata, full_size: int) -> Conversion:
    """What Gemma 3 and 4 have in common."""
    decoder_config.require_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    by_kind = rope.parameters(config)
    full = by_kind.nested("full_attention") if "full_attention" in by_kind else by_kind
    local = by_kind.nested("sliding_attention").number(
        "rope_theta", config.number("rope_local_base_freq")
    )
    rotary = rope.translate(config, full, full_size)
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


def _translate(config: Metadata) -> Conversion:
    settings: Settings = {"attention.scale": config.size("query_pre_attn_scalar") ** -0.5}
    pattern = slides(config)
    period = [*pattern, False].index(False) + 1
    # llama.cpp reads only a period for this family.
    if pattern == [(layer + 1) % period > 0 for layer in range(len(pattern))]:
        settings["attention.sliding_window_pattern"] = period
    return translate(config, decoder_config.head_size(config)).plus(
        settings, plus_one(r"_norm\.weight$")
    )


def _translate_embedder(config: Metadata) -> Conversion:
    # Its own flag also halves the window, which is_causal does not.
    conversion = _translate(config.with_values({"is_causal": None}))
    pooling = conversion.settings.get("pooling_type", 1)
    return conversion.plus({"attention.causal": False, "pooling_type": pooling})


FAMILY = Family(
    ("gemma3",),
    ("gemma3", "gemma3_text"),
    _Gemma3.build,
    _translate,
    TENSOR_NAMES,
    DEFAULTS | _OWN_DEFAULTS,
    _ALIASES,
)
EMBEDDER = replace(
    FAMILY,
    architectures=("gemma-embedding",),
    model_types=(),
    translate=_translate_embedder,
    tensor_names=TENSOR_NAMES | _DENSE_NAMES,
)
