"""Runs matmuls by themselves on a model's weights, to time them and to compare their results."""

import time
from collections.abc import Sequence
from itertools import cycle

import numpy as np

from wherry.backends.cpu.commands import Argument, Call, CommandList, Count, Work
from wherry.backends.cpu.kernels.matmul import experts_matmul, matmul
from wherry.backends.cpu.kernels.matmul.job import Tuning
from wherry.backends.cpu.kernels.quantize import quantize
from wherry.backends.cpu.kernels.rows import row_stride
from wherry.backends.cpu.panels import STRIP, panel_step
from wherry.backends.cpu.thread_pool import ThreadPool
from wherry.backends.cpu.weights import Matrix, padded_vector
from wherry.system.native import Memory
from wherry.units import ceil_div, round_up

MAX_TOKENS = 96
# For each thread, a trial makes this many multiplications or reads this many bytes, whichever
# comes first. Either takes about a millisecond.
_MULTIPLIES, _BYTES = 100_000_000, 12 << 20
_CHECKED_PANELS = 4


def words(numbers: Sequence[int]) -> Memory:
    memory = Memory(8 * len(numbers))
    memory.bytes.view(np.int64)[:] = numbers
    return memory


class Trials:
    """The matrices have one shape. Each trial takes the next weights, which no cache holds."""

    def __init__(self, pool: ThreadPool, matrices: list[Matrix], of_experts: bool) -> None:
        self._pool, self._first, self._of_experts = pool, matrices[0], of_experts
        self._matrices, self.layout = cycle(matrices), self._first.layout
        self._current, self._read = next(self._matrices), 0
        self._outputs: dict[tuple[int, int], Memory] = {}
        self._last_threads = 0
        strips, layout = self._first.strips, self.layout.activations
        stride = row_stride(strips * STRIP)
        rows = Memory(MAX_TOKENS * stride)
        floats = rows.bytes.view(np.float32)
        floats[:] = np.random.default_rng(0).random(len(floats), np.float32) - 0.5
        self._tiles = Memory(round_up(MAX_TOKENS, layout.tile) * strips * layout.size)
        arguments = {"x": rows, "places": None, "strips": strips, "pieces": 1, "stride": stride}
        code = pool.compiler.compiled(quantize, layout)
        pool.run(CommandList([Call(code, Work(Count(MAX_TOKENS)), self._tiles, arguments)]))

    def seconds(self, tuning: Tuning, threads: int, tokens: int) -> float:
        first = self._first
        products = tokens * first.strips * STRIP * self.layout.rows
        each = min(ceil_div(_MULTIPLIES, products), ceil_div(_BYTES, first.panel_bytes))
        panels = min(self._pool.threads * each, first.panels)
        if threads != self._last_threads:
            # Threads take a while to wake, and to go to sleep.
            self._last_threads = threads
            self._pool.run(self._commands(tuning, tokens, [self._next(panels)], panels), threads)
        matrices = [self._next(panels) for _ in range(ceil_div(self._pool.threads * each, panels))]
        commands, start = self._commands(tuning, tokens, matrices, panels), time.perf_counter()
        self._pool.run(commands, threads)
        return time.perf_counter() - start

    def result(self, tuning: Tuning) -> bytes:
        """The bits of a matmul of whole tiles and a short one."""
        panels = min(_CHECKED_PANELS, self._first.panels)
        commands = self._commands(tuning, MAX_TOKENS - 1, [self._first], panels)
        commands.calls[0].out.bytes[:] = 0
        self._pool.run(commands)
        return commands.calls[0].out.bytes.tobytes()

    def _next(self, panels: int) -> Matrix:
        if self._read + panels > self._current.panels:
            self._current, self._read = next(self._matrices), 0
        skipped, self._read = self._read, self._read + panels
        size = self._current.blocks * panel_step(self.layout)
        return self._current._replace(offset=self._current.offset + skipped * size)

    def _commands(
        self, tuning: Tuning, tokens: int, matrices: list[Matrix], panels: int
    ) -> CommandList:
        stride = row_stride(panels * self.layout.rows)
        if (tokens, panels) not in self._outputs:
            self._outputs[tokens, panels] = Memory(tokens * stride)
        arguments: dict[str, Argument] = {"bias": None, "residual": None, "scale": 1.0}
        arguments |= {"tiles": self._tiles, "count": words([tokens]), "stride": stride}
        arguments["tuning"] = words(tuning)
        # The model's own kernel is used, since compiling another would take too long.
        if self._of_experts:
            arguments |= {"groups": words([1, 0, 0, tokens, 0]), "expert_panels": panels}
            arguments["expert_scales"] = padded_vector(np.ones(1, np.float32))
        code = self._pool.compiler.compiled(
            experts_matmul if self._of_experts else matmul, self.layout
        )
        out, once = self._outputs[tokens, panels], Count(1)
        return CommandList(
            [Call(code, m.work(once, panels), out, arguments | m.arguments) for m in matrices]
        )
