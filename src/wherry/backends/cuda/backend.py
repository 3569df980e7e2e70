"""Runs a graph, or some stages of one, on one GPU."""

import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from wherry.backends.batch import Batch, check_tokens
from wherry.backends.cuda.device import Device, Launch, launch_all, open_device
from wherry.backends.cuda.lower.adapters import HeldAdapters
from wherry.backends.cuda.lower.context import LoweringContext
from wherry.backends.cuda.lower.stage import lower
from wherry.backends.cuda.top_logits import TopLogitsFetcher
from wherry.backends.devices import DeviceError, DeviceFullError, DeviceInfo
from wherry.backends.gpu.adapters import ADAPTED_ROWS, MOST_BYTES, AdapterBlock
from wherry.backends.gpu.fusion import Matmul
from wherry.backends.gpu.inputs import BatchBucket
from wherry.backends.profiler import KernelProfiler
from wherry.config import EngineConfig
from wherry.graph.graph import Graph
from wherry.graph.ops import Linear, Rows, Tensor
from wherry.graph.stages import Stage
from wherry.protocol.phases import timed
from wherry.protocol.step import Adapter, Capacity, Floats, Outputs, PageEdit, Step
from wherry.units import power_of_two

# A capture takes some of the GPU's memory.
_MAX_CAPTURED_BUCKETS = 48


