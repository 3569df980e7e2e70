"""Decides in which precision each tensor lies on a GPU, and which tensors share a buffer.

Matmuls read 16-bit floats, and all other ops 32-bit ones. A tensor that is read in both ways has a
buffer of each.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from wherry.backends.gpu.fusion import Fused, FusedAttention, Matmul
from wherry.graph.memory import first_users
from wherry.graph.ops import SelectRows, Tensor
from wherry.graph.stages import Stage


class Form(NamedTuple):
    tensor: Tensor
    is_f16: bool


class BufferPlan:
    def __init__(self, stages: Mapping[Stage, list[Fused]]) -> None:
        self._read: dict[Tensor, set[bool]] = defaultdict(set)
        # The form that each tensor's maker writes.
        self.written: dict[Tensor, Form] = {}
        for stage, fused in reversed(list(stages.items())):
            for tensor in stage.exports:
                self._read[tensor].add(False)
            for op in reversed(fused):
                self._choose(op)
            self.written |= {tensor: Form(tensor, False) for tensor in stage.imports}
        uses = [use for stage, fused in stages.items() for use in self._uses(stage, fused)]
        # For each form, the first one to use its buffer.
        self.owners = first_users(uses, lambda f: (f.tensor.width, f.tensor.rows, f.is_f16))

    def _choose(self, op: Fused) -> None:
        is_f16 = bool(op.gating) if isinstance(op, Matmul) else self._read[op.out] == {True}
        self.written[op.out] = Form(op.out, is_f16)
        for form in self._reads(op):
            self._read[form.tensor].add(form.is_f16)

    def _reads(self, op: Fused) -> list[Form]:
        if isinstance(op, Matmul):
            first = op.parts[0]
            return [Form(first.x, True), *([Form(first.residual, False)] if first.residual else [])]
        if isinstance(op, FusedAttention):
            return [Form(part.tensor, False) for part in (op.queries, op.keys, op.values) if part]
        is_f16 = isinstance(op, SelectRows) and self.written[op.out].is_f16
        return [Form(tensor, is_f16) for tensor in op.parts(Tensor)]

    def _uses(self, stage: Stage, fused: list[Fused]) -> Iterator[tuple[Form, list[Form]]]:
        made: list[tuple[Tensor, list[Form]]] = [(tensor, []) for tensor in stage.imports]
        for tensor, read in made + [(op.out, self._reads(op)) for op in fused]:
            form = self.written[tensor]
            # What leaves the GPU is read after the stage's last op.
            kept = [f for f in read if f.tensor not in stage.exports]
            yield form, kept
            if (not form.is_f16) in self._read[tensor]:
                yield Form(tensor, not form.is_f16), [] if tensor in stage.exports else [form]
