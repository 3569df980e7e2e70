"""The towers of SmolVLM and Gemma 3, which see squares of one size."""

import math
from functools import partial
from typing import Any

from wherry.graph.builder import GraphBuilder
from wherry.models.family import HparamValues, Weights, dropping, plus_one
from wherry.models.vision.blocks import HALVES, Encoder, converted_sizes
from wherry.models.vision.tower import BILINEAR, LANCZOS, Layout, Size, Tower, TowerFamily, mean_of
from wherry.protocol.step import Floats
from wherry.units import round_up
from wherry.weights.derived import Indexes, constant, transposed
from wherry.weights.metadata import Metadata
from wherry.weights.tensor import Weight

_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}
_LONGEST_SIDE = 4096
_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"


def _encode(encoder: Encoder) -> dict[str, Any]:
    """Gives the fields of a tower that its encoder decides."""
    # SigLIP's pooling head serves only its own training.
    encoder.g.skip("head.")
    x = encoder.patches(has_positions=True)
    for n in range(encoder.layers):
        x = encoder.layer(n, x)
    table, side = encoder.square_table()
    graph = encoder.graph(embeddings=encoder.norm("post_ln", x))
    return {"encoder": graph, "positions": partial(_positions, table, side)}


def _positions(table: Weight, side: int, rows: Indexes, columns: Indexes) -> Floats:
    return table.rows_at((rows * side + columns).tolist())


def _squares(encoder: Encoder, merge: int) -> tuple[int, int]:
    """A view's side in pixels, and its tokens."""
    if (side := encoder.square_table()[1]) % merge:
        raise encoder.metadata.damaged("its tower's patches cannot be merged as it says")
    return side * encoder.patch, (side // merge) ** 2


def _build_smolvlm(g: GraphBuilder) -> Tower:
    encoder = Encoder(g, "gelu_tanh")
    merge, encoded = encoder.merge("projector.scale_factor", 2), _encode(encoder)
    side, tokens = _squares(encoder, merge)
    longest = encoder.metadata.size("preproc_image_size", 4 * side)
    x = g.linear("mm.model.fc", g.input("embeddings", merge**2 * encoder.width))
    layout = partial(_tiled, side, tokens, longest, encoder.metadata.flag("splits", True))
    return encoder.tower(
        *(HALVES, HALVES, LANCZOS),
        **encoded,
        projector=encoder.graph(embeddings=x),
        layout=layout,
        placeholder="<image>",
        token="<image>",
        merge=merge,
    )


def _tiled(side: int, tokens: int, longest: int, splits: bool, size: Size) -> Layout:
    """The longer side is brought to `longest`, and then both to whole tiles."""
    is_wide = size[0] >= size[1]

    def shorter(long: int, of: Size) -> int:
        ratio = of[0] / of[1]
        return int(long / ratio if is_wide else long * ratio)

    def oriented(long: int, short: int) -> Size:
        return (long, max(1, short)) if is_wide else (max(1, short), long)

    first = oriented(longest, round_up(shorter(longest, size), 2))
    if longest > _LONGEST_SIDE:
        first = oriented(_LONGEST_SIDE, shorter(_LONGEST_SIDE, first))
    long = round_up(max(first), side)
    second = (
        oriented(long, round_up(max(1, shorter(long, first)), side)) if splits else (side, side)
    )
    whole: list[str | int] = [_AROUND + _WHOLE, tokens, _AROUND]
    if second == (side, side):
        return Layout([first, second], whole)
    parts: list[str | int] = []
    for row in range(second[1] // side):
        for column in range(second[0] // side):
            parts += f"{_AROUND}<row_{row + 1}_col_{column + 1}>", tokens
        parts.append("\n")
    return Layout([first, second], [*parts, "\n", *whole], side)


def _build_gemma3(g: GraphBuilder) -> Tower:
    encoder = Encoder(g, "gelu_tanh")
    usual = encoder.square_table()[1] // math.isqrt(g.metadata.size("mm.tokens_per_image", 256))
    merge, encoded = encoder.merge("projector.scale_factor", usual), _encode(encoder)
    side, tokens = _squares(encoder, merge)
    stored = g.weight("mm.input_projection.weight", encoder.width, None)
    floats = stored if stored.format.block == 1 else constant(stored.name, stored.floats())
    g.put("mm.input_projection.weight", transposed(floats))
    x = encoder.norm("mm.soft_emb_norm", g.input("embeddings", encoder.width))
    parts: list[str | int] = ["\n\n<start_of_image>", tokens, "<end_of_image>\n\n"]
    return encoder.tower(
        *(HALVES, HALVES, BILINEAR),
        **encoded,
        projector=encoder.graph(embeddings=g.linear("mm.input_projection", x)),
        layout=lambda _: Layout([(side, side)], parts),
        placeholder="<start_of_image>",
        token="<image_soft_token>",
        merge=merge,
        join=mean_of,
        longest_run=tokens,
    )


def _sizes(vision: Metadata, processor: Metadata, weights: Weights) -> HparamValues:
    dropping(r"^v\.head\.")(weights)
    return converted_sizes(vision, processor, "gelu_pytorch_tanh") | {
        "image_size": vision.size("image_size"),
        "attention.layer_norm_epsilon": vision.number("layer_norm_eps", 1e-6),
    }


def _convert_smolvlm(config: Metadata, processor: Metadata, weights: Weights) -> HparamValues:
    usual = _DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    vision = config.nested("vision_config").with_defaults(usual)
    longest = processor.nested("size").size("longest_edge", 4 * vision.size("image_size"))
    return _sizes(vision, processor, weights) | {
        "projector.scale_factor": config.size("scale_factor", 2),
        "preproc_image_size": longest,
        "splits": processor.flag("do_image_splitting", True),
    }


def _convert_gemma3(config: Metadata, processor: Metadata, weights: Weights) -> HparamValues:
    usual = _DEFAULTS | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
    vision = config.nested("vision_config").with_defaults(usual)
    plus_one(r"soft_emb_norm")(weights)
    side = vision.size("image_size") // vision.size("patch_size")
    merge = side // math.isqrt(config.size("mm_tokens_per_image", 256))
    return _sizes(vision, processor, weights) | {"projector.scale_factor": merge}


FAMILIES = (
    TowerFamily("idefics3", (), ("idefics3", "smolvlm"), _build_smolvlm, _convert_smolvlm),
    TowerFamily("gemma3", ("gemma3",), ("gemma3",), _build_gemma3, _convert_gemma3),
)
