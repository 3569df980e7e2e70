"""The memory of one loaded graph, which its dispatches are bound to."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from wherry.backends.gpu.inputs import BatchBucket, StepLayout
from wherry.backends.wgpu.arena import Arena
from wherry.backends.wgpu.device import Buffer, Device, Dispatch
from wherry.backends.wgpu.fusion import Fused, fuse_stage, reads_of, writes_of
from wherry.backends.wgpu.kernels import rows as row_kernels
from wherry.backends.wgpu.kernels.low_rank import SPAN_ROWS
from wherry.backends.wgpu.kernels.pages import page_bytes
from wherry.backends.wgpu.kernels.shader import Kernel
from wherry.backends.wgpu.lower.adapters import HeldAdapters
from wherry.backends.wgpu.packing import ROW_UNIT
from wherry.backends.wgpu.tiles import Tiles
from wherry.backends.wgpu.weights import Uploader
from wherry.graph.graph import Graph
from wherry.graph.memory import first_users
from wherry.graph.ops import Rows, Tensor
from wherry.graph.stages import Stage, page_layout
from wherry.protocol.step import Capacity
from wherry.units import ceil_div, round_up

# The most tokens in a short span, and in a long one.
SPAN_TOKENS = 1, 32
Arguments = dict[str, Any]


class Shape(NamedTuple):
    """All that a step's dispatches depend on."""

    bucket: BatchBucket
    # The longest context, rounded up to a power of two.
    context: int


# An op's dispatches for a step of that shape.
Dispatcher = Callable[[Shape], Iterator[Dispatch]]


def stride_of(tensor: Tensor) -> int:
    return round_up(tensor.width, ROW_UNIT)


class LoweringContext:
    def __init__(
        self,
        graph: Graph,
        stages: Sequence[Stage],
        capacity: Capacity,
        device: Device,
        tiles: Tiles,
    ) -> None:
        self.graph, self.capacity, self.device, self.tiles = graph, capacity, device, tiles
        self.fused = {stage: fuse_stage(stage) for stage in stages}
        self.pages = page_layout(graph, (op for stage in stages for op in stage.ops), page_bytes)
        self.arena = Arena(graph.cache_groups, self.pages.sizes, capacity, device)
        self.layout = StepLayout(
            graph, capacity, SPAN_TOKENS, fewest_rows=1, adapter_rows=SPAN_ROWS
        )
        self.adapters: HeldAdapters | None = None
        self.inputs, self.uploader = device.empty(4 * self.layout.size), Uploader(device)
        self.given = {tensor: self._rows_for(tensor) for tensor in graph.inputs.values()}
        owners = _owners(self.fused)
        memory = {tensor: self._rows_for(tensor) for tensor in set(owners.values())}
        self.buffers = {tensor: memory[owner] for tensor, owner in owners.items()}

    def place(self, name: Hashable) -> int:
        """The index in `inputs` of a part of the step."""
        return int(self.layout.places[name].start)

    def tensors(self, **named: Tensor | None) -> Arguments:
        """Each tensor's buffer, and the distance between its rows."""
        arguments = {}
        for name, tensor in named.items():
            arguments[name] = self.buffers[tensor] if tensor else self.device.unused
            arguments[f"{name}_stride"] = stride_of(tensor) if tensor else 0
        return arguments

    def counting(self, rows: Rows) -> Arguments:
        return {"inputs": self.inputs, "count": self.place(rows)}

    def each_row(self, kernel: Kernel, rows: Rows, parts: int, given: Arguments) -> Dispatcher:
        """The dispatcher for a kernel whose workgroup has one of a row's `parts`."""
        arguments = self.counting(rows) | given
        return lambda shape: iter(
            [Dispatch(kernel, arguments, (shape.bucket.count(rows), parts, 1))]
        )

    def elementwise(
        self, out: Tensor, x: Tensor, other: Tensor | None = None, **given: object
    ) -> Dispatcher:
        """The dispatcher of an elementwise op, which with no more arguments is a copy."""
        plain = {"activation": 0, "before": 1, "after": 1, "how": row_kernels.ALONE, "x_column": 0}
        in_order = {"gathers": "sources" in given, "sources": self.inputs, "first_source": 0}
        sizes = {"width": out.width, "broadcasts": x.width < out.width}
        arguments = self.tensors(out=out, x=x, other=other) | plain | in_order | sizes | given
        parts = ceil_div(out.width, row_kernels.PART_COLUMNS)
        return self.each_row(row_kernels.elementwise(), out.rows, parts, arguments)

    def _rows_for(self, tensor: Tensor) -> Buffer:
        rows = self.graph.max_rows(tensor.rows, self.capacity)
        return self.device.empty(4 * rows * stride_of(tensor))


def _owners(stages: Mapping[Stage, list[Fused]]) -> dict[Tensor, Tensor]:
    """For each tensor, the first to use its buffer. No op writes a buffer that it reads."""
    uses: list[tuple[Tensor, list[Tensor]]] = []
    for stage, fused in stages.items():
        uses += ((tensor, []) for tensor in stage.imports)
        for op in fused:
            *earlier, last = writes_of(op)
            # What leaves the GPU is read after the stage's last op.
            read = [tensor for tensor in (*reads_of(op), *earlier) if tensor not in stage.exports]
            uses += (*((tensor, []) for tensor in earlier), (last, read))
    return first_users(uses, lambda tensor: (tensor.width, tensor.rows))
