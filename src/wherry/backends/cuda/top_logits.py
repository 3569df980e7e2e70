"""Fetches the best of each row of logits, and leaves the rest on the GPU."""

from collections.abc import Callable, Iterator

import torch

from wherry.backends.cuda import tiles
from wherry.backends.cuda.buffers import Buffer
from wherry.backends.cuda.device import Device, Launch
from wherry.backends.cuda.kernels import topk
from wherry.backends.gpu.top_logits import PILES, RECORD, top_logits
from wherry.protocol.step import Floats, TopLogits
from wherry.units import ceil_div, power_of_two

_FOUND = topk.FOUND.value


class TopLogitsFetcher:
    def __init__(self, logits: Buffer, count: torch.Tensor, device: Device) -> None:
        self._logits, self._count, self._device = logits, count, device
        rows, self._width = logits[0].shape
        self._findings = torch.empty((rows, topk.FINDINGS.value), device=device.place)
        self._records = torch.empty((rows, RECORD), device=device.place)
        self._fetched = device.pinned(rows * RECORD, torch.float32).view(rows, RECORD)

    def launches(self, rows: int) -> Iterator[Launch]:
        if not rows:
            return
        gpu, depth = self._device.gpu, power_of_two(ceil_div(self._width, PILES), 8)
        shared = {"findings": self._findings, "count": self._count}
        own = tiles.piles_at_once(gpu, depth, PILES)
        sizes = {"width": self._width, "DEPTH": depth, "OWN": own}
        dealing = {"logits": self._logits, "num_warps": tiles.warps_for(depth * own)}
        yield Launch(topk.topk_partial, (rows, PILES // own), shared | dealing | sizes)
        own = tiles.piles_at_once(gpu, _FOUND, _FOUND)
        ranking = {"records": self._records, "OWN": own, "num_warps": tiles.warps_for(_FOUND * own)}
        yield Launch(topk.topk_merge, (rows, _FOUND // own), shared | ranking)

    def fetch(self, rows: int) -> None:
        self._fetched[:rows].copy_(self._records[:rows], non_blocking=True)

    def lists(self, rows: int, whole: Callable[[int], Floats]) -> list[TopLogits]:
        """Each row's top logits, once the fetch has ended."""
        return top_logits(self._fetched.numpy()[:rows], self._width, whole)
