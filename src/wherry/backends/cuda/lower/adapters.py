"""The adapters that a GPU holds, and the launches that apply them."""

from collections.abc import Sequence

import torch

from wherry.backends.cuda.buffers import Buffer, Buffers
from wherry.backends.cuda.device import Launch
from wherry.backends.cuda.inputs import StepInputs
from wherry.backends.cuda.kernels import low_rank
from wherry.backends.gpu.adapters import ADAPTED_ROWS, SPLITS, AdapterBlock, change_stride
from wherry.backends.gpu.fusion import Matmul
from wherry.protocol.step import Adapter
from wherry.units import ceil_div


class HeldAdapters:
    def __init__(
        self,
        block: AdapterBlock,
        adapters: Sequence[Adapter],
        buffers: Buffers,
        inputs: StepInputs,
        place: torch.device,
    ) -> None:
        self._buffers, self._inputs, self._rank = buffers, inputs, block.rank
        self._held = torch.zeros(block.size, dtype=torch.uint8, device=place)
        for adapter in adapters:
            own = torch.from_numpy(adapter.packed.bytes)
            self._held[block.starts[adapter.key] :][: len(own)] = own
        self._inner = torch.empty(block.inner_floats, device=place)
        self._changes = torch.empty(block.change_floats, device=place)
        self.parts = {op: torch.tensor(parts, device=place) for op, parts in block.parts.items()}

    def changes(self, op: Matmul) -> Buffer:
        return self._changes, change_stride(op)

    def launches(self, op: Matmul, spans: Sequence[int]) -> tuple[Launch, Launch]:
        first, grid = op.parts[0], (spans[ADAPTED_ROWS.index(op.out.rows)], len(op.parts))
        given = {"inner": self._inner, "held": self._held, "parts": self.parts[op]}
        both = given | {"spans": self._inputs["adapters", op.out.rows], "most_rank": self._rank}
        down = {"x": self._buffers.f16(first.x), "width": first.x.width}
        up = {
            "out": self.changes(op),
            "residual": self._buffers.f32(first.residual) if first.residual else self.changes(op),
            "has_residual": int(first.residual is not None),
        }
        pieces = ceil_div(max(part.out.width for part in op.parts), low_rank.OUTPUTS.value)
        return (
            Launch(low_rank.lora_down, (*grid, SPLITS), both | down),
            Launch(low_rank.lora_up, (*grid, pieces), both | up),
        )
