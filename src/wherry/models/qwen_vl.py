"""The text models of Qwen2.5-VL and Qwen3-VL, whose positions have three axes."""

from functools import partial

from wherry.graph.builder import GraphBuilder
from wherry.models import decoder_config, qwen, rope
from wherry.models.blocks import Block, attention, chain, decoder, mlp_or_moe, pre_norm_layer
from wherry.models.family import Conversion, Family, Weights
from wherry.models.hparams import Hparams
from wherry.weights.derived import transposed
from wherry.weights.metadata import Metadata

_EARLIER_SECTIONS, _SECTIONS = [16, 24, 24], [24, 20, 20]


def _build(g: GraphBuilder, sections: list[int]) -> None:
    """After its first layers, Qwen3-VL adds what earlier layers of its tower saw."""
    hparams, metadata = Hparams(g), g.metadata
    rotary = rope.read(g, metadata.under("rope"), hparams.head_size)
    rotary = rope.with_axes(metadata, rotary, sections, in_turns=sections is _SECTIONS)
    listed = metadata.items("vision.deepstack_visual_indexes", int, [])
    deep = metadata.integer("n_deepstack_layers", len(listed))

    def layer(n: int) -> Block:
        own = pre_norm_layer(hparams, n, attention(hparams, n, rotary), mlp_or_moe(n))
        if n >= deep:
            return own
        return chain(own, lambda g, x: g.add(x, g.input(f"deepstack.{n}", x.width)))

    decoder(g, hparams, g.token_embeddings(hparams.width), layer)


def _convert_earlier(config: Metadata) -> Conversion:
    return decoder_config.convert(config).plus(rope.sections(config, _EARLIER_SECTIONS))


def _convert(config: Metadata) -> Conversion:
    conversion, vision = decoder_config.convert(config), config.nested("vision_config")
    if "moe_intermediate_size" in config:
        experts = decoder_config.experts(config, "num_experts_per_tok", "moe_intermediate_size")
        turning = partial(_experts_by_rows, config.size("hidden_size"))
        conversion = conversion.plus(experts, turning, decoder_config.parting_experts())
    layers = vision.items("deepstack_visual_indexes", int, [8, 16, 24])
    deep = sum(layer < vision.size("depth", 27) for layer in layers)
    return conversion.plus(rope.sections(config, _SECTIONS) | {"n_deepstack_layers": deep})


def _experts_by_rows(width: int, weights: Weights) -> None:
    """The first checkpoints have each expert's inputs on the first axis."""
    for down in [name for name in weights if "down_exps" in name]:
        both = down.replace("down", "gate_up")
        if both in weights and weights[both].shape[1:] == (width, 2 * weights[down].shape[1]):
            weights |= {name: transposed(weights[name]) for name in (down, both)}


_NAMES = decoder_config.TENSOR_NAMES | qwen.EXPERT_NAMES
_build_later = partial(_build, sections=_SECTIONS)
FAMILIES = (
    Family(
        ("qwen2vl", "qwen25vl"),
        ("qwen2_5_vl",),
        partial(_build, sections=_EARLIER_SECTIONS),
        _convert_earlier,
        _NAMES,
    ),
    Family(("qwen3vl",), ("qwen3_vl",), _build_later, _convert, _NAMES),
    Family(("qwen3vlmoe",), ("qwen3_vl_moe",), _build_later, _convert, _NAMES),
)
