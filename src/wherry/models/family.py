"""The parts that a family of models provides."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import Tensor
from wherry.weights.derived import Indexes, constant, outputs_of
from wherry.weights.metadata import Metadata
from wherry.weights.tensor import Weight

HparamValue = int | float | str | bool | list[bool] | list[int] | list[float]
HparamValues = dict[str, HparamValue]
Weights = dict[str, Weight]
# Changes a checkpoint's tensors, which already have their GGUF names, into what GGUF holds.
TensorTransform = Callable[[Weights], None]
Reorders = tuple[list[TensorTransform], list[TensorTransform]]


@dataclass(frozen=True)
class Conversion:
    """A checkpoint's config.json in GGUF's terms."""

    # Keys under the architecture's name.
    hparams: HparamValues
    transforms: tuple[TensorTransform, ...] = ()

    def plus(self, hparams: HparamValues, *transforms: TensorTransform) -> "Conversion":
        return Conversion(self.hparams | hparams, self.transforms + transforms)

    def __or__(self, other: "Conversion") -> "Conversion":
        return self.plus(other.hparams, *other.transforms)


@dataclass(frozen=True)
class Family:
    # The first is the one that is written.
    architectures: tuple[str, ...]
    # The values of `model_type` in config.json.
    model_types: tuple[str, ...]
    build: Callable[[GraphBuilder], None]
    convert: Callable[[Metadata], Conversion]
    # A checkpoint's module or tensor -> its GGUF name, with # for a layer's number. None if it is
    # not needed.
    tensor_names: Mapping[str, str | None]
    # What a config.json may leave out.
    defaults: Mapping[str, object] = field(default_factory=dict)
    # A pattern for a tensor's name in Ollama's files -> what llama.cpp's have in its place.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # Takes a GGUF file's settings, and gives what `convert` does to the order of matrices' rows,
    # and of their columns. An adapter needs the same.
    reorders: Callable[[Metadata], Reorders] = lambda _: ([], [])
    # Builds the layer of that number, if the family's models may have a draft head.
    draft_layer: Callable[[GraphBuilder, Tensor, int], Tensor] | None = None

    @property
    def architecture(self) -> str:
        return self.architectures[0]

    def gguf_name(self, checkpoint_name: str) -> str | None:
        """Raises KeyError for a tensor that the family does not have."""
        layer = re.search(r"(?<=\.)\d+(?=\.)", checkpoint_name)
        pattern = checkpoint_name.replace(f".{layer[0]}.", ".#.", 1) if layer else checkpoint_name
        if pattern in self.tensor_names:
            name = self.tensor_names[pattern]
        else:
            module, _, kind = pattern.rpartition(".")
            name = self.tensor_names[module] and f"{self.tensor_names[module]}.{kind}"
        return name and name.replace("#", layer[0] if layer else "")

    def usual_name(self, name: str) -> str:
        for pattern, usual in self.aliases.items():
            name = re.sub(pattern, usual, name)
        return name


def each(pattern: str, change: Callable[[Weight], Weight]) -> TensorTransform:
    """Changes every tensor that has the pattern in its name."""

    def transform(weights: Weights) -> None:
        weights.update({n: change(w) for n, w in weights.items() if re.search(pattern, n)})

    return transform


def reordering(module: str, order: Indexes) -> TensorTransform:
    """Puts the outputs of each such module in that order."""
    return each(rf"\.{module}(\.weight|\.bias)?$", lambda w: outputs_of(w, order, w.name))


def adding(name: str, values: ArrayLike) -> TensorTransform:
    return lambda weights: weights.update({name: constant(name, values)})


def dropping(pattern: str) -> TensorTransform:
    def transform(weights: Weights) -> None:
        for name in [name for name in weights if re.search(pattern, name)]:
            del weights[name]

    return transform


def flat_taps(pattern: str) -> TensorTransform:
    """A transform for convolutions, whose checkpoints have an axis of one input channel."""
    return each(
        rf"{pattern}\.weight$", lambda w: constant(w.name, w.floats().reshape(-1, w.columns))
    )


def plus_one(pattern: str) -> TensorTransform:
    """A transform for norms whose checkpoints store each weight less one."""
    return each(pattern, lambda weight: constant(weight.name, weight.floats() + 1))


# Checkpoints store the logarithm of the rate at which a recurrent state fades.
NEGATIVE_RATES = each(r"\.ssm_a$", lambda rates: constant(rates.name, -np.exp(rates.floats())))