class CudaBackend:
    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        gpu: DeviceInfo,
        stages: Sequence[Stage],
        config: EngineConfig,
    ) -> None:
        self._graph, self._capacity = graph, capacity
        self._stages = stages
        self._top_logits: TopLogitsFetcher | None = None
        self._prepared: tuple[Batch, BatchBucket] | None = None
        # The allocator gives out places one at a time.
        self._writing = threading.Lock()
        # The least recently used comes first.
        self._captures: OrderedDict[BatchBucket, dict[Stage, Callable[[], None]]] = OrderedDict()
        if not self._try_to_load(gpu, config):
            # Only now that the error is gone do its frames let go of their memory.
            vars(self).clear()
            gc.collect()
            torch.cuda.empty_cache()
            raise DeviceFullError(gpu)

    def submit(self, step: Step) -> None:
        prepared, self._prepared = self._prepared, None
        with self._device.in_use():
            if prepared and prepared[0].step is step:
                self._batch, self._bucket = prepared
                ids = [token for chunk in step.chunks for token in chunk.tokens]
                check_tokens(ids, self._graph)
                self._lowered.inputs.set_ids(ids)
                self._send()
            else:
                self.begin(Batch(step, self._graph, self._capacity))
            self.run(self._stages[0])

    def prepare_next(self, step: Step) -> None:
        if (batch := Batch(step, self._graph, self._capacity)).has_given_rows:
            return
        with self._device.in_use():
            self._prepared = batch, self._lowered.inputs.fill(batch, self._lowered.arena.allocator)

    def collect(self) -> Outputs:
        self._wait()
        if self._top_logits:
            return self._top_logits.lists(self._batch.count(Rows.OUTPUTS), self._whole_row)
        return self.read(self._graph.output)

    def close(self) -> None:
        with self._device.in_use():
            self._device.mark()()
            self._captures.clear()
            self._top_logits = None
            del self._lowered, self._launchers
            self._device.release_spare_memory()

    def synchronize(self) -> None:
        with self._device.in_use():
            self._device.mark()()

    def edit(self, edits: Sequence[PageEdit]) -> None:
        with self._device.in_use():
            for edit in edits:
                # It may move pages.
                self._prepared = None
                self._lowered.arena.allocator.apply(edit)

    def resize_cache(self, cache_bytes: int) -> bool:
        with self._device.in_use():
            self._wait()
            # A capture holds the block's address.
            self._captures.clear()
            self._prepared = None
            return self._lowered.arena.resize(cache_bytes)

    def hold_adapters(self, adapters: Sequence[Adapter]) -> bool:
        lowered, device = self._lowered, self._device
        matmuls = (op for ops in lowered.fused.values() for op in ops if isinstance(op, Matmul))
        block = AdapterBlock(self._graph, self._capacity, matmuls, adapters)
        if block.size > MOST_BYTES:
            return False
        with device.in_use():
            self._wait()
            self._captures.clear()
            self._prepared = lowered.adapters = None
            lowered.inputs.layout.adapter_starts = {}
            device.release_spare_memory()
            try:
                held = HeldAdapters(block, adapters, lowered.buffers, lowered.inputs, device.place)
            except torch.OutOfMemoryError:
                return False
            lowered.adapters, lowered.inputs.layout.adapter_starts = held, block.starts
            for rows in ADAPTED_ROWS:
                lowered.inputs["adapters", rows].zero_()
            device.compile([launch for op in held.parts for launch in held.launches(op, (1, 1))])
        return True

    def page_size(self, group: int) -> int:
        return self._lowered.arena.page_bytes(group)

    def read_page(self, group: int, page: int) -> bytes:
        with self._device.in_use():
            return self._lowered.arena.page(group, page).to("cpu", copy=True).numpy().tobytes()

    def write_page(self, group: int, page: int, data: memoryview) -> None:
        with self._writing, self._device.in_use():
            # Making room for it may move other pages.
            self._prepared = None
            self._lowered.arena.page(group, page).copy_(torch.tensor(np.frombuffer(data, np.int8)))

    def begin(self, batch: Batch) -> None:
        lowered = self._lowered
        self.edit(batch.step.edits)
        with self._device.in_use():
            self._batch, self._bucket = batch, lowered.inputs.fill(batch, lowered.arena.allocator)
            for tensor, row, given in batch.given():
                lowered.given[tensor][row : row + len(given)] = torch.tensor(given)
            self._send()

    def run(self, stage: Stage) -> None:
        with self._device.in_use():
            captures = self._captures[self._bucket]
            if self._batch.step.kernels is not None:
                self._time(self.launches(stage, self._bucket))
            elif self._is_new_bucket:
                launch_all(self.launches(stage, self._bucket))
            else:
                if stage not in captures:
                    captures[stage] = self._device.capture(self.launches(stage, self._bucket))
                captures[stage]()
            if self._top_logits and stage is self._stages[-1]:
                self._top_logits.fetch(self._batch.count(Rows.OUTPUTS))
            self._wait = self._device.mark()

    def read(self, tensor: Tensor) -> Floats:
        with self._device.in_use():
            return self._rows(tensor).to("cpu", copy=True).numpy()

    def write(self, tensor: Tensor, rows: Floats) -> None:
        with self._device.in_use():
            self._rows(tensor).copy_(torch.from_numpy(rows))

    def launches(self, stage: Stage, bucket: BatchBucket) -> list[Launch]:
        launches = [each for launcher in self._launchers[stage] for each in launcher(bucket)]
        if self._top_logits and stage is self._stages[-1]:
            launches += self._top_logits.launches(bucket.outputs)
        return launches

    def every_launch(self) -> Iterator[Launch]:
        """Enough launches to need every kernel that any step can."""
        most = power_of_two(self._capacity.step_tokens)
        for tokens in (1 << n for n in range(3, max(4, most.bit_length()))):
            bucket = BatchBucket(
                tokens,
                min(tokens, power_of_two(self._capacity.step_outputs)),
                tokens * self._graph.experts_used,
                ((1, 1),) * len(self._graph.attending_rows),
            )
            for stage in self._stages:
                yield from self.launches(stage, bucket)

    def _time(self, launches: list[Launch]) -> None:
        def name(launch: Launch) -> str:
            formats = {op.weight.format.name for op in launch.ops if isinstance(op, Linear)}
            return "_".join(("cuda", launch.kernel.fn.__name__, *formats))

        profiler = KernelProfiler((name(launch), launch.ops) for launch in launches)
        profiler.record(self._batch.step, self._device.time(launches))

    def _try_to_load(self, gpu: DeviceInfo, config: EngineConfig) -> bool:
        try:
            self._load(open_device(gpu, config))
        except RuntimeError as error:
            # PyTorch's allocator, the driver and Triton each raise a kind of their own.
            if "out of memory" not in str(error).lower():
                cause = str(error).strip().partition("\n")[0]
                raise DeviceError(
                    f"the {gpu.name} failed at load ({cause}); install a build of PyTorch that is "
                    "made for it"
                ) from error
            return False
        return True

    def _load(self, device: Device) -> None:
        graph, self._device = self._graph, device
        with device.in_use():
            self._lowered = lowered = LoweringContext(graph, self._stages, self._capacity, device)
            self._launchers = lower(lowered, device)
            if self._stages[-1].ops[-1] is graph.ops[-1] and graph.gives_logits:
                logits = lowered.buffers.f32(graph.output)
                self._top_logits = TopLogitsFetcher(logits, lowered.inputs[Rows.OUTPUTS], device)
            with timed("compile"):
                device.compile(list(self.every_launch()))
            self._wait = device.mark()
            self._wait()
            device.release_spare_memory()

    def _send(self) -> None:
        """A bucket is captured when it comes again, since many that prompts have never do."""
        self._lowered.inputs.send()
        self._is_new_bucket = self._bucket not in self._captures
        self._captures[self._bucket] = self._captures.pop(self._bucket, {})
        if len(self._captures) > _MAX_CAPTURED_BUCKETS:
            self._captures.popitem(last=False)

    def _whole_row(self, row: int) -> Floats:
        with self._device.in_use():
            return self._rows(self._graph.output)[row].to("cpu", copy=True).numpy()

    def _rows(self, tensor: Tensor) -> torch.Tensor:
        return self._lowered.buffers.f32(tensor)[0][: self._batch.count(tensor.rows)]
