"""Gives each tensor its memory on a GPU.

An f32 buffer goes row by row. An f16 one goes strip by strip, as matmuls read it.
"""

import torch

from wherry.backends.cuda.packing import SLAB, STRIP
from wherry.backends.gpu.buffers import BufferPlan, Form
from wherry.graph.graph import Graph
from wherry.graph.ops import Tensor
from wherry.protocol.step import Capacity
from wherry.units import round_up

# Its start, and the distance between its rows or its strips.
Buffer = tuple[torch.Tensor, int]


class Buffers:
    def __init__(
        self, graph: Graph, plan: BufferPlan, capacity: Capacity, device: torch.device
    ) -> None:
        self._written, owners = plan.written, plan.owners
        memory = {
            form: _allocate(form, graph.max_rows(form.tensor.rows, capacity), device)
            for form in set(owners.values())
        }
        self._buffers = {form: memory[owner] for form, owner in owners.items()}

    def f32(self, tensor: Tensor, column: int = 0) -> Buffer:
        start, stride = self._buffers[Form(tensor, False)]
        return start[:, column:], stride

    def f16(self, tensor: Tensor) -> Buffer:
        return self._buffers[Form(tensor, True)]

    def written(self, tensor: Tensor) -> Buffer:
        """The buffer that the tensor's maker writes."""
        return self._buffers[self._written[tensor]]

    def copy(self, tensor: Tensor) -> Buffer | None:
        """The tensor's other buffer, if it has two."""
        return self._buffers.get(Form(tensor, not self._written[tensor].is_f16))


def _allocate(form: Form, rows: int, device: torch.device) -> Buffer:
    width = form.tensor.width
    if form.is_f16:
        # Matmuls read whole slabs, so what lies beyond the width must stay zero.
        strips = round_up(width, SLAB) // STRIP
        return torch.zeros((strips, rows, STRIP), dtype=torch.float16, device=device), rows * STRIP
    stride = round_up(width, STRIP)
    return torch.empty((rows, stride), dtype=torch.float32, device=device)[:, :width], stride
