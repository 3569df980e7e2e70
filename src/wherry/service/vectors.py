"""Embeddings as clients want them."""

import math

from wherry.errors import RequestError


def unit_vectors(vectors: list[list[float]], dimensions: int | None) -> list[list[float]]:
    """Each is cut to `dimensions`, if given, and then scaled to length 1."""
    if dimensions and vectors and not 0 < dimensions <= len(vectors[0]):
        raise RequestError(f"dimensions must be from 1 to the model's {len(vectors[0])}")
    return [_unit(vector[: dimensions or None]) for vector in vectors]


def _unit(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1.0
    return [value / length for value in vector]
