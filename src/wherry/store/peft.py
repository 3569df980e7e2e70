"""Converts an adapter that PEFT saved into llama.cpp's GGUF form, for a base that is GGUF."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import regex

from wherry.errors import ModelFileError
from wherry.graph.adapters import for_another_base, unsupported
from wherry.models import family_named
from wherry.models.family import Family, Weights
from wherry.store.checkpoint import Checkpoint
from wherry.store.tensor_import import is_of_other_model, plain_name
from wherry.weights.derived import constant
from wherry.weights.formats import BF16, F16, F32
from wherry.weights.gguf_file import GgufFile
from wherry.weights.gguf_writer import Output, write_gguf
from wherry.weights.metadata import Metadata
from wherry.weights.safetensors_file import open_safetensors
from wherry.weights.tensor import Weight

PEFT_FILES = CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
_FEATURES = {
    "use_dora": "is a DoRA",
    "use_qalora": "is a QA-LoRA",
    "alora_invocation_tokens": "is an activated LoRA",
    "lora_bias": "has biases (lora_bias)",
    "trainable_token_indices": "trains tokens of its own (trainable_token_indices)",
    "layer_replication": "repeats layers (layer_replication)",
    "target_parameters": "changes experts (target_parameters)",
}
# These start by taking something out of the base's weights.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
# Every layer of every family has one of these.
_IN_THE_LAST_LAYER = {"q_proj", "o_proj", "down_proj"}


def convert_adapter(folder: Checkpoint, base: GgufFile, out: Path) -> None:
    """Each module's scale is multiplied into its second matrix, since GGUF has one for all."""
    config, label = folder.json(CONFIG), folder.label
    _check_config(config, label)
    family = family_named(base.architecture, base.metadata.source)
    settings, downs, ups = base.metadata.under(base.architecture), Weights(), Weights()
    for module, (down, up) in _pairs(open_safetensors(folder.path(TENSORS), label), label).items():
        # Adapters for every linear layer leave a tower's at zero if they were trained on text.
        if is_of_other_model(module) and not up.floats().any():
            continue
        name = _gguf_name(family, module, label)
        downs[name] = (
            constant(name, down.floats().T)
            if name == "token_embd.weight"
            else replace(down, name=name)
        )
        ups[name] = constant(name, up.floats() * _scale(config, module, up.columns))
    layers = settings.size("block_count") - settings.integer("nextn_predict_layers", 0)
    _check_depth(config, ups, layers, label)
    try:
        for matrices, transforms in zip((ups, downs), family.reorders(settings), strict=True):
            shapes = {name: matrix.shape for name, matrix in matrices.items()}
            for transform in transforms:
                transform(matrices)
            if shapes != {name: matrix.shape for name, matrix in matrices.items()}:
                raise ValueError
    except ValueError:
        raise for_another_base(label, "its heads differ") from None
    values = {"general.architecture": base.architecture, "general.type": "adapter"}
    tensors = [
        Output(f"{name}.lora_{part}", matrices[name], F32)
        for name in ups
        for part, matrices in (("a", downs), ("b", ups))
    ]
    # An alpha of zero stands for a scale of one.
    write_gguf(
        out,
        values | {"adapter.type": "lora", "adapter.lora.alpha": 0.0},
        {},
        tensors,
        lambda *_: None,
    )


def _check_config(config: Metadata, label: str) -> None:
    if (kind := config.text("peft_type", "LORA")) != "LORA":
        raise unsupported(label, f"is of the type {kind}")
    for key, feature in _FEATURES.items():
        if config.values.get(key):
            raise unsupported(label, feature)
    if (start := str(config.values.get("init_lora_weights")).lower()).startswith(
        _CHANGING_THE_BASE
    ):
        raise unsupported(label, f"needs the weights that {start} has changed")


def _pairs(tensors: Weights, label: str) -> dict[str, tuple[Weight, Weight]]:
    halves: dict[str, Weights] = {}
    for name, tensor in tensors.items():
        if found := _TENSOR.fullmatch(name):
            halves.setdefault(found[1], {})[found[2]] = tensor
        # PEFT saves an embedding's own weights beside its adapter.
        elif not name.endswith(".base_layer.weight"):
            raise unsupported(label, f"replaces {name.removeprefix('base_model.model.')} whole")
    for module, pair in halves.items():
        is_plain = all(
            len(t.shape) == 2 and t.rows and t.columns and t.format in (F32, F16, BF16)
            for t in pair.values()
        )
        if len(pair) < 2 or not is_plain:
            raise unsupported(label, f"has no two plain matrices for {module}")
        if not all(np.isfinite(tensor.floats()).all() for tensor in pair.values()):
            raise ModelFileError(
                f"{label} has numbers that are not finite in {module}; train it again"
            )
    return {module: (pair["A"], pair["B"]) for module, pair in halves.items()}


def _gguf_name(family: Family, module: str, label: str) -> str:
    if is_of_other_model(module) or ".experts." in module:
        raise unsupported(label, f"changes {module}, which is of a tower or an expert")
    for name in plain_name(f"{module}.weight"), f"{module}.weight":
        with suppress(KeyError):
            if found := family.gguf_name(name):
                return found
    raise for_another_base(label, f"it changes {module}, which this one lacks")


def _scale(config: Metadata, module: str, rank: int) -> float:
    alphas = config.nested("alpha_pattern")
    try:
        own = [
            key for key in alphas.values if regex.fullmatch(rf"(.*\.)?({key})", module, timeout=1)
        ]
    except (regex.error, TimeoutError) as error:
        raise config.damaged(f"its alpha_pattern cannot be used ({error})") from None
    alpha = alphas.number(own[0]) if own else config.number("lora_alpha", 8)
    return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)


def _check_depth(config: Metadata, matrices: Weights, layers: int, label: str) -> None:
    """A shallower model may have the same widths."""
    targets = config.values.get("target_modules")
    is_chosen = any(
        config.values.get(k) is not None for k in ("layers_to_transform", "exclude_modules")
    )
    is_everywhere = isinstance(targets, list) and _IN_THE_LAST_LAYER & set(map(str, targets))
    if is_everywhere and not is_chosen and not any(f"blk.{layers - 1}." in n for n in matrices):
        raise for_another_base(label, f"one with fewer than {layers} layers")
