"""Weights made from others. Each is put together when it is read, so none lies in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wherry.weights.formats import F16, F32, Format
from wherry.weights.tensor import Bytes, Weight

Indexes = NDArray[np.intp]


@dataclass(frozen=True, eq=False, kw_only=True)
class _DerivedWeight(Weight):
    make: Callable[[], Bytes]
    sources: tuple[Weight, ...]
    # If it is some rows of its one source, those.
    picked: Indexes | None = None

    def raw(self) -> Bytes:
        """The bytes are made afresh by each call."""
        rows = np.ascontiguousarray(self.make()).reshape(self.rows, self.row_bytes)
        for source in self.sources:
            source.release(range(source.rows))
        return rows


def derived(
    name: str, format: Format, shape: tuple[int, ...], make: Callable[[], Bytes], *sources: Weight
) -> Weight:
    return _DerivedWeight(name, format, shape, b"", make=make, sources=sources)


def constant(name: str, values: ArrayLike) -> Weight:
    floats = np.asarray(values, np.float32)
    return Weight(name, F32, floats.shape, floats.tobytes())


def reshaped(weight: Weight, *shape: int) -> Weight:
    return derived(weight.name, weight.format, shape, weight.raw, weight)


def outputs_of(weight: Weight, order: Indexes, name: str) -> Weight:
    """The chosen rows of a matrix or of each expert's, or the chosen numbers of a vector."""
    is_vector = len(weight.shape) == 1 or name.endswith(".bias")
    if order.max(initial=0) >= weight.shape[-1 if is_vector else -2]:
        raise ValueError(f"{weight.name} has too few rows")
    if is_vector:
        return constant(name, weight.floats()[..., order])

    def make() -> Bytes:
        return weight.raw().reshape(-1, weight.shape[-2], weight.row_bytes)[:, order]

    shape = (*weight.shape[:-2], len(order), weight.columns)
    return _DerivedWeight(
        name, weight.format, shape, b"", make=make, sources=(weight,), picked=order
    )


def origin(weight: Weight) -> tuple[Weight, Indexes]:
    """The matrix of which a weight is some rows, or else the weight itself, and those rows."""
    if isinstance(weight, _DerivedWeight) and weight.picked is not None:
        whole, rows = origin(weight.sources[0])
        return whole, rows[weight.picked]
    return weight, np.arange(weight.rows)


def with_columns(weight: Weight, runs: Indexes, count: int, name: str = "") -> Weight:
    """The weight with its columns cut into `count` runs of whole blocks, of which it has those."""
    if weight.columns % (count * weight.format.block):
        raise ValueError(f"the columns of {weight.name} cannot be parted")

    def make() -> Bytes:
        return weight.raw().reshape(weight.rows, count, -1)[:, runs]

    shape = *weight.shape[:-1], weight.columns // count * len(runs)
    return derived(name or weight.name, weight.format, shape, make, weight)


def transposed(weight: Weight) -> Weight:
    """The weight with its last two axes exchanged. One in blocks becomes 16-bit floats."""
    *outer, rows, columns = weight.shape
    format = weight.format if weight.format.block == 1 else F16

    def make() -> Bytes:
        stored = weight.raw() if format is weight.format else weight.floats().astype(np.float16)
        numbers = stored.view(f"u{format.block_bytes}").reshape(-1, rows, columns)
        return np.ascontiguousarray(numbers.swapaxes(1, 2)).view(np.uint8)

    return derived(weight.name, format, (*outer, columns, rows), make, weight)


def stacked(name: str, weights: Sequence[Weight]) -> Weight:
    """Stacks weights of one shape and one format. Single numbers become a vector."""
    first = weights[0]
    shape = (len(weights),) + (() if first.shape == (1,) else first.shape)

    def make() -> Bytes:
        return np.stack([weight.raw() for weight in weights])

    return derived(name, first.format, shape, make, *weights)
