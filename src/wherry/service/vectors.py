"""Embeddings and rerankers' scores as callers want them."""

import math
from dataclasses import dataclass

from wherry.errors import RequestError


@dataclass(frozen=True)
class Ranked:
    # The document's place in the list that was given.
    index: int
    # The logit's sigmoid.
    relevance_score: float
    logit: float


def ranked(vectors: list[list[float]], top_n: int | None) -> list[Ranked]:
    """Orders documents by a reranker's one logit for each, the best first."""
    found = (Ranked(n, (1 + math.tanh(x / 2)) / 2, x) for n, (x,) in enumerate(vectors))
    return sorted(found, key=lambda each: -each.logit)[: top_n or None]


def unit_vectors(vectors: list[list[float]], dimensions: int | None) -> list[list[float]]:
    """Each vector is cut to `dimensions`, if given, and then scaled to length 1."""
    if dimensions and vectors and not 0 < dimensions <= len(vectors[0]):
        raise RequestError(f"dimensions must be from 1 to the model's {len(vectors[0])}")
    return [_unit(vector[: dimensions or None]) for vector in vectors]


def _unit(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1.0
    return [value / length for value in vector]
