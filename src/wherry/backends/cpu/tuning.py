"""Times the choices that change no result on a model's own weights, and keeps the fastest."""

import statistics
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from wherry.backends.cpu.commands import Call, CommandList, Count, Work
from wherry.backends.cpu.jit import kernel_sources
from wherry.backends.cpu.kernels.matmul import matmul
from wherry.backends.cpu.kernels.matmul.job import Tuning
from wherry.backends.cpu.kernels.quantize import quantize
from wherry.backends.cpu.kernels.rows import row_stride
from wherry.backends.cpu.panels import STRIP, BlockPanel, IntegerPanel
from wherry.backends.cpu.thread_pool import ThreadPool
from wherry.backends.cpu.weights import Matrix
from wherry.system.cores import Cores, OtherWork
from wherry.system.disk_cache import DiskCache
from wherry.system.native import Memory
from wherry.units import ceil_div, round_up

# A step of up to this many tokens is bound by memory, and a longer one by arithmetic.
DECODE_TOKENS = 2
_BATCH_TOKENS, _PREFILL_TOKENS = 12, 96
# A smaller model is read from the processor's caches, and its steps are too short to time.
_LEAST_BYTES = 32 << 20
# A trial multiplies this many weights for each thread and token, and no fewer bytes than these
# for a lone token. Either takes about a millisecond.
_TRIAL_MULTIPLIES, _TRIAL_BYTES = 100_000_000, 12 << 20
_ROUNDS, _SECONDS = 11, 0.8
# A choice must be this much faster than the one that it replaces.
_GAIN = 1.015
# The machine is busy if other programs take this share of the cores. The system counts in ticks of
# 10 ms, so it takes a while to tell.
_BUSY, _SECONDS_TO_TELL = 0.15, 0.15


class Choices(msgspec.Struct, frozen=True):
    decode_threads: int
    prefill_threads: int
    matmul: Tuning = Tuning()

    def threads(self, tokens: int) -> int:
        return self.decode_threads if tokens <= DECODE_TOKENS else self.prefill_threads

    def but(self, name: str, value: int) -> "Choices":
        if name in Tuning._fields:
            return msgspec.structs.replace(self, matmul=self.matmul._replace(**{name: value}))
        return msgspec.structs.replace(self, **{name: value})


class _Knob(NamedTuple):
    name: str
    values: Sequence[int]
    # The size of the step on which it is timed.
    tokens: int


