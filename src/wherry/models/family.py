"""What a family of models provides."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from wherry.graph.builder import GraphBuilder
from wherry.step import Floats
from wherry.weights.metadata import Metadata

Setting = int | float | str | bool | list[bool]


@dataclass(frozen=True)
class Translation:
    """What a checkpoint's config.json means in GGUF's terms."""

    # Keys under the architecture's name.
    settings: dict[str, Setting]
    extra_tensors: dict[str, Floats] = field(default_factory=dict)
    # For tensors whose GGUF name ends in the key: the checkpoint's rows, in GGUF's order.
    row_orders: dict[str, NDArray[np.intp]] = field(default_factory=dict)
    # The GGUF names of tensors that this model has no use for.
    unused: tuple[str, ...] = ()


@dataclass(frozen=True)
class Family:
    architecture: str
    # The values of `model_type` in config.json.
    model_types: tuple[str, ...]
    build: Callable[[GraphBuilder], None]
    translate: Callable[[Metadata], Translation]
    # Checkpoint module -> GGUF name, with # for a layer's number. None if it is not needed.
    tensor_names: Mapping[str, str | None]

    def gguf_name(self, checkpoint_name: str) -> str | None:
        """Raises KeyError for a tensor that the family does not have."""
        module, _, kind = checkpoint_name.rpartition(".")
        layer = re.search(r"(?<=\.)\d+(?=\.)", module)
        name = self.tensor_names[module.replace(layer[0], "#", 1) if layer else module]
        return name and f"{name.replace('#', layer[0] if layer else '')}.{kind}"
