"""Times any back end on the same graphs, so that placement can tell which device is the faster."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from wherry.backends.devices import Speed
from wherry.backends.synthetic import Chain
from wherry.graph import ops
from wherry.graph.graph import Graph
from wherry.protocol.step import Backend, Capacity, Chunk, Floats, Step
from wherry.weights.formats import Q4_K

PREFILL_TOKENS = 192
CAPACITY = Capacity(PREFILL_TOKENS, PREFILL_TOKENS, 1, PREFILL_TOKENS, 0)
_SMALL_OPS, _LEAST_RUNS, _LEAST_SECONDS = 128, 2, 0.1


def matmuls_graph(width: int = 4096, count: int = 24) -> Graph:
    """At the usual size, its weights are more than any processor's caches hold."""
    chain = Chain()
    x, matrix = chain.rows(width), chain.matrix(Q4_K, width, width)
    for n in range(count):
        x = chain.add(ops.Linear, width, x, replace(matrix, name=f"matrix {n}"))
    chain.add(ops.Slice, 32, x, 0)
    return chain.graph()


def run_step(backend: Backend, tokens: int) -> Floats:
    backend.submit(Step([Chunk([n % 32 for n in range(tokens)], 0, [], tokens)]))
    rows = backend.collect()
    assert not isinstance(rows, list)
    return rows


def step_seconds(backend: Backend, tokens: int) -> float:
    """The least of several runs, of which the first may compile or find the device asleep."""
    times: list[float] = []
    while len(times) < _LEAST_RUNS or sum(times[1:]) < _LEAST_SECONDS:
        started = time.perf_counter()
        run_step(backend, tokens)
        times.append(time.perf_counter() - started)
    return min(times)


def measure_speed(opener: Callable[[Graph, Capacity], Backend], matmuls: Graph) -> Speed:
    weights = [op.weight for op in matmuls.ops if isinstance(op, ops.Linear)]
    with closing(opener(matmuls, CAPACITY)) as backend:
        decode, prefill = (step_seconds(backend, tokens) for tokens in (1, PREFILL_TOKENS))
    chain = Chain()
    x, matrix = chain.rows(256), chain.matrix(Q4_K, 256, 256)
    for _ in range(_SMALL_OPS):
        x = chain.add(ops.Linear, 256, x, matrix)
    with closing(opener(chain.graph(), CAPACITY)) as backend:
        small = step_seconds(backend, 1)
    return Speed(
        sum(weight.size for weight in weights) / decode,
        sum(weight.rows * weight.columns for weight in weights) * PREFILL_TOKENS / prefill,
        small / _SMALL_OPS,
    )
