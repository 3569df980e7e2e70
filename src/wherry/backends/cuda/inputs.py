"""Brings each step's array of integers to the GPU."""

from collections.abc import Hashable

import torch

from wherry.backends.batch import Batch
from wherry.backends.cuda.device import Device
from wherry.backends.gpu.inputs import BatchBucket, StepLayout
from wherry.backends.gpu.pages import PageAllocator


class StepInputs:
    def __init__(self, layout: StepLayout, device: Device) -> None:
        self.layout = layout
        self._on_gpu = torch.zeros(layout.size, dtype=torch.int32, device=device.place)
        # One may still be on its way to the GPU while the other is filled.
        self._filling, self._sent = (device.pinned(layout.size, torch.int32) for _ in range(2))

    def __getitem__(self, name: Hashable) -> torch.Tensor:
        return self._on_gpu[self.layout.places[name]]

    def fill(self, batch: Batch, allocator: PageAllocator) -> BatchBucket:
        return self.layout.fill(self._filling.numpy(), batch, allocator)

    def set_ids(self, ids: list[int]) -> None:
        self.layout.set_ids(ids)

    def send(self) -> None:
        length = self.layout.length
        self._on_gpu[:length].copy_(self._filling[:length], non_blocking=True)
        self._filling, self._sent = self._sent, self._filling
