"""Runs a graph, or some stages of one, on one adapter."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from wherry.backends.batch import Batch, check_tokens
from wherry.backends.devices import DeviceError, DeviceInfo
from wherry.backends.gpu.adapters import AdapterBlock
from wherry.backends.gpu.fusion import Matmul
from wherry.backends.gpu.inputs import BatchBucket
from wherry.backends.gpu.top_logits import RECORD, top_logits
from wherry.backends.profiler import KernelProfiler
from wherry.backends.wgpu.device import Buffer, Command, Copy, Device, Error
from wherry.backends.wgpu.fusion import NormedMatmul
from wherry.backends.wgpu.kernels.topk import topk
from wherry.backends.wgpu.lower.adapters import HeldAdapters
from wherry.backends.wgpu.lower.attention import RopeTables
from wherry.backends.wgpu.lower.context import LoweringContext, Shape, stride_of
from wherry.backends.wgpu.lower.stage import lower
from wherry.backends.wgpu.tiles import Choices, Tiles
from wherry.errors import WherryError
from wherry.graph.graph import Graph
from wherry.graph.ops import Rows, Tensor
from wherry.graph.stages import Stage
from wherry.protocol.phases import timed
from wherry.protocol.step import Adapter, Capacity, Floats, Outputs, PageEdit, Step
from wherry.units import power_of_two

# A submission is ended after this many, since a system resets a GPU that seems to hang.
_SUBMITTED_MULTIPLY_ADDS = 1 << 35
# Mesa's software adapter ends a kernel's loops after 65,535 rounds, in silence.
_SOFTWARE_CONTEXT = 16384
_KEPT_PROGRAMS = 64


class _Prepared(NamedTuple):
    batch: Batch
    shape: Shape
    # What must be written before it runs, beside the step's integers.
    writes: list[tuple[Buffer, Floats]]
    # The command buffers of its only stage, if they have been encoded ahead.
    encoded: list[Any]


class WgpuBackend:
    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        device: Device,
        stages: Sequence[Stage],
        tiles: Tiles,
    ) -> None:
        self._graph, self._capacity, self._device, self._stages = graph, capacity, device, stages
        self._context = context = LoweringContext(graph, stages, capacity, device, tiles)
        self._rope_tables = RopeTables(context)
        self._dispatchers = lower(context, self._rope_tables)
        self._integers = np.zeros(context.layout.size, np.int32)
        self._next: _Prepared | None = None
        # Each stage's commands for a shape, in submissions.
        self._programs: dict[tuple[Stage, Shape], list[list[Command]]] = {}
        # The allocator gives out places one at a time.
        self._writing = threading.Lock()
        self._records = self._outbox = None
        if stages[-1].ops[-1] is graph.ops[-1] and graph.gives_logits:
            size = 4 * RECORD * power_of_two(capacity.step_outputs)
            self._records, self._outbox = device.empty(size), device.outbox(size)
            given = context.tensors(logits=graph.output)
            given |= {"records": self._records, "width": graph.output.width}
            self._dispatchers[stages[-1]].append(context.each_row(topk(), Rows.OUTPUTS, 1, given))
        device.wait()

    @classmethod
    def whole(
        cls, gpu: DeviceInfo, choices: Choices, graph: Graph, capacity: Capacity
    ) -> "WgpuBackend":
        stages = [Stage(gpu.id, graph.ops)]
        return cls(graph, capacity, Device(gpu, choices.features), stages, choices.tiles)

    def retile(self, tiles: Tiles) -> None:
        self._context.tiles = tiles
        self._programs.clear()

    def compile(self) -> None:
        """Builds every kernel that a step can need, so that no request waits for one."""
        with timed("compile"):
            for tokens in (1, 2, 32, power_of_two(self._capacity.step_tokens)):
                outputs = min(tokens, power_of_two(self._capacity.step_outputs))
                spans = ((1, 1),) * len(self._graph.attending_rows)
                bucket = BatchBucket(tokens, outputs, tokens * self._graph.experts_used, spans)
                for stage in self._stages:
                    for dispatcher in self._dispatchers[stage]:
                        for dispatch in dispatcher(Shape(bucket, self._capacity.context)):
                            self._device.compile(dispatch.kernel)

    def submit(self, step: Step) -> None:
        prepared, self._next = self._next, None
        if prepared and prepared.batch.step is step:
            ids = [token for chunk in step.chunks for token in chunk.tokens]
            check_tokens(ids, self._graph)
            self._context.layout.set_ids(ids)
            self._send(prepared)
        else:
            self.begin(Batch(step, self._graph, self._capacity))
        self.run(self._stages[0])

    def prepare_next(self, step: Step) -> None:
        if (batch := Batch(step, self._graph, self._capacity)).has_given_rows:
            return
        self._next = prepared = self._prepare(batch)
        prepared.encoded.extend(self._encode(self._stages[0], prepared.shape))

    def collect(self) -> Outputs:
        if not self._outbox:
            return self.read(self._graph.output)
        rows = self._step.batch.count(Rows.OUTPUTS)
        data = self._device.collect(self._outbox, 4 * RECORD * rows)
        records = np.frombuffer(data, np.float32).reshape(rows, RECORD)
        return top_logits(records, self._graph.output.width, self._whole_row)

    def close(self) -> None:
        device = self._device
        vars(self).clear()
        device.release()

    def synchronize(self) -> None:
        self._device.wait()

    def edit(self, edits: Sequence[PageEdit]) -> None:
        for edit in edits:
            # It may move pages.
            self._next = None
            self._context.arena.allocator.apply(edit)

    def resize_cache(self, cache_bytes: int) -> bool:
        self._next = None
        self._programs.clear()
        is_done = self._context.arena.resize(cache_bytes)
        # The old buffer is freed only once its copy is seen to have ended.
        self._device.wait()
        return is_done

    def hold_adapters(self, adapters: Sequence[Adapter]) -> bool:
        context, device = self._context, self._device
        fused = (op for ops in context.fused.values() for op in ops)
        plain = (op.matmul if isinstance(op, NormedMatmul) else op for op in fused)
        matmuls = (op for op in plain if isinstance(op, Matmul))
        block = AdapterBlock(self._graph, self._capacity, matmuls, adapters)
        device.unbind(context.adapters.buffers if context.adapters else ())
        self._programs.clear()
        self._next = context.adapters = None
        context.layout.adapter_starts = {}
        device.wait()
        try:
            context.adapters = HeldAdapters(block, adapters, device)
        except (DeviceError, Error):
            return False
        context.layout.adapter_starts = block.starts
        return True

    def page_size(self, group: int) -> int:
        return self._context.arena.page_bytes(group)

    def read_page(self, group: int, page: int) -> bytes:
        return self._context.arena.read(group, page)

    def write_page(self, group: int, page: int, data: memoryview) -> None:
        with self._writing:
            # Making room for it may move other pages.
            self._next = None
            self._context.arena.write(group, page, data)

    def begin(self, batch: Batch) -> None:
        self.edit(batch.step.edits)
        self._send(self._prepare(batch))
        for tensor, row, given in batch.given():
            self._write(self._context.given[tensor], tensor, given, row)

    def run(self, stage: Stage) -> None:
        step, shape = self._step.batch.step, self._step.shape
        if step.kernels is None:
            for encoded in self._step.encoded or self._encode(stage, shape):
                self._device.submit(encoded)
            return
        program = self.program(stage, shape)
        durations = [duration for part in program for duration in self._device.time(part)]
        self._device.run(copies=self._copies(stage, shape))
        calls = ((f"wgpu_{c.name}", c.ops) for part in program for c in part)
        KernelProfiler(calls).record(step, durations)

    def read(self, tensor: Tensor) -> Floats:
        return self._read(tensor, 0, self._step.batch.count(tensor.rows))

    def write(self, tensor: Tensor, rows: Floats) -> None:
        self._write(self._context.buffers[tensor], tensor, rows, 0)

    def program(self, stage: Stage, shape: Shape) -> list[list[Command]]:
        if (stage, shape) not in self._programs:
            program, work = [list[Command]()], 0
            for dispatcher in self._dispatchers[stage]:
                for dispatch in dispatcher(shape):
                    if work > _SUBMITTED_MULTIPLY_ADDS:
                        program, work = [*program, []], 0
                    program[-1] += self._device.bind(dispatch)
                    work += dispatch.multiply_adds
            if len(self._programs) == _KEPT_PROGRAMS * len(self._stages):
                del self._programs[next(iter(self._programs))]
            self._programs[stage, shape] = program
        return self._programs[stage, shape]

    def _prepare(self, batch: Batch) -> _Prepared:
        if self._device.gpu.is_software and batch.longest > _SOFTWARE_CONTEXT:
            raise WherryError(
                f"a software adapter miscomputes more than {_SOFTWARE_CONTEXT} tokens; "
                "unset WHERRY_BACKEND"
            )
        context = self._context
        bucket = context.layout.fill(self._integers, batch, context.arena.allocator)
        shape = Shape(bucket, power_of_two(batch.longest, 128))
        return _Prepared(batch, shape, list(self._rope_tables.contents(batch)), [])

    def _send(self, prepared: _Prepared) -> None:
        self._step, context = prepared, self._context
        self._device.write(context.inputs, self._integers[: context.layout.length])
        for buffer, contents in prepared.writes:
            self._device.write(buffer, contents)

    def _encode(self, stage: Stage, shape: Shape) -> Iterator[Any]:
        *earlier, last = self.program(stage, shape)
        yield from map(self._device.encode, earlier)
        yield self._device.encode(last, self._copies(stage, shape))

    def _copies(self, stage: Stage, shape: Shape) -> list[Copy]:
        size = 4 * RECORD * shape.bucket.outputs
        is_wanted = self._outbox and stage is self._stages[-1] and size
        return [Copy(self._records, 0, self._outbox, 0, size)] if is_wanted else []

    def _whole_row(self, row: int) -> Floats:
        return self._read(self._graph.output, row, 1).reshape(-1)

    def _read(self, tensor: Tensor, first: int, count: int) -> Floats:
        stride = stride_of(tensor)
        data = self._device.read(
            self._context.buffers[tensor], 4 * first * stride, 4 * count * stride
        )
        return np.frombuffer(data, np.float32).reshape(count, stride)[:, : tensor.width]

    def _write(self, buffer: Buffer, tensor: Tensor, rows: Floats, first: int) -> None:
        padded = np.zeros((len(rows), stride_of(tensor)), np.float32)
        padded[:, : tensor.width] = rows
        self._device.write(buffer, padded, 4 * first * stride_of(tensor))
