"""Brings weights to an adapter, which packs them itself."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wherry.backends.wgpu.device import Buffer, Device, Dispatch
from wherry.backends.wgpu.kernels.unpack import table_of
from wherry.backends.wgpu.kernels.weights import REPACK_WORDS, repack
from wherry.backends.wgpu.packing import PANEL_ROWS, TILE_ROWS, Packing, packing_for
from wherry.protocol.phases import timed
from wherry.units import ceil_div, round_up
from wherry.weights.tensor import Bytes, Weight

# The bytes that go up at once, and that may wait in wgpu's staging memory.
_SLICE_BYTES, _STAGED_BYTES = 16 << 20, 64 << 20


class Shard(NamedTuple):
    """As many of a matrix's rows as one binding holds."""

    weights: Buffer
    shard_start: int
    shard_rows: int


class Matrix(NamedTuple):
    packing: Packing
    slabs: int
    # Those of one expert, with their padding. A dense matrix is one expert.
    expert_rows: int
    shards: list[Shard]
    table: Buffer


def row_places(weights: Sequence[Weight], in_turns: bool) -> tuple[list[NDArray[np.intp]], int]:
    """The places of each weight's rows in their joint matrix, and the rows of one expert there."""
    counts = [weight.shape[-2] for weight in weights]
    expert_rows = round_up(sum(counts), TILE_ROWS)
    experts = np.arange(weights[0].rows // counts[0])[:, None] * expert_rows
    places = (
        np.arange(n, sum(counts), len(counts)) if in_turns else sum(counts[:n]) + np.arange(count)
        for n, count in enumerate(counts)
    )
    return [(experts + own).ravel() for own in places], expert_rows


class Uploader:
    def __init__(self, device: Device) -> None:
        self._device, self._staged = device, 0
        self._matrices: dict[tuple[Weight, ...], Matrix] = {}
        self._tables: dict[Packing, Buffer] = {}

    def matrix(self, weights: tuple[Weight, ...], in_turns: bool = False) -> Matrix:
        """One matrix made of weights that have one format and one width."""
        if weights not in self._matrices:
            self._matrices[weights] = self._upload(weights, in_turns)
        return self._matrices[weights]

    def vector(self, *weights: Weight) -> Buffer:
        """The weights' floats, end to end."""
        return self._device.filled(np.concatenate([weight.floats().ravel() for weight in weights]))

    def _upload(self, weights: tuple[Weight, ...], in_turns: bool) -> Matrix:
        device, packing, columns = self._device, packing_for(weights[0].format), weights[0].columns
        places, expert_rows = row_places(weights, in_turns)
        rows = round_up(int(places[-1][-1]) + 1, expert_rows)
        most = max(1, device.limits.binding_bytes // packing.size(1, columns)) * TILE_ROWS
        bounds = ((start, min(most, rows - start)) for start in range(0, rows, most))
        shards = [Shard(device.empty(packing.size(n, columns)), start, n) for start, n in bounds]
        order = device.filled(np.array(packing.order, np.uint32))
        for weight, targets in zip(weights, places, strict=True):
            with timed("read"):
                stored = weight.raw()
            at_once = max(1, min(_SLICE_BYTES, device.limits.binding_bytes) // weight.row_bytes)
            for shard in shards:
                own = targets - shard.shard_start
                first, end = own.searchsorted([0, shard.shard_rows]).tolist()
                for start in range(first, end, at_once):
                    part = slice(start, min(start + at_once, end))
                    with timed("upload"):
                        self._repack(packing, columns, stored[part], own[part], order, shard)
                    weight.release(range(part.start, part.stop))
        if packing not in self._tables:
            self._tables[packing] = device.filled(table_of(packing))
        return Matrix(packing, packing.slabs(columns), expert_rows, shards, self._tables[packing])

    def _repack(
        self,
        packing: Packing,
        columns: int,
        rows: Bytes,
        targets: NDArray[np.intp],
        order: Buffer,
        shard: Shard,
    ) -> None:
        device, words = self._device, packing.slabs(columns) * packing.words
        sent = {"file": device.filled(rows), "targets": device.filled(targets.astype(np.uint32))}
        sizes = {"rows": len(rows), "row_bytes": rows.shape[1], "row_words": words}
        slab = {"order": order, "slab_words": packing.words, "slab_bytes": len(packing.order)}
        grid = ceil_div(words, REPACK_WORDS), ceil_div(len(rows), PANEL_ROWS), 1
        device.run([*device.bind(Dispatch(repack(), sent | sizes | slab | shard._asdict(), grid))])
        device.unbind([order])
        self._staged += rows.size
        if self._staged > _STAGED_BYTES:
            self._staged = 0
            device.wait()