def thread_counts(cores: Cores) -> list[int]:
    """The counts that are worth timing. The first holds until one has been timed."""
    # Efficiency cores and SMT help some steps and slow others. Few cores can saturate memory.
    usual = cores.performance if cores.performance >= 4 else cores.physical
    return list(dict.fromkeys((usual, *cores, *[cores.physical // 2] * (cores.physical >= 8))))


def tuning_memory(tuning: Tuning, memory: Memory | None = None) -> Memory:
    memory = memory or Memory(8 * len(tuning))
    memory.bytes.view(np.int64)[:] = tuning
    return memory


def tuned(pool: ThreadPool, matrices: Iterable[Matrix], cache_folder: Path) -> Choices:
    """The kept choices for such a model on this machine, or else new ones."""
    usual, matrices = Choices(pool.threads, pool.threads), list(matrices)
    sizes = Counter[tuple[object, ...]]()
    for matrix in matrices:
        sizes[matrix[:3]] += matrix.panels * matrix.panel_bytes
    if sizes.total() < _LEAST_BYTES:
        return usual
    ((shape, _),) = sizes.most_common(1)
    alike = [matrix for matrix in matrices if matrix[:3] == shape]
    size_class = sizes.total().bit_length() // 2
    key = repr((pool.compiler.isa, pool.sizes, alike[0].layout, size_class, kernel_sources()))
    cache = DiskCache(cache_folder / "tunings")
    if (kept := cache.get(name := cache.name_of(key))) is not None:
        return msgspec.json.decode(kept, type=Choices)
    choices, was_idle = _search(_Trials(pool, alike), usual, pool.sizes)
    if was_idle:
        cache.put(name, msgspec.json.encode(choices))
    return choices


def _search(trials: "_Trials", usual: Choices, threads: Sequence[int]) -> tuple[Choices, bool]:
    """Turns one knob after another. It also tells whether the machine was idle meanwhile."""
    other_work, start, best = OtherWork(), time.monotonic(), usual
    for knob in _knobs(trials, threads):
        candidates = list(dict.fromkeys((best, *(best.but(knob.name, n) for n in knob.values))))
        if knob.name == "unit_tokens" and not trials.agree(candidates, knob.tokens):
            continue
        gains = _gains(trials, candidates, knob.tokens, start + _SECONDS)
        best = candidates[gains.index(max(gains))] if max(gains) >= _GAIN else best
        if time.monotonic() > start + _SECONDS_TO_TELL and other_work.share() > _BUSY:
            break
    if other_work.share() > _BUSY:
        # Only the matrix unit's gain does not depend on what else is running.
        return usual.but("unit_tokens", best.matmul.unit_tokens), False
    return best, True


def _knobs(trials: "_Trials", threads: Sequence[int]) -> Iterator[_Knob]:
    """Those that can gain the most come first, since time may run out."""
    layout, isa = trials.layout, trials.isa
    if isa.matrix_unit and isinstance(layout, IntegerPanel):
        yield _Knob("unit_tokens", [2 * layout.tile], _PREFILL_TOKENS)
        yield _Knob("unit_tokens", [_BATCH_TOKENS * 2 // 3], _BATCH_TOKENS)
    yield _Knob("decode_threads", threads, 1)
    yield _Knob("prefill_threads", threads, _PREFILL_TOKENS)
    if isinstance(layout, BlockPanel):
        yield _Knob("pairs_panels", [1], 1)
    yield _Knob("prefetch_bytes", [0, 512, 1024, 4096], 1)
    if isinstance(layout, IntegerPanel):
        yield _Knob("unpacked_bytes", [6 << 10, 18 << 10, 28 << 10], _PREFILL_TOKENS)
    if isinstance(layout, BlockPanel):
        yield _Knob("packed_tiles", [1], 2 * isa.tile)
        yield _Knob("packed_tiles", [4], 4 * isa.tile)


def _gains(
    trials: "_Trials", candidates: list[Choices], tokens: int, deadline: float
) -> list[float]:
    """Each candidate's speed over the first one's, as the median of alternating rounds."""
    rounds: list[list[float]] = []
    while len(candidates) > 1 and len(rounds) < _ROUNDS and time.monotonic() < deadline:
        rounds.append([trials.seconds(choices, tokens) for choices in candidates])
    if len(rounds) < 3:
        return [1.0]
    return [statistics.median(own[0] / own[n] for own in rounds) for n in range(len(candidates))]


class _Trials:
    """Runs matmuls of one shape. Each trial takes the next matrices, which no cache holds."""

    def __init__(self, pool: ThreadPool, matrices: list[Matrix]) -> None:
        self._pool, self._first = pool, matrices[0]
        self._matrices, self.layout, self.isa = (
            cycle(matrices),
            matrices[0].layout,
            pool.compiler.isa,
        )
        self._tuning, self._tokens, self._last_threads = tuning_memory(Tuning()), Count(), 0
        self._stride = row_stride(self._first.panels * self.layout.rows)
        self._out = Memory(_PREFILL_TOKENS * self._stride)
        strips, activations = self._first.strips, self.layout.activations
        rows = Memory(_PREFILL_TOKENS * row_stride(strips * STRIP))
        np.random.default_rng(0).random(dtype=np.float32, out=rows.bytes.view(np.float32))
        self._tiles = Memory(
            round_up(_PREFILL_TOKENS, activations.tile) * strips * activations.size
        )
        arguments = {"x": rows, "places": None, "strips": strips, "pieces": 1}
        code, work = pool.compiler.compiled(quantize, activations), Work(Count(_PREFILL_TOKENS))
        call = Call(code, work, self._tiles, arguments | {"stride": row_stride(strips * STRIP)})
        pool.run(CommandList([call]))

    def seconds(self, choices: Choices, tokens: int) -> float:
        first, threads = self._first, choices.threads(tokens)
        weights = first.strips * STRIP * self.layout.rows
        panels = self._pool.threads * min(
            ceil_div(_TRIAL_MULTIPLIES, tokens * weights), ceil_div(_TRIAL_BYTES, first.panel_bytes)
        )
        matrices = list(islice(self._matrices, ceil_div(panels, first.panels)))
        commands = self._commands(choices, tokens, matrices, min(panels, first.panels))
        if threads != self._last_threads:
            # Threads take a while to wake, and to go to sleep.
            self._pool.run(
                self._commands(choices, tokens, [next(self._matrices)], min(panels, first.panels)),
                threads,
            )
        self._last_threads, start = threads, time.perf_counter()
        self._pool.run(commands, threads)
        return time.perf_counter() - start

    def agree(self, candidates: list[Choices], tokens: int) -> bool:
        """True if all of them give the same bits, for whole tiles and a short one."""
        results, panels = set(), min(4, self._first.panels)
        for choices in candidates:
            rows = self._out.bytes.reshape(-1, self._stride)[:, : 4 * panels * self.layout.rows]
            rows[:] = 0
            self._pool.run(self._commands(choices, tokens - 1, [self._first], panels))
            results.add(rows.tobytes())
        return len(results) == 1

    def _commands(
        self, choices: Choices, tokens: int, matrices: list[Matrix], panels: int
    ) -> CommandList:
        tuning_memory(choices.matmul, self._tuning)
        self._tokens.set(tokens)
        code = self._pool.compiler.compiled(matmul, self.layout)
        shared = {"tiles": self._tiles, "count": self._tokens.memory, "tuning": self._tuning}
        plain = {"bias": None, "residual": None, "scale": 1.0, "stride": self._stride}
        return CommandList(
            [
                Call(code, m.work(Count(1), panels), self._out, {**m.arguments, **shared, **plain})
                for m in matrices
            ]
        )
