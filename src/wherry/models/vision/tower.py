"""A vision tower: how it sizes a picture, and the two graphs that turn its patches into rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from wherry.graph.builder import GraphBuilder
from wherry.graph.graph import Graph
from wherry.models.family import HparamValues, Weights
from wherry.protocol.step import Floats
from wherry.weights.derived import Indexes
from wherry.weights.metadata import Metadata

# A width and a height, in pixels.
Size = tuple[int, int]
# Pillow's numbers for its filters.
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
# In one view. Attention's time grows with the square of it.
MOST_PATCHES = 1 << 14


class Layout(NamedTuple):
    """What becomes of a picture of some size."""

    # It is resized to each in turn.
    sizes: list[Size]
    # In the prompt: texts, and between them the lengths of the runs of its rows.
    parts: list[str | int]
    # If it is cut into squares, which a small copy of the whole follows: their side.
    tile: int = 0
    # Its rows and columns of tokens, if the text model's positions follow them.
    grid: tuple[int, int] | None = None
    # Whether it has fewer pixels than the model's own processor would leave it.
    is_capped: bool = False


def side_by_side(groups: Floats) -> Floats:
    return groups.reshape(len(groups), -1)


@dataclass(frozen=True)
class Tower:
    """A view's patches go through the encoder, in squares of `merge` by `merge` that stay together.

    Each square is then joined into one row for the projector. A graph's outputs lie side by side.
    """

    encoder: Graph
    projector: Graph
    layout: Callable[[Size], Layout]
    # What a chat template writes for a picture, and the token that stands for a row.
    placeholder: str
    token: str
    patch: int
    merge: int
    resample: int
    mean: list[float]
    deviation: list[float]
    # Takes squares by patches by numbers.
    join: Callable[[Floats], Floats] = side_by_side
    # Gives what is added to each patch, from the patches' rows and columns.
    positions: Callable[[Indexes, Indexes], Floats] | None = None
    # The side, in squares, of the windows to which some layers' attention keeps.
    window: int = 0
    # The most rows in a run, if the text model's tokens may see each other within one.
    longest_run: int = 0


@dataclass(frozen=True)
class TowerFamily:
    # As llama.cpp's projector files name it.
    projector_type: str
    # The text models whose files from Ollama's registry may hold it.
    architectures: tuple[str, ...]
    model_types: tuple[str, ...]
    build: Callable[[GraphBuilder], Tower]
    # Takes config.json, the image processor's settings and the tensors, which it may change. Gives
    # keys under `clip.vision`.
    convert: Callable[[Metadata, Metadata, Weights], HparamValues]
    # Patterns in tensors' names, and what llama.cpp's have in their place.
    aliases: dict[str, str] = field(default_factory=dict)


def mean_of(groups: Floats) -> Floats:
    return np.asarray(groups.mean(1), np.float32)
