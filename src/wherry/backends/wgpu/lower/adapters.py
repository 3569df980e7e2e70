"""The LoRA adapters that a GPU holds, and the dispatches that apply them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wherry.backends.gpu.adapters import ADAPTED_ROWS, SPLITS, AdapterBlock, change_stride
from wherry.backends.gpu.fusion import Matmul
from wherry.backends.wgpu.device import Device, Dispatch
from wherry.backends.wgpu.kernels import low_rank
from wherry.protocol.step import Adapter
from wherry.units import ceil_div


class HeldAdapters:
    def __init__(self, block: AdapterBlock, adapters: Sequence[Adapter], device: Device) -> None:
        self._rank, self._held = block.rank, device.empty(block.size)
        for adapter in adapters:
            device.write(self._held, adapter.packed.bytes, block.starts[adapter.key])
        self._inner = device.empty(4 * block.inner_floats)
        self._changes = device.empty(4 * block.change_floats)
        self.parts = {op: device.filled(parts) for op, parts in block.parts.items()}
        self.buffers = self._held, self._inner, self._changes

    def as_residual(self, op: Matmul) -> dict[str, Any]:
        return {"residual": self._changes, "residual_stride": change_stride(op), "has_residual": 1}

    def dispatches(
        self, op: Matmul, spans: Sequence[int], given: Mapping[str, Any]
    ) -> Iterator[Dispatch]:
        """`given` has the matmul's own arguments, the step's integers and its spans' place."""
        grid = spans[ADAPTED_ROWS.index(op.out.rows)], len(op.parts)
        arguments = {
            **given,
            "held": self._held,
            "parts": self.parts[op],
            "inner": self._inner,
            "most_rank": self._rank,
            "width": op.parts[0].x.width,
            "changes": self._changes,
            "changes_stride": change_stride(op),
        }
        pieces = ceil_div(max(part.out.width for part in op.parts), low_rank.OUTPUTS)
        yield Dispatch(low_rank.lora_down(), arguments, (*grid, SPLITS))
        yield Dispatch(low_rank.lora_up(), arguments, (*grid, pieces))
