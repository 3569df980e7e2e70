"""The tower of Mistral 3, which marks the end of each row of tokens."""

import math
from functools import partial

from wherry.graph.builder import GraphBuilder
from wherry.models import llama
from wherry.models.family import HparamValues, Weights, reordering
from wherry.models.vision.blocks import (
    CLIP_DEVIATION,
    CLIP_MEAN,
    Encoder,
    axial_rope,
    converted_sizes,
    frequencies,
)
from wherry.models.vision.tower import BICUBIC, MOST_PATCHES, Layout, Size, Tower, TowerFamily
from wherry.units import ceil_div
from wherry.weights.metadata import Metadata


def _build(g: GraphBuilder) -> Tower:
    encoder, is_ollamas = Encoder(g, "silu", 1e-5), "block_count" in g.metadata
    if g.metadata.flag("use_gelu", False):
        encoder = Encoder(g, "gelu", 1e-5)
    merge = encoder.merge("spatial_merge_size", g.metadata.integer("spatial_merge_size", 1))
    own = frequencies(encoder.metadata.number("rope.freq_base", 1e4), encoder.head_size // 2)
    rope = axial_rope(own[::2], own[1::2], interleaved=not is_ollamas)
    x = encoder.norm("pre_ln", encoder.patches(has_positions=False))
    for n in range(encoder.layers):
        x = encoder.layer(n, x, rope)
    if g.has("mm.input_norm"):
        x = encoder.norm("mm.input_norm", x, encoder.metadata.number("projector.epsilon", 1e-5))
    graph, x = encoder.graph(embeddings=x), g.input("embeddings", merge**2 * encoder.width)
    x = g.linear("mm.patch_merger", x) if g.has("mm.patch_merger") else x
    x = g.linear("mm.2", g.activation("gelu", g.linear("mm.1", x)))
    g.skip("token_embd.img_break")
    most = math.isqrt(MOST_PATCHES) // merge * merge * encoder.patch
    layout = partial(_layout, encoder.patch * merge, min(most, encoder.metadata.size("image_size")))
    return encoder.tower(
        *(CLIP_MEAN, CLIP_DEVIATION, BICUBIC),
        encoder=graph,
        projector=encoder.graph(embeddings=x),
        layout=layout,
        placeholder="[IMG]",
        token="[IMG]",
        merge=merge,
        join=lambda groups: groups.swapaxes(1, 2).reshape(len(groups), -1),
    )


def _layout(unit: int, longest: int, size: Size) -> Layout:
    ratio = max(1, max(size) / longest)
    columns, rows = (ceil_div(max(1, math.floor(side / ratio)), unit) for side in size)
    parts: list[str | int] = [columns, "[IMG_BREAK]"]
    return Layout([(columns * unit, rows * unit)], [*(parts * rows)[:-1], "[IMG_END]"])


def _convert(config: Metadata, processor: Metadata, weights: Weights) -> HparamValues:
    usual = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
    usual |= {"num_attention_heads": 16, "image_size": 1024, "patch_size": 16}
    vision = config.nested("vision_config").with_defaults(usual)
    if config.values.get("vision_feature_layer", -1) != -1:
        raise config.damaged("its projector reads another layer than the last")
    heads = vision.size("num_attention_heads")
    order = llama.pairs_side_by_side(heads, weights["v.blk.0.attn_q.weight"].rows // heads)
    reordering("attn_[qk]", order)(weights)
    base = vision.nested("rope_parameters").number("rope_theta", vision.number("rope_theta", 1e4))
    return converted_sizes(vision, processor, "gelu") | {
        "image_size": processor.nested("size").size("longest_edge", vision.size("image_size")),
        "spatial_merge_size": config.size("spatial_merge_size", 2),
        "attention.layer_norm_epsilon": 1e-5,
        "projector.epsilon": config.nested("text_config").number("rms_norm_eps", 1e-6),
        "rope.freq_base": base,
    }


_ALIASES = {
    r"^v\.patch_conv\.": "v.patch_embd.",
    r"^v\.(encoder_norm|ln_pre)\.": "v.pre_ln.",
    r"^mm\.linear_": "mm.",
    r"\.merging_layer\.": ".",
    r"^mm\.norm\.": "mm.input_norm.",
}
FAMILY = TowerFamily("pixtral", ("mistral3",), ("mistral3",), _build, _convert, _ALIASES)
