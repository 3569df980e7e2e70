"""Gives a checkpoint's tensors the names and shapes that GGUF has for them."""

import re
from collections import defaultdict
from dataclasses import replace

from wherry.errors import ModelFileError
from wherry.models.draft_head import QWENS_NAMES
from wherry.models.family import Conversion, Family, Weights
from wherry.weights.derived import stacked
from wherry.weights.metadata import Metadata

# The parts of a checkpoint that see, hear or draft tokens.
_OTHER_MODELS = re.compile(
    r"(model\.)?(visual|vision_tower|vision_model|connector|vision_embedder|audio_tower|embed_vision|embed_audio"
    r"|multi_modal_projector|mtp)\."
)
# How a text model's names start when it is part of a larger one, or has no head.
_PREFIXES = {
    r"^(model\.(language|text)_model|language_model\.model)\.": "model.",
    r"^language_model\.(?=lm_head)": "",
    r"^(?=(embed_tokens|layers|norm)\.)": "model.",
}
_DRAFT_HEAD = re.compile(rf"(model\.)?mtp\.(layers\.0\.(.*)|({'|'.join(QWENS_NAMES)})\.(\w+))")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)(\..*)")


def is_of_other_model(name: str) -> bool:
    return bool(_OTHER_MODELS.match(name))


def imported(tensors: Weights, family: Family, conversion: Conversion, label: str) -> Weights:
    if family.draft_layer:
        layers = Metadata(conversion.hparams, label).size("block_count")
        tensors = {_as_last_layer(name, layers): tensor for name, tensor in tensors.items()}
    own = {
        plain_name(name): tensor for name, tensor in tensors.items() if not is_of_other_model(name)
    }
    weights = {}
    for name, weight in _with_experts_stacked(own, label).items():
        try:
            new_name = family.gguf_name(name)
        except KeyError:
            raise ModelFileError(
                f"{label} has the tensor {name}, which the {family.architecture} family does not; "
                "use a plain model of the family"
            ) from None
        if new_name:
            weights[new_name] = replace(weight, name=new_name)
    try:
        for transform in conversion.transforms:
            transform(weights)
    except (ValueError, IndexError) as error:
        raise ModelFileError(
            f"the tensors of {label} do not fit its config.json ({error}); fetch both again"
        ) from None
    return weights


def _as_last_layer(name: str, layers: int) -> str:
    """Qwen keeps its draft head apart, where DeepSeek has one more layer."""
    if not (match := _DRAFT_HEAD.fullmatch(name)):
        return name
    return f"model.layers.{layers}.{match[3] or f'{QWENS_NAMES[match[4]]}.{match[5]}'}"


def plain_name(name: str) -> str:
    for pattern, usual in _PREFIXES.items():
        name = re.sub(pattern, usual, name)
    return name


def _with_experts_stacked(tensors: Weights, label: str) -> Weights:
    weights, experts = {}, defaultdict[str, Weights](dict)
    for name, tensor in tensors.items():
        if match := _ONE_EXPERT.fullmatch(name):
            experts[match[1] + match[3]][match[2]] = tensor
        else:
            weights[name] = tensor
    for name, by_number in experts.items():
        numbers = [str(n) for n in range(len(by_number))]
        if (
            set(numbers) != set(by_number)
            or len({(w.shape, w.format) for w in by_number.values()}) > 1
        ):
            raise ModelFileError(
                f"{label} lacks some experts of {name}, or they differ; fetch it again"
            )
        weights[name] = stacked(name, [by_number[number] for number in numbers])
    return weights
