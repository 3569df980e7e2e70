"""Checks an adapter's results against the NumPy reference, on small graphs.

A driver's compiler may be wrong, or take shortcuts with floats. Each case runs the very kernels
that a model's ops will, through every path of theirs.
"""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial

import numpy as np

from wherry.backends.adapters import packed
from wherry.backends.reference import ReferenceBackend
from wherry.backends.split import AdapterHolder
from wherry.backends.synthetic import Chain
from wherry.config import CacheFormat
from wherry.graph import ops
from wherry.graph.adapters import LowRank
from wherry.graph.graph import Graph
from wherry.graph.ops import Op, Rows
from wherry.protocol.step import (
    Adapter,
    Backend,
    Capacity,
    Chunk,
    Floats,
    PageTable,
    SlidingWindow,
    Step,
    TopLogits,
    whole_row,
)
from wherry.weights.derived import constant
from wherry.weights.formats import Q4_K
from wherry.weights.tensor import Weight

# A step for each path of the matmuls, and those before them that make attention split its context.
_STEPS, _LONG_CONTEXT = (70, 30, 3, 1), (256, 200)
_TOLERANCE, _TABLE_ROWS = 1e-2, 40
Cases = dict[str, Callable[[], Chain]]
Opener = Callable[[Graph, Capacity], Backend]


def usual_cases() -> Cases:
    return {
        "rows": _rows,
        "Q4_K": partial(_matmul, Chain().matrix(Q4_K, _TABLE_ROWS, 512)),
        "LoRA": _lora,
        "attention": partial(_attention, 128, 4, "f16"),
    }


def cases_for(model_ops: Iterable[Op]) -> Cases:
    cases: Cases = {"rows": _rows}
    for op in model_ops:
        match op:
            case ops.Linear(weight=weight) | ops.Embed(table=weight):
                cases.setdefault(weight.format.name, partial(_matmul, weight))
            case ops.Attention():
                shape = op.cache.head_size, op.gqa_ratio, op.cache.format
                cases[f"attention {shape}"] = partial(_attention, *shape)
            case ops.MoeDispatch():
                cases[str(op.routing)] = partial(_routing, op.routing)
            case ops.GatedDeltaNet():
                cases[f"recurrence {op.size}"] = partial(_recurrence, op.size)
            case ops.CausalConv1d(has_silu=False):
                cases["recurrence 32"] = partial(_recurrence, 32)
    return cases


