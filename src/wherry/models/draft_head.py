"""Multi-token prediction: a layer that drafts the next token but one from the model's own rows."""

import re
from collections.abc import Callable

import numpy as np

from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import Tensor
from wherry.models.blocks import output_name
from wherry.models.decoder_config import in_layers
from wherry.models.family import Conversion, Weights
from wherry.models.hparams import Hparams
from wherry.weights.derived import constant, stacked, with_columns
from wherry.weights.metadata import Metadata

# A checkpoint's copies of the model's embeddings and output are left out.
TENSOR_NAMES = in_layers(
    {
        **{name: f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm")},
        "shared_head.norm": "nextn.shared_head_norm",
        "shared_head.head": None,
        "embed_tokens": None,
    }
)
# Qwen's names for those, beside `mtp.layers`.
QWENS_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}
_ONE_EXPERT = re.compile(r"mtp\.layers\.0\.mlp\.experts\.\d+\.(gate|up|down)_proj\.weight")


def has_draft_head(weights: Weights) -> bool:
    return any(name.endswith((".nextn.eh_proj.weight", "mtp.fc.weight")) for name in weights)


def counted(conversion: Conversion, weights: Weights) -> Conversion:
    """Counts the first draft head as a last block, and drops any later ones."""
    layers = Metadata(conversion.hparams, "").size("block_count")
    if f"blk.{layers}.nextn.eh_proj.weight" not in weights:
        return conversion
    for name in [n for n in weights if n.startswith("blk.") and int(n.split(".")[1]) > layers]:
        del weights[name]
    return conversion.plus({"block_count": layers + 1, "nextn_predict_layers": 1})


def with_usual_names(weights: Weights, layer: int) -> Weights:
    """Ollama's first files of Qwen3.5 hold the head much as its checkpoint does."""
    if "mtp.fc.weight" not in weights:
        return weights
    found, block = {}, f"blk.{layer}"
    names = {
        f"mtp.{old}.": f"{block}.nextn.{new.replace('.', '_')}." for old, new in QWENS_NAMES.items()
    }
    names |= {"mtp.layers.0.": f"{block}."}
    for name, weight in weights.items():
        if start := next((old for old in names if name.startswith(old)), None):
            name = name.replace(start, names[start])
            weight = constant(name, weight.floats() + 1) if name.endswith("norm.weight") else weight
        found[name] = weight
    for part in {match[1] for name in weights if (match := _ONE_EXPERT.fullmatch(name))}:
        own = (f"mtp.layers.0.mlp.experts.{n}.{part}_proj.weight" for n in range(len(weights)))
        experts = [weights[name] for name in own if name in weights]
        found[name] = stacked(name := f"{block}.ffn_{part}_exps.weight", experts)
    return found


def build(g: GraphBuilder, layer: Callable[[GraphBuilder, Tensor, int], Tensor]) -> None:
    """Its inputs are a token's embedding, and the row that the token was drawn from."""
    hparams = Hparams(g)
    name, width, epsilon = f"blk.{hparams.layers}.nextn", hparams.width, hparams.epsilon
    both, halves = g.weight(f"{name}.eh_proj.weight", width, 2 * width), []
    if width % both.format.block:
        both = constant(both.name, both.floats())
    for n, (port, letter) in enumerate((("embeddings", "e"), ("hidden", "h"))):
        half = f"{name}.{letter}_proj"
        g.put(f"{half}.weight", with_columns(both, np.array([n]), 2, f"{half}.weight"))
        halves.append(
            g.linear(half, g.rms_norm(f"{name}.{letter}norm", g.input(port, width), epsilon))
        )
    x = layer(g, g.add(*halves), hparams.layers)
    norm, output = (f"{name}.shared_head_{part}" for part in ("norm", "head"))
    x = g.rms_norm(norm if g.has(norm) else "output_norm", x, epsilon)
    g.output("logits", g.linear(output if g.has(output) else output_name(g), x))
    g.output("hidden", x)
