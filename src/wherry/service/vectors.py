"""Embeddings and rerankers' scores as callers want them."""

import asyncio
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from wherry.errors import RequestError
from wherry.protocol.step import Floats

T = TypeVar("T")
# Other requests get a turn after this many vectors.
_AT_ONCE = 16
# A model's 32-bit floats hold no more of a unit vector. Further digits would double a reply's
# size, and the time that its reader takes.
_DECIMALS = 10


@dataclass(frozen=True)
class Ranked:
    # The document's place in the list that was given.
    index: int
    # The logit's sigmoid.
    relevance_score: float
    logit: float


def ranked(vectors: list[bytes], top_n: int | None) -> list[Ranked]:
    """Orders documents by a reranker's one logit for each, the best first."""
    logits = (x for vector in vectors for x in floats_of(vector))
    found = (Ranked(n, (1 + math.tanh(x / 2)) / 2, x) for n, x in enumerate(logits))
    return sorted(found, key=lambda each: -each.logit)[: top_n or None]


async def unit_vectors(
    vectors: list[bytes], dimensions: int | None, form: Callable[[list[float]], T]
) -> list[T]:
    """Each vector is cut to `dimensions`, if given, scaled to length 1, and given that form."""
    width = len(floats_of(vectors[0])) if vectors else 0
    if dimensions and vectors and not 0 < dimensions <= width:
        raise RequestError(f"dimensions must be from 1 to the model's {width}")
    made: list[T] = []
    for start in range(0, len(vectors), _AT_ONCE):
        if start:
            await asyncio.sleep(0)
        rows = np.frombuffer(b"".join(vectors[start : start + _AT_ONCE]), "<f4")
        made += map(form, _unit(rows.reshape(-1, width)[:, : dimensions or None]))
    return made


def floats_of(vector: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(vector) // 4}f", vector))


def _unit(rows: Floats) -> list[list[float]]:
    wide = rows.astype(np.float64)
    lengths = np.sqrt((wide * wide).sum(1, keepdims=True))
    units: list[list[float]] = (wide / np.where(lengths, lengths, 1)).round(_DECIMALS).tolist()
    return units
