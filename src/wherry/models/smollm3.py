"""SmolLM3: Llama, with no rotary positions in every fourth layer."""

from wherry.graph.builder import GraphBuilder
from wherry.models import decoder_config, llama, rope
from wherry.models.blocks import Block, attention, decoder, mlp, pre_norm_layer
from wherry.models.family import Conversion, Family
from wherry.models.hparams import Hparams
from wherry.weights.metadata import Metadata

_PERIOD = 4


def _build(g: GraphBuilder) -> None:
    hparams, metadata = Hparams(g), g.metadata
    rotary = rope.read(g, metadata.under("rope"), hparams.head_size, interleaved=True)

    def layer(n: int) -> Block:
        turns = (
            metadata.item_at("rope.layers", n) if "rope.layers" in metadata else (n + 1) % _PERIOD
        )
        return pre_norm_layer(hparams, n, attention(hparams, n, rotary if turns else None), mlp(n))

    decoder(g, hparams, g.token_embeddings(hparams.width), layer)


def _convert(config: Metadata) -> Conversion:
    usual = decoder_config.layer_kinds(
        config.with_values({"layer_types": None}),
        "",
        config.size("no_rope_layer_interval", _PERIOD),
    )
    turns = config.items("no_rope_layers", int, list(map(int, usual)))
    return llama.convert(config).plus({"rope.layers": turns})


FAMILY = Family(
    ("smollm3",),
    ("smollm3",),
    _build,
    _convert,
    decoder_config.TENSOR_NAMES,
    {"use_sliding_window": False, "rope_theta": 2e6},
    reorders=llama.reorders,
)
