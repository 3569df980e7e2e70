"""Brings weights to a GPU, and into the packing that its kernels read."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from wherry.backends.cuda.device import Device
from wherry.backends.cuda.packing import Packing, packing_for
from wherry.backends.cuda.repack import repack
from wherry.protocol.phases import timed
from wherry.weights.tensor import Bytes, Weight
from wherry.weights.widen import widened

# Weights that go up at once. Repacking takes about a dozen bytes for each.
_SLICE = 1 << 23
_SLICES_UNDER_WAY = 3


class Matrix(NamedTuple):
    packing: Packing
    rows: int
    columns: int
    arrays: tuple[torch.Tensor, ...]
    row_scales: torch.Tensor


def row_places(weights: Sequence[Weight], in_turns: bool) -> list[slice]:
    """The places of each weight's rows in their joint matrix."""
    if in_turns:
        return [slice(n, None, len(weights)) for n in range(len(weights))]
    ends = itertools.accumulate((weight.rows for weight in weights), initial=0)
    return [slice(*pair) for pair in itertools.pairwise(ends)]


class Uploader:
    """The file is read into one pinned buffer while the GPU copies and repacks the others."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._ring: list[tuple[torch.Tensor, Callable[[], None]]] = []
        self._matrices: dict[tuple[Weight, ...], Matrix] = {}

    def matrix(self, weights: tuple[Weight, ...], in_turns: bool = False) -> Matrix:
        """One matrix made of weights that have one format and one width."""
        if weights not in self._matrices:
            packing, columns = packing_for(weights[0].format), weights[0].columns
            rows, place = sum(weight.rows for weight in weights), self._device.place
            shapes = packing.shapes(rows, columns)
            arrays = [torch.empty(shape, dtype=torch.uint8, device=place) for shape in shapes]
            row_scales = torch.empty(rows, dtype=torch.float32, device=place)
            for weight, own in zip(weights, row_places(weights, in_turns), strict=True):
                self._upload(weight, [array[:, own] for array in arrays], row_scales[own])
            words = (
                array.view(torch.int16 if n < 2 and array.shape[2] == 16 else torch.int32)
                if array.numel()
                # No kernel reads it, but it must be an address.
                else row_scales.view(torch.int32)
                for n, array in enumerate(arrays)
            )
            self._matrices[weights] = Matrix(packing, rows, columns, tuple(words), row_scales)
        return self._matrices[weights]

    def vector(self, weight: Weight) -> torch.Tensor:
        values = torch.tensor(weight.floats().ravel(), device=self._device.place)
        weight.release(range(weight.rows))
        return values

    def _upload(self, weight: Weight, arrays: list[torch.Tensor], scales: torch.Tensor) -> None:
        weight = widened(weight)
        stored, at_once = weight.raw(), max(1, _SLICE // weight.columns)
        for start in range(0, weight.rows, at_once):
            rows = slice(start, min(start + at_once, weight.rows))
            with timed("upload"):
                sent = self._sent(stored[rows])
            with timed("repack"):
                repacked = repack(sent, weight.format)
                for array, part in zip(arrays, repacked.arrays, strict=True):
                    if part is not None:
                        array[:, rows] = part
                scales[rows] = repacked.row_scales
            weight.release(range(rows.start, rows.stop))

    def _sent(self, rows: Bytes) -> torch.Tensor:
        buffer = None
        if len(self._ring) == _SLICES_UNDER_WAY:
            buffer, wait = self._ring.pop(0)
            wait()
        if buffer is None or len(buffer) < rows.size:
            buffer = self._device.pinned(rows.size, torch.uint8)
        used = buffer[: rows.size].view(rows.shape)
        with timed("read"):
            used.numpy()[:] = rows
        sent = used.to(self._device.place, non_blocking=True)
        self._ring.append((buffer, self._device.mark()))
        return sent
