"""Runs a graph, or some stages of one, on this machine's processor."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import numpy as np

from wherry.backends.batch import Batch
from wherry.backends.cpu.adapters import AdaptedCommands
from wherry.backends.cpu.commands import CommandList
from wherry.backends.cpu.inputs import float_rows
from wherry.backends.cpu.kernels.matmul.job import Tuning
from wherry.backends.cpu.lowering import Lowering
from wherry.backends.cpu.thread_pool import ThreadPool
from wherry.backends.cpu.trials import words
from wherry.backends.cpu.tuning import Choices, tuned
from wherry.backends.cpu.weights import Matrices, Matrix
from wherry.backends.profiler import KernelProfiler
from wherry.graph.graph import Graph
from wherry.graph.ops import Linear, Tensor
from wherry.graph.stages import Stage
from wherry.protocol.phases import timed
from wherry.protocol.step import Capacity, CopyPage, DiscardPage, Floats, PageEdit, Step
from wherry.system.weight_cache import WeightCache
from wherry.weights.tensor import Weight


class CpuBackend:
    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        pool: ThreadPool,
        stages: Sequence[Stage],
        weight_cache: WeightCache | None = None,
        loaded: Mapping[Weight, Matrix] = MappingProxyType({}),
    ) -> None:
        """The back end closes the pool when it is closed itself, or fails to load.

        It uses the matrices that another has `loaded`, as a draft head does its model's output.
        """
        self._graph, self._capacity, self._pool, self._stages = graph, capacity, pool, stages
        self._profilers: dict[CommandList, KernelProfiler] = {}
        self._adapted: dict[Stage, AdaptedCommands] = {}
        self.choices, self._tuning = Choices(pool.threads, pool.threads), words(Tuning())
        try:
            linears = [op for stage in stages for op in stage.ops if isinstance(op, Linear)]
            weights = (op.weight for op in linears if op.weight not in loaded)
            self._weights = Matrices(
                weights, pool, graph.sources, weight_cache, capacity.pages_experts
            )
            self.matrices = matrices = {**loaded, **self._weights.by_weight}
            self._matrices = {
                matrices[op.weight]: bool(op.routing) for op in linears if op.heads == 1
            }
            self._lowered = Lowering(graph, stages, capacity, matrices, pool, self._tuning)
        except BaseException:
            pool.close()
            raise
        self._output = float_rows(self._lowered.buffers[graph.output], graph.output.width)

    def tune(self, cache_folder: Path) -> int:
        with timed("tune"):
            self.choose(
                tuned(self._pool, self._matrices, cache_folder, self._capacity.pages_experts)
            )
        return max(self.choices.decode_threads, self.choices.prefill_threads)

    @property
    def mapped_bytes(self) -> int:
        return self._weights.mapped_bytes

    @property
    def is_unsaved(self) -> bool:
        return self._weights.is_unsaved

    def save(self, may_go_on: Callable[[], bool]) -> None:
        self._weights.save(may_go_on)

    def choose(self, choices: Choices) -> None:
        self.choices = choices
        self._tuning.bytes.view(np.int64)[:] = choices.matmul

    def submit(self, step: Step) -> None:
        self.begin(Batch(step, self._graph, self._capacity))
        self.run(self._stages[0])

    def collect(self) -> Floats:
        return self._output[: self._batch.count(self._graph.output.rows)]

    def close(self) -> None:
        self._pool.close()

    def edit(self, edits: Sequence[PageEdit]) -> None:
        inputs = self._lowered.inputs
        for edit in edits:
            group = inputs.groups[edit.group]
            if not isinstance(edit, DiscardPage):
                group.copy(*edit[1:])
            if not isinstance(edit, CopyPage):
                group.memory.discard(edit.page)

    def resize_cache(self, cache_bytes: int) -> bool:
        """Pages take memory from their first use until they are discarded."""
        return True

    def page_size(self, group: int) -> int:
        return int(self._lowered.inputs.groups[group].pages.shape[1])

    def read_page(self, group: int, page: int) -> bytes:
        return bytes(self._lowered.inputs.groups[group].page(page).data)

    def write_page(self, group: int, page: int, data: memoryview) -> None:
        self._lowered.inputs.groups[group].page(page)[:] = np.frombuffer(data, np.uint8)

    def begin(self, batch: Batch) -> None:
        self.edit(batch.step.edits)
        self._lowered.inputs.write(batch)
        self._batch = batch

    def run(self, stage: Stage) -> None:
        lowered, step = self._lowered, self._batch.step
        commands, ops = lowered.commands[stage], lowered.main_ops[stage]
        if self._batch.has_adapters:
            if stage not in self._adapted:
                self._adapted[stage] = AdaptedCommands(
                    self._graph, self._capacity, self._pool.compiler, lowered.buffers, commands, ops
                )
            (adapted := self._adapted[stage]).write(self._batch)
            commands, ops = adapted.commands, adapted.main_ops
        threads = self.choices.threads(len(self._batch.ids))
        if step.kernels is None:
            self._pool.run(commands, threads)
            return
        if commands not in self._profilers:
            calls = ((call.code.name, ops.get(n, [])) for n, call in enumerate(commands.calls))
            self._profilers[commands] = KernelProfiler(calls)
        self._profilers[commands].record(step, self._pool.time(commands, threads))

    def read(self, tensor: Tensor) -> Floats:
        return self._rows(tensor).copy()

    def write(self, tensor: Tensor, rows: Floats) -> None:
        self._rows(tensor)[:] = rows

    def _rows(self, tensor: Tensor) -> Floats:
        rows = float_rows(self._lowered.buffers[tensor], tensor.width)
        return rows[: self._batch.count(tensor.rows)]
