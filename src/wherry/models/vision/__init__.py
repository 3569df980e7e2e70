"""The families of vision towers, in llama.cpp's projector files, Ollama's files and checkpoints."""

import re
from dataclasses import replace

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.graph import Graph
from wherry.models.family import HparamValues, Weights
from wherry.models.vision import gemma4, pixtral, qwen, siglip
from wherry.models.vision.tower import Tower, TowerFamily
from wherry.weights.gguf_file import GgufFile
from wherry.weights.metadata import Metadata

PROJECTOR = "clip"
_FAMILIES = (*siglip.FAMILIES, *gemma4.FAMILIES, *qwen.FAMILIES, pixtral.FAMILY)
_IN_CHECKPOINTS = {
    r"^(model\.)?(visual|vision_tower|vision_model)(\.vision_model)?(\.embeddings)?\.": "v.",
    r"^(model\.)?(multi_modal_projector|embed_vision)\.": "mm.",
    r"^(model\.)?connector\.modality_projection\.proj\.": "mm.model.fc.",
    r"^v\.(encoder\.layers|transformer\.layers|blocks)\.": "v.blk.",
    r"\.(self_attn|attention)\.([qkv])_proj\.": r".attn_\2.",
    r"\.self_attn\.([qk])_norm\.": r".attn_\1_norm.",
    r"\.((self_attn|attention)\.o(ut)?_proj|attn\.proj)\.": ".attn_out.",
    r"\.attn\.qkv\.": ".attn_qkv.",
    r"\.(mlp|feed_forward)\.(gate|up|down)_proj\.": r".ffn_\2.",
    r"_projection_weight$": "_projection.weight",
}
# What checkpoints and Ollama's files both have.
_ALIASES = {
    r"^v\.(patch|position)_embedding\.": r"v.\1_embd.",
    r"^v\.post_layernorm\.": "v.post_ln.",
    r"(?<=\d)\.(layer_norm1|norm1|attention_norm|attn_norm)\.": ".ln1.",
    r"(?<=\d)\.(layer_norm2|norm2|ffn_norm)\.": ".ln2.",
    r"\.attn_output\.": ".attn_out.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"^mm\.mm_": "mm.",
}


def is_projector(file: GgufFile) -> bool:
    """Only the first part of a model that is split names its architecture."""
    return file.metadata.text("general.architecture", "") == PROJECTOR


def has_tower(file: GgufFile) -> bool:
    return any(name.startswith("v.") for name in file.weights)


def build_tower(file: GgufFile, text: Graph | None = None) -> Tower:
    """`file` is a projector, or a model with its tower inside. It must fit the model `text`."""
    metadata, family = file.metadata, _family_of(file)
    weights = {
        _renamed(name, _ALIASES | family.aliases).removeprefix("v."): weight
        for name, weight in file.weights.items()
        if name.startswith(("v.", "mm.")) and not name.startswith("mm.a.")
    }
    tower = family.build(GraphBuilder(replace(file, weights=weights), "f16", others=()))
    widths = [tensor.width for tensor in tower.projector.outputs.values()]
    if text and widths != [tensor.width for tensor in text.inputs.values()]:
        raise ModelFileError(
            f"the projector of {metadata.source} was made for another model; use the one that "
            "came with it"
        )
    return tower


def convert_tower(
    config: Metadata, processor: Metadata, tensors: Weights
) -> tuple[dict[str, object], Weights] | None:
    """Gives a projector file's keys and tensors, if the checkpoint has a known kind of tower."""
    model_type = config.text("model_type")
    if not (family := next((f for f in _FAMILIES if model_type in f.model_types), None)):
        return None
    names = {old: _renamed(old, _IN_CHECKPOINTS | _ALIASES | family.aliases) for old in tensors}
    weights = {new: tensors[old] for old, new in names.items() if new.startswith(("v.", "mm."))}
    if not weights:
        return None
    try:
        hparams: HparamValues = family.convert(config, processor, weights)
    except (ValueError, LookupError) as error:
        raise config.damaged(f"its tower does not fit its tensors ({error})") from None
    values: dict[str, object] = {
        "general.architecture": PROJECTOR,
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": family.projector_type,
        f"clip.use_{'silu' if hparams['activation'] == 'silu' else 'gelu'}": True,
    }
    values |= {f"clip.vision.{key}": value for key, value in hparams.items()}
    tower = build_tower(GgufFile(Metadata(values, config.source), {}, weights))
    # llama.cpp cannot do without these.
    values["clip.vision.projection_dim"] = tower.projector.output.width
    values.setdefault("clip.vision.image_mean", tower.mean)
    values.setdefault("clip.vision.image_std", tower.deviation)
    return values, weights


def _family_of(file: GgufFile) -> TowerFamily:
    metadata, name = file.metadata, file.architecture
    if name == PROJECTOR:
        name = metadata.text(
            "clip.vision.projector_type", metadata.text("clip.projector_type", "mlp")
        )
    for family in _FAMILIES:
        if name in (family.projector_type, *family.architectures):
            return family
    raise ModelFileError(
        f"{metadata.source} has a vision tower of the kind {name!r}, which wherry does not run; "
        f"choose one of these: {', '.join(family.projector_type for family in _FAMILIES)}"
    )


def _renamed(name: str, aliases: dict[str, str]) -> str:
    for pattern, usual in aliases.items():
        name = re.sub(pattern, usual, name)
    return name
