"""The towers of Gemma 4, which bring every picture to about the same area."""

import math
from functools import partial

import numpy as np

from wherry.graph.builder import GraphBuilder
from wherry.models.family import HparamValues, Weights
from wherry.models.vision.blocks import Encoder, axial_rope, converted_sizes, frequencies
from wherry.models.vision.tower import BICUBIC, MOST_PATCHES, Layout, Size, Tower, TowerFamily
from wherry.protocol.step import Floats
from wherry.weights.derived import Indexes, constant, outputs_of
from wherry.weights.metadata import Metadata
from wherry.weights.tensor import Weight

_LINEARS = "attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down"
_TORCH_EPSILON = 1e-5
_BOUNDS = "input_min", "input_max", "output_min", "output_max"


def _build(g: GraphBuilder) -> Tower:
    encoder = Encoder(g, "gelu_tanh")
    metadata, width, size = encoder.metadata, encoder.width, encoder.head_size
    merge, tokens = encoder.merge("projector.scale_factor", 3), metadata.size("soft_tokens", 280)
    table = g.weight("position_embd.weight", 2, None, width)
    if size % 4 or tokens * merge**2 > MOST_PATCHES or tokens * merge > table.shape[1]:
        raise metadata.damaged("its tower's heads or its count of tokens are impossible")
    _unpack_bounds(g, encoder.layers)
    own = frequencies(metadata.number("rope.freq_base", 100), size // 4)
    x = encoder.patches(has_positions=True)
    for n in range(encoder.layers):
        _pair_halves(g, n, size)
        x = encoder.layer(n, x, axial_rope(own, own))
    graph = encoder.graph(embeddings=x)
    bias, scale = (g.optional(name, width) for name in ("std_bias", "std_scale"))
    x = g.norm_by(width, g.input("embeddings", width), encoder.epsilon)
    projector = encoder.graph(embeddings=encoder.linear("mm.input_projection", x))
    # Whatever its settings say, the tower itself brings the colours to between -1 and 1.
    encoder.metadata = metadata.with_values({"image_mean": None, "image_std": None})
    return encoder.tower(
        *([0.5] * 3, [0.5] * 3, BICUBIC),
        encoder=graph,
        projector=projector,
        layout=partial(_layout, encoder.patch * merge, tokens),
        placeholder="<|image|>",
        token="<|image|>",
        merge=merge,
        join=partial(_pooled, bias, scale),
        positions=partial(_positions, table),
        longest_run=tokens,
    )


def _build_unified(g: GraphBuilder) -> Tower:
    """The 12B model has no encoder: a large patch is normalized, projected, and is one token."""
    metadata = g.metadata.under("vision")
    patch = metadata.size("patch_size") * metadata.size("projector.scale_factor", 3)
    width, tokens = metadata.size("embedding_length"), metadata.size("soft_tokens", 280)
    table = g.weight("position_embd.weight", 2, None, width)
    if tokens > min(MOST_PATCHES, table.shape[1]):
        raise metadata.damaged("its tower's count of tokens is impossible")
    pixels = g.weight("patch_norm.1.weight", 3 * patch**2).columns
    x = g.layer_norm("patch_norm.1", g.input("embeddings", pixels), _TORCH_EPSILON)
    x = g.layer_norm("patch_norm.2", g.linear("patch_embd", x, width), _TORCH_EPSILON)
    x = g.add(x, g.input("positions", width))
    g.output("embeddings", g.layer_norm("patch_norm.3", x, _TORCH_EPSILON))
    encoder = g.for_every_row(MOST_PATCHES)
    epsilon = metadata.number("attention.layer_norm_epsilon", 1e-6)
    x = g.norm_by(width, g.input("embeddings", width), epsilon)
    g.output("embeddings", g.linear("mm.input_projection", x))
    g.check_all_used()
    return Tower(
        encoder=encoder,
        projector=g.for_every_row(MOST_PATCHES),
        layout=partial(_layout, patch, tokens),
        placeholder="<|image|>",
        token="<|image|>",
        patch=patch,
        merge=1,
        resample=BICUBIC,
        mean=[0.0] * 3,
        deviation=[1.0] * 3,
        positions=partial(_positions, table),
        longest_run=tokens,
    )


def _unpack_bounds(g: GraphBuilder, layers: int) -> None:
    """Some of Ollama's files hold the linear layers' bounds in one tensor."""
    if packed := g.take("clamp_data"):
        linears = [f"blk.{n}.{name}" for n in range(min(layers, 1024)) for name in _LINEARS]
        names = (f"{name}.{end}" for name in (*linears, "mm.input_projection") for end in _BOUNDS)
        values = packed.floats().ravel()
        # Bounds that a checkpoint lacks are zeros there.
        is_set = np.abs(values[: len(values) // 2 * 2]).reshape(-1, 2).any(1).repeat(2)
        for name, value, is_bound in zip(names, values, is_set, strict=False):
            if is_bound:
                g.put(name, constant(name, [value]))


def _pair_halves(g: GraphBuilder, layer: int, size: int) -> None:
    """Each half of a head turns by itself, the first with the column. RoPE pairs whole halves."""
    order = np.arange(size).reshape(2, 2, -1)[::-1].swapaxes(0, 1).ravel()
    for name in (
        f"blk.{layer}.attn_{part}{kind}.weight" for part in "qk" for kind in ("", "_norm")
    ):
        if (weight := g.take(name)) and not weight.shape[0] % size:
            rows = np.arange(0, weight.shape[0], size)[:, None] + order
            g.put(name, outputs_of(weight, rows.ravel(), name))


def _positions(table: Weight, rows: Indexes, columns: Indexes) -> Floats:
    return table.rows_at(columns.tolist()) + table.rows_at((rows + table.shape[1]).tolist())


def _pooled(bias: Weight | None, scale: Weight | None, groups: Floats) -> Floats:
    rows: Floats = groups.mean(1) * np.float32(math.sqrt(groups.shape[2]))
    return (rows - bias.floats()) * scale.floats() if bias and scale else rows


def _layout(unit: int, tokens: int, size: Size) -> Layout:
    factor = math.sqrt(tokens * unit**2 / (size[0] * size[1]))
    columns, rows = (math.floor(factor * side / unit) for side in size)
    if not (rows and columns):
        long = min(max(size) // min(size), tokens)
        columns, rows = (long, 1) if columns else (1, long)
    return Layout([(columns * unit, rows * unit)], ["<|image>", rows * columns, "<image|>"])


def _convert(config: Metadata, processor: Metadata, weights: Weights) -> HparamValues:
    usual = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16}
    vision = config.nested("vision_config").with_defaults(
        usual | {"num_attention_heads": 12, "patch_size": 16}
    )
    name, patch = "v.patch_embd.weight", vision.size("patch_size")
    weights[name] = constant(
        name, np.moveaxis(weights[name].floats().reshape(-1, patch, patch, 3), 3, 1)
    )
    for name in [name for name in weights if name.endswith(_BOUNDS)]:
        weights[name] = constant(name, weights[name].floats().reshape(1))
    return converted_sizes(vision, processor, "gelu_pytorch_tanh") | {
        "image_size": 224,
        "image_mean": [0.0] * 3,
        "image_std": [1.0] * 3,
        "projector.scale_factor": vision.size("pooling_kernel_size", 3),
        "soft_tokens": processor.size("max_soft_tokens", 280),
        "attention.layer_norm_epsilon": vision.number("rms_norm_eps", 1e-6),
        "rope.freq_base": vision.nested("rope_parameters").number("rope_theta", 100),
    }


def _convert_unified(config: Metadata, processor: Metadata, weights: Weights) -> HparamValues:
    vision = config.nested("vision_config")
    patch, merge = vision.size("patch_size", 16), vision.size("pooling_kernel_size", 3)
    # Checkpoints go pixel by pixel, and GGUF colour by colour.
    for name in "v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias":
        shape = weights[name].shape
        pixels = weights[name].floats().reshape(*shape[:-1], -1, 3)
        weights[name] = constant(name, pixels.swapaxes(-1, -2).reshape(shape))
    name = "v.position_embd.weight"
    weights[name] = constant(name, weights[name].floats().swapaxes(0, 1))
    return dict.fromkeys(("block_count", "feed_forward_length", "attention.head_count"), 0) | {
        "activation": "identity",
        "image_size": 224,
        "embedding_length": vision.size("mm_embed_dim", 3840),
        "patch_size": patch,
        "projector.scale_factor": merge,
        "soft_tokens": processor.size("max_soft_tokens", 280),
        "attention.layer_norm_epsilon": vision.number("rms_norm_eps", 1e-6),
    }


_ALIASES = {
    r"\.linear\.weight$": ".weight",
    r"^v\.patch_embedder\.input_proj\.": "v.patch_embd.",
    r"^v\.patch_embedder\.position_embedding_table$": "v.position_embd.weight",
    r"^mm\.embedding_projection\.": "mm.input_projection.",
    r"\.input_layernorm\.": ".ln1.",
    r"\.post_attention_layernorm\.": ".attn_post_norm.",
    r"\.pre_feedforward_layernorm\.": ".ln2.",
    r"\.post_feedforward_layernorm\.": ".ffn_post_norm.",
}
_UNIFIED_ALIASES = {
    r"^(model\.)?vision_embedder\.": "mm.",
    r"^mm\.patch_ln(\d)\.": r"v.patch_norm.\1.",
    r"^mm\.pos_norm\.": "v.patch_norm.3.",
    r"^mm\.patch_dense\.": "v.patch_embd.",
    r"^mm\.pos_embedding$": "v.position_embd.weight",
    r"^mm\.(multimodal_embedder\.)?embedding_projection\.": "mm.input_projection.",
}
FAMILIES = (
    TowerFamily("gemma4v", ("gemma4",), ("gemma4",), _build, _convert, _ALIASES),
    TowerFamily(
        "gemma4uv", (), ("gemma4_unified",), _build_unified, _convert_unified, _UNIFIED_ALIASES
    ),
)
