"""Times the choices that change no result on a model's own weights, and keeps the fastest."""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import msgspec

from wherry.backends.cpu.jit import kernel_sources
from wherry.backends.cpu.kernels.matmul.job import Tuning
from wherry.backends.cpu.panels import BlockPanel, GridPanel, IntegerPanel, Panel
from wherry.backends.cpu.thread_pool import ThreadPool
from wherry.backends.cpu.trials import MAX_TOKENS, Trials
from wherry.backends.cpu.weights import Matrix
from wherry.system.cores import Cores, OtherWork
from wherry.system.disk_cache import DiskCache

_log = logging.getLogger(__name__)
# A step of up to this many tokens is bound by memory, and a longer one by arithmetic.
_DECODE_TOKENS = 2
_BATCH_TOKENS = 10
# A smaller model is read from the processor's caches, and its steps are too short to time.
_LEAST_BYTES = 32 << 20
_ROUNDS, _LEAST_ROUNDS, _SECONDS = 21, 3, 0.75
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
        return self.decode_threads if tokens <= _DECODE_TOKENS else self.prefill_threads

    def but(self, **changes: int) -> "Choices":
        own = {name: changes.pop(name) for name in Tuning._fields if name in changes}
        return msgspec.structs.replace(self, matmul=self.matmul._replace(**own), **changes)


class _Knob(NamedTuple):
    # The size of the step on which it is timed.
    tokens: int
    # Values by name. Every combination of them is timed.
    values: dict[str, Sequence[int]]


def thread_counts(cores: Cores) -> list[int]:
    """The counts that are worth timing. The first holds until one has been timed."""
    # Efficiency cores and SMT help some steps and slow others. Few cores can saturate memory.
    usual = cores.performance if cores.performance >= 4 else cores.physical
    return list(dict.fromkeys((usual, *cores, *[cores.physical // 2] * (cores.physical >= 8))))


def tuned(
    pool: ThreadPool,
    matrices: Mapping[Matrix, bool],
    cache_folder: Path,
    pages_experts: bool = False,
) -> Choices:
    """The kept choices for such a model on this machine, or else new ones.

    `matrices` tells of each whether it holds experts. Those are not timed if they are paged.
    """
    by_shape = defaultdict[tuple[Panel, int, int, bool], list[Matrix]](list)
    for matrix, of_experts in matrices.items():
        by_shape[matrix.layout, matrix.panels, matrix.blocks, of_experts].append(matrix)
    usual, size = Choices(pool.threads, pool.threads), sum(matrix.size for matrix in matrices)
    if size < _LEAST_BYTES:
        return usual
    resident = (alike for alike in by_shape.values() if not (pages_experts and matrices[alike[0]]))
    main = max(resident, key=lambda alike: len(alike) * alike[0].size)
    kernels = {(matrix.layout, of_experts): matrix for matrix, of_experts in matrices.items()}
    model = main[0].layout, sorted(map(repr, kernels)), size.bit_length() // 2
    cache = DiskCache(cache_folder / "tunings")
    name = cache.name_of(repr((pool.compiler.isa, pool.sizes, model, kernel_sources())))
    if (kept := cache.get(name)) is not None:
        return msgspec.json.decode(kept, type=Choices)
    start, other_work, trials = (
        time.perf_counter(),
        OtherWork(),
        Trials(pool, main, matrices[main[0]]),
    )
    has_unit = bool(pool.compiler.isa.matrix_unit) and all(
        _unit_agrees(Trials(pool, [matrix], matrices[matrix])) for matrix in kernels.values()
    )
    best = usual
    for knob in _knobs(pool, trials.layout, has_unit):
        best = _fastest(trials, best, knob, start + _SECONDS)
        if time.perf_counter() > start + _SECONDS_TO_TELL and other_work.share() > _BUSY:
            break
    if other_work.share() > _BUSY:
        # Only the matrix unit's gain does not depend on what else is running.
        return usual.but(unit_tokens=best.matmul.unit_tokens)
    cache.put(name, msgspec.json.encode(best))
    return best


def _unit_agrees(trials: Trials) -> bool:
    agrees = trials.result(Tuning(unit_tokens=1)) == trials.result(Tuning())
    if not agrees:
        name = trials.layout.format.name
        _log.warning(
            "the matrix unit gives other results for %s, so it is not used; report this", name
        )
    return agrees


def _knobs(pool: ThreadPool, layout: Panel, has_unit: bool) -> Iterator[_Knob]:
    """Those that can gain the most come first, since time may run out."""
    tile = pool.compiler.isa.tile
    if has_unit and isinstance(layout, IntegerPanel):
        yield _Knob(MAX_TOKENS, {"unit_tokens": [2 * layout.tile]})
        yield _Knob(_BATCH_TOKENS, {"unit_tokens": [_BATCH_TOKENS]})
    yield _Knob(1, {"decode_threads": pool.sizes})
    yield _Knob(MAX_TOKENS, {"prefill_threads": pool.sizes})
    if not isinstance(layout, GridPanel):
        pairs = [0, 1] if isinstance(layout, BlockPanel) else [0]
        yield _Knob(1, {"pairs_panels": pairs, "prefetch_bytes": [0, 1024, 2048, 4096]})
    if isinstance(layout, BlockPanel):
        yield _Knob(2 * tile, {"packed_tiles": [1]})
        yield _Knob(5 * tile // 2, {"packed_tiles": [3]})
        yield _Knob(4 * tile, {"packed_tiles": [4]})
    if isinstance(layout, IntegerPanel):
        tokens = 1 if isinstance(layout, GridPanel) else MAX_TOKENS
        yield _Knob(tokens, {"unpacked_bytes": [6 << 10, 24 << 10]})


def _fastest(trials: Trials, best: Choices, knob: _Knob, deadline: float) -> Choices:
    """Times a knob's values in alternating rounds, each beside the best choices so far."""
    changes = (dict(zip(knob.values, each, strict=True)) for each in product(*knob.values.values()))
    candidates = list(dict.fromkeys((best, *(best.but(**change) for change in changes))))
    rounds: list[list[float]] = []
    while len(candidates) > 1 and len(rounds) < _ROUNDS and time.perf_counter() < deadline:
        rounds.append(
            [trials.seconds(c.matmul, c.threads(knob.tokens), knob.tokens) for c in candidates]
        )
    if len(rounds) < _LEAST_ROUNDS:
        return best
    gains = [sorted(own[0] / own[n] for own in rounds) for n in range(len(candidates))]
    medians = list(map(statistics.median, gains))
    winner = medians.index(max(medians))
    # A choice is kept for good, so it must also have won most of the rounds.
    is_sure = medians[winner] >= _GAIN and gains[winner][len(rounds) // 4] > 1
    return candidates[winner] if is_sure else best
