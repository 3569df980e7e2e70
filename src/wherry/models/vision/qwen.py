"""The towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5, which keep a picture's proportions."""

import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import RopeConfig, Tensor
from wherry.models.family import HparamValues, Weights
from wherry.models.vision.blocks import (
    CLIP_DEVIATION,
    CLIP_MEAN,
    HALVES,
    Encoder,
    axial_rope,
    converted_sizes,
    frequencies,
)
from wherry.models.vision.tower import BICUBIC, MOST_PATCHES, Layout, Size, Tower, TowerFamily
from wherry.protocol.step import Floats
from wherry.weights.derived import Indexes, constant, outputs_of
from wherry.weights.metadata import Metadata
from wherry.weights.tensor import Weight

_START, _TOKEN, _END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
_OWN_NAMES = {"num_hidden_layers": "depth", "num_attention_heads": "num_heads"}


def _rope(encoder: Encoder) -> RopeConfig:
    own = frequencies(encoder.metadata.number("rope.freq_base", 1e4), encoder.head_size // 4)
    return axial_rope(own, own)


def _project(g: GraphBuilder, first: str, second: str, x: Tensor) -> Tensor:
    return g.linear(second, g.activation("gelu", g.linear(first, x)))


def _fields(encoder: Encoder, merge: int, least: int, most: int) -> dict[str, Any]:
    """`least` and `most` are the usual bounds on a picture's pixels."""
    metadata = encoder.metadata
    least = metadata.size("image_min_pixels", metadata.integer("shortest_edge", 0) or least)
    most = metadata.size("image_max_pixels", metadata.integer("longest_edge", 0) or most)
    layout = partial(_layout, encoder.patch * merge, least, most, MOST_PATCHES // merge**2)
    return {
        "layout": layout,
        "placeholder": _START + _TOKEN + _END,
        "token": _TOKEN,
        "merge": merge,
    }


def _layout(unit: int, least: int, most: int, most_tokens: int, size: Size) -> Layout:
    def squares(most: int) -> list[int]:
        sides, area = [round(side / unit) for side in size], size[0] * size[1]
        if math.prod(sides) * unit**2 > most:
            return [max(1, math.floor(side / math.sqrt(area / most) / unit)) for side in size]
        if math.prod(sides) * unit**2 < least:
            return [math.ceil(side * math.sqrt(least / area) / unit) for side in size]
        return sides

    columns, rows = wanted = squares(most)
    if columns * rows > most_tokens:
        columns, rows = squares(most_tokens * unit**2)
        # A sliver's short side cannot shrink any further.
        columns = min(columns, most_tokens // min(rows, math.isqrt(most_tokens)))
        rows = min(rows, most_tokens // columns)
    parts: list[str | int] = [_START, rows * columns, _END]
    return Layout(
        [(columns * unit, rows * unit)], parts, 0, (rows, columns), [columns, rows] != wanted
    )


def _build_windowed(g: GraphBuilder) -> Tower:
    encoder = Encoder(g, "silu")
    metadata, merge, rope = encoder.metadata, encoder.merge("spatial_merge_size", 2), _rope(encoder)
    period = metadata.size("n_wa_pattern", 8)
    whole = metadata.items("fullatt_block_indexes", int, [*range(period - 1, 1024, period)])
    x = encoder.patches(has_positions=False)
    for n in range(encoder.layers):
        x = encoder.layer(n, x, rope, is_windowed=n not in whole)
    window = max(1, metadata.size("window_size", 112) // merge // encoder.patch)
    graph = encoder.graph(embeddings=encoder.norm("post_ln", x))
    x = _project(g, "mm.0", "mm.2", g.input("embeddings", merge**2 * encoder.width))
    return encoder.tower(
        *(CLIP_MEAN, CLIP_DEVIATION, BICUBIC),
        **_fields(encoder, merge, 56 * 56, 12845056),
        encoder=replace(graph, longest_block=(window * merge) ** 2),
        projector=encoder.graph(embeddings=x),
        window=window,
    )


def _build_deep(g: GraphBuilder) -> Tower:
    """Some layers' results are projected too, and added after the text model's first layers."""
    encoder = Encoder(g, "gelu_tanh")
    merge, rope = encoder.merge("spatial_merge_size", 2), _rope(encoder)
    listed = encoder.metadata.items("deepstack_visual_indexes", int, [])
    x, early = encoder.patches(has_positions=True), {}
    for n in range(encoder.layers):
        x = encoder.layer(n, x, rope)
        # Ollama's files count them, and llama.cpp's name them by their layer.
        counted = f"deepstack_merger.{listed.index(n)}" if n in listed else ""
        if name := next(filter(lambda name: g.has(f"{name}.fc1"), (counted, f"deepstack.{n}")), ""):
            early[name] = x
    graph, width = (
        encoder.graph(embeddings=encoder.norm("post_ln", x), **early),
        merge**2 * encoder.width,
    )
    outputs = {"embeddings": _project(g, "mm.0", "mm.2", g.input("embeddings", width))}
    for name in early:
        x = encoder.norm(f"{name}.norm", g.input(name, width))
        outputs[name] = _project(g, f"{name}.fc1", f"{name}.fc2", x)
    positions = partial(_interpolated, *encoder.square_table())
    return encoder.tower(
        *(HALVES, HALVES, BICUBIC),
        **_fields(encoder, merge, 65536, 16777216),
        encoder=graph,
        projector=encoder.graph(**outputs),
        positions=positions,
    )


def _interpolated(table: Weight, side: int, rows: Indexes, columns: Indexes) -> Floats:
    """The learned square is stretched over the picture, corner to corner."""

    def shares(count: int) -> Floats:
        places = np.linspace(0, side - 1, count, dtype=np.float32)[:, None]
        return np.asarray(np.maximum(0, 1 - np.abs(places - np.arange(side))), np.float32)

    tall = shares(rows.max() + 1) @ table.floats().reshape(side, -1)
    whole: Floats = shares(columns.max() + 1) @ tall.reshape(len(tall), side, -1)
    return whole[rows, columns]


def _convert(
    vision: Metadata, processor: Metadata, weights: Weights, activation: str
) -> HparamValues:
    # A tensor in GGUF has at most four axes.
    frames = weights["v.patch_embd.weight"].floats()
    if frames.ndim != 5 or frames.shape[2] != 2:
        raise vision.damaged("its patches do not span two frames")
    for n, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")):
        weights[name] = constant(name, frames[:, :, n])
    size = processor.nested("size")
    bounds = {
        f"image_{end}_pixels": processor.integer(f"{end}_pixels", size.integer(edge, 0))
        for end, edge in (("min", "shortest_edge"), ("max", "longest_edge"))
    }
    found = converted_sizes(vision, processor, activation, lambda name: _OWN_NAMES[name])
    return (
        found
        | {key: n for key, n in bounds.items() if n}
        | {
            "spatial_merge_size": vision.size("spatial_merge_size", 2),
            "attention.layer_norm_epsilon": 1e-6,
            "rope.freq_base": vision.nested("rope_parameters").number("rope_theta", 1e4),
        }
    )


def _convert_windowed(config: Metadata, processor: Metadata, weights: Weights) -> HparamValues:
    usual = {"depth": 32, "num_heads": 16, "intermediate_size": 3420, "patch_size": 14}
    vision = config.nested("vision_config").with_defaults(usual)
    for name in [name for name in weights if ".attn_qkv." in name]:
        whole = weights.pop(name)
        for part, rows in zip("qkv", np.split(np.arange(whole.shape[0]), 3), strict=True):
            own = name.replace("qkv", part)
            weights[own] = outputs_of(whole, rows, own)
    whole_layers = vision.items("fullatt_block_indexes", int, [7, 15, 23, 31])
    return _convert(vision, processor, weights, "silu") | {
        "image_size": 560,
        "window_size": vision.size("window_size", 112),
        "fullatt_block_indexes": whole_layers or [-1],
        "n_wa_pattern": [*whole_layers, 1023][0] + 1,
    }


def _convert_deep(config: Metadata, processor: Metadata, weights: Weights) -> HparamValues:
    usual = {"depth": 27, "num_heads": 16, "intermediate_size": 4304, "patch_size": 16}
    vision = config.nested("vision_config").with_defaults(usual)
    layers = vision.items("deepstack_visual_indexes", int, [])
    for name in list(weights):
        if found := re.match(r"v\.deepstack_merger\.(\d+)", name):
            weight, layer = weights.pop(name), layers[int(found[1])]
            if layer < vision.size("depth"):
                weights[name.replace(found[0], f"v.deepstack.{layer}")] = weight
    side = math.isqrt(vision.size("num_position_embeddings", 2304))
    return _convert(vision, processor, weights, "gelu_pytorch_tanh") | {
        "image_size": side * vision.size("patch_size"),
        "is_deepstack_layers": [n in layers for n in range(min(vision.size("depth"), 1024))],
    }


_ALIASES = {
    r"^v\.patch_embd_0\.": "v.patch_embd.",
    r"^v\.patch_embd_1\.weight": "v.patch_embd.weight.1",
    r"^v\.patch_embed(\.proj)?\.": "v.patch_embd.",
    r"^v\.pos_embed\.": "v.position_embd.",
    r"^v\.merger\.(ln_q|norm)\.": "v.post_ln.",
    r"^v\.merger\.(mlp\.0|linear_fc1)\.": "mm.0.",
    r"^v\.merger\.(mlp\.2|linear_fc2)\.": "mm.2.",
    r"^v\.deepstack_merger(_list)?\.(\d+)\.(linear_)?": r"v.deepstack_merger.\2.",
}
FAMILIES = (
    TowerFamily(
        "qwen2.5vl_merger",
        ("qwen25vl",),
        ("qwen2_5_vl",),
        _build_windowed,
        _convert_windowed,
        _ALIASES,
    ),
    TowerFamily(
        "qwen3vl_merger",
        ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"),
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        _build_deep,
        _convert_deep,
        _ALIASES,
    ),
)