def passes(case: Chain, opener: Opener) -> bool:
    graph, start = case.graph(), 0
    has_keys = any(isinstance(op, ops.Attention) for op in graph.ops)
    steps = (*_LONG_CONTEXT * has_keys, *_STEPS)
    pages = range(sum(steps) // 16 + 1)
    size = len(pages) * sum(group.page_bytes for group in graph.cache_groups)
    reference, tables = ReferenceBackend(graph), [PageTable(0, pages)] * len(graph.cache_groups)
    with closing(opener(graph, Capacity(256, 256, 1, 1024, size))) as backend:
        adapter = _adapter(case, graph) if case.is_adapted else None
        if adapter and isinstance(backend, AdapterHolder):
            backend.hold_adapters([adapter])
        for count in steps:
            tokens = [7 * n % graph.vocabulary_size for n in range(start, start + count)]
            step, start = (
                Step([Chunk(tokens, start, tables, count, adapter=adapter)]),
                start + count,
            )
            backend.submit(step)
            with np.errstate(all="ignore"):
                reference.submit(step)
            rows, wanted = backend.collect(), reference.collect()
            found = np.array([whole_row(row) for row in rows])
            errors, sizes = (np.linalg.norm(each, axis=1) for each in (found - wanted, wanted))
            # Damaged weights are no fault of the adapter's.
            if not np.all((errors <= _TOLERANCE * sizes + 1e-30) | ~np.isfinite(sizes)):
                return False
            for row, whole in zip(rows, found, strict=True):
                if isinstance(row, TopLogits) and not _holds_the_best(row, whole):
                    return False
    return True


def _holds_the_best(row: TopLogits, whole: Floats) -> bool:
    above = set(np.flatnonzero(whole > row.floor).tolist())
    return (
        bool(above)
        and above <= set(row.ids.tolist())
        and bool((whole[row.ids] == row.scores).all())
    )


def _matmul(weight: Weight) -> Chain:
    """Some of the weight's own blocks, as a table and as two matrices with a norm between them."""
    width, chain = 256, Chain()
    blocks = weight.raw()[:_TABLE_ROWS].reshape(-1, weight.format.block_bytes)
    stored = np.resize(blocks, (width, weight.format.row_bytes(width)))
    own = Weight(weight.name, weight.format, (width, width), stored.tobytes())
    x = chain.add(ops.Embed, width, own)
    x = chain.add(ops.Linear, width, x, own, residual=x)
    chain.add(ops.Linear, width, chain.add(ops.Norm, width, x, chain.vector(width), 1e-6), own)
    return chain


def _lora() -> Chain:
    chain = _matmul(Chain().matrix(Q4_K, _TABLE_ROWS, 512))
    chain.is_adapted = True
    return chain


def _adapter(chain: Chain, graph: Graph) -> Adapter:
    def change(op: ops.Linear) -> LowRank:
        shapes = (20, op.x.width), (op.out.width, 20)
        down, up = (constant("lora", chain.random.normal(0, 0.1, shape)) for shape in shapes)
        return LowRank(down, up, 1.0)

    changes = {n: change(op) for n, op in enumerate(graph.ops) if isinstance(op, ops.Linear)}
    return Adapter("random", packed(graph, changes), None)


def _rows() -> Chain:
    chain, width = Chain(), 1500
    x = chain.add(ops.Norm, width, chain.rows(width), chain.vector(300), 1e-6, chain.vector(300))
    y = chain.add(ops.Activation, width, x, "gelu", x)
    y = chain.add(ops.Add, width, x, chain.add(ops.Norm, width, y, chain.vector(width), 1e-6))
    y = chain.add(
        ops.Activation, width, chain.add(ops.Norm, width, y, chain.vector(width), 1e-6), "silu", y
    )
    y = chain.add(ops.Norm, width, y, chain.vector(width), 1e-6)
    chain.add(ops.SelectRows, width, y, rows=Rows.OUTPUTS)
    return chain


def _attention(size: int, gqa_ratio: int, format: CacheFormat) -> Chain:
    chain, width = Chain(), 2 * size
    rope_config = ops.RopeConfig(tuple(0.7**n for n in range(size // 2)), False)
    q, k, v = (chain.rows(n) for n in (gqa_ratio * width, width, width))
    q = chain.add(ops.Norm, q.width, q, chain.vector(size), 1e-6)
    q, k = (chain.add(ops.Rope, x.width, x, size, rope_config) for x in (q, k))
    cache = ops.KeyValueCache("cache", 2, size, SlidingWindow(530), format)
    chain.add(ops.Attention, q.width, q, k, v, cache, size**-0.5)
    return chain


def _routing(routing: ops.Routing) -> Chain:
    chain, rows = Chain(), Rows.EXPERT_TOKENS
    x, scores = chain.rows(32), chain.rows(routing.experts)
    x = chain.add(ops.MoeDispatch, 32, x, scores, routing, rows=rows)
    weight = constant("experts", chain.random.normal(size=(routing.experts, 32, 32)))
    x = chain.add(ops.Linear, 32, x, weight, routing=routing, rows=rows)
    chain.add(ops.MoeCombine, 32, x, routing)
    return chain


def _recurrence(size: int) -> Chain:
    chain, width = Chain(), 4 * size
    x, gates = chain.rows(width), chain.rows(2)
    taps, rates = (
        constant("taps", chain.random.normal(size=(width, 4))),
        constant("rates", [-0.1, -1]),
    )
    x = chain.add(ops.CausalConv1d, width, x, taps, ops.State("window", 3 * width))
    state = ops.State("state", 2 * size * size)
    chain.add(ops.GatedDeltaNet, 2 * size, x, gates, gates, rates, rates, state, 1)
    return chain
