"""Gives each tensor its memory on a GPU.

A wide buffer holds 32-bit floats, row by row. A narrow one holds 16-bit floats, strip by strip, as
matmuls read them. A tensor that is read in both ways has one of each.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from wherry.backends.cuda.packing import SLAB, STRIP
from wherry.backends.gpu.fusion import Fused, FusedAttention, Matmul
from wherry.graph.graph import Graph
from wherry.graph.memory import first_users
from wherry.graph.ops import SelectRows, Tensor
from wherry.graph.stages import Stage
from wherry.protocol.step import Capacity
from wherry.units import round_up

# Its start, and the distance between its rows or its strips.
Buffer = tuple[torch.Tensor, int]


class Form(NamedTuple):
    tensor: Tensor
    is_f16: bool


class Buffers:
    def __init__(
        self,
        graph: Graph,
        stages: Mapping[Stage, list[Fused]],
        capacity: Capacity,
        device: torch.device,
    ) -> None:
        self._read: dict[Tensor, set[bool]] = defaultdict(set)
        self._written: dict[Tensor, Form] = {}
        for stage, fused in reversed(list(stages.items())):
            for tensor in stage.exports:
                self._read[tensor].add(False)
            for op in reversed(fused):
                self._choose(op)
            self._written |= {tensor: Form(tensor, False) for tensor in stage.imports}
        uses = [use for stage, fused in stages.items() for use in self._uses(stage, fused)]
        owners = first_users(uses, lambda f: (f.tensor.width, f.tensor.rows, f.is_f16))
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
        """The one that the tensor's maker writes."""
        return self._buffers[self._written[tensor]]

    def copy(self, tensor: Tensor) -> Buffer | None:
        """The other one, if it has two."""
        return self._buffers.get(Form(tensor, not self._written[tensor].is_f16))

    def _choose(self, op: Fused) -> None:
        is_f16 = bool(op.gating) if isinstance(op, Matmul) else self._read[op.out] == {True}
        self._written[op.out] = Form(op.out, is_f16)
        for form in self._reads(op):
            self._read[form.tensor].add(form.is_f16)

    def _reads(self, op: Fused) -> list[Form]:
        if isinstance(op, Matmul):
            first = op.parts[0]
            return [Form(first.x, True), *([Form(first.residual, False)] if first.residual else [])]
        if isinstance(op, FusedAttention):
            return [Form(part.tensor, False) for part in (op.queries, op.keys, op.values) if part]
        is_f16 = isinstance(op, SelectRows) and self._written[op.out].is_f16
        return [Form(tensor, is_f16) for tensor in op.parts(Tensor)]

    def _uses(self, stage: Stage, fused: list[Fused]) -> Iterator[tuple[Form, list[Form]]]:
        made: list[tuple[Tensor, list[Form]]] = [(tensor, []) for tensor in stage.imports]
        for tensor, read in made + [(op.out, self._reads(op)) for op in fused]:
            form = self._written[tensor]
            # What leaves the GPU is read after the stage's last op.
            kept = [f for f in read if f.tensor not in stage.exports]
            yield form, kept
            if (not form.is_f16) in self._read[tensor]:
                yield Form(tensor, not form.is_f16), [] if tensor in stage.exports else [form]


def _allocate(form: Form, rows: int, device: torch.device) -> Buffer:
    width = form.tensor.width
    if form.is_f16:
        # Matmuls read whole slabs, so what lies beyond the width must stay zero.
        strips = round_up(width, SLAB) // STRIP
        return torch.zeros((strips, rows, STRIP), dtype=torch.float16, device=device), rows * STRIP
    stride = round_up(width, STRIP)
    return torch.empty((rows, stride), dtype=torch.float32, device=device)[:, :width], stride
