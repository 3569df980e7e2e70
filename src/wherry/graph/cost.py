"""The bytes that ops must read for a step, and the arithmetic that they must do."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from wherry.graph import ops
from wherry.graph.ops import Op, Rows, State
from wherry.protocol.step import PAGE_TOKENS, Chunk


class OpCost(NamedTuple):
    bytes: int
    # A multiply-add counts as two.
    operations: int


class CostModel:
    """Sums up some ops, so that a step's cost takes a moment to work out.

    It leaves out activations, which stay in the processor's caches, and takes tokens to choose
    their experts at random.
    """

    def __init__(self, listed: Iterable[Op]) -> None:
        self._weights: Counter[Rows] = Counter()
        self._multiply_adds: Counter[Rows] = Counter()
        # By window: for each key that a chunk sees, and for each that a token does.
        self._keys: Counter[tuple[int, Rows]] = Counter()
        self._scores: Counter[tuple[int, Rows]] = Counter()
        self._state_bytes, self._share_used = 0, 0.0
        for op in listed:
            if isinstance(op, ops.Linear):
                self._weights[op.out.rows] += op.weight.size
                self._multiply_adds[Rows.TOKENS if op.routing else op.out.rows] += op.multiply_adds
                if op.routing:
                    self._share_used = op.routing.used / op.routing.experts
            elif isinstance(op, ops.Attention):
                self._keys[op.window, op.out.rows] += op.cache.page_bytes // PAGE_TOKENS
                self._scores[op.window, op.out.rows] += op.queries.width + op.out.width
            for state in op.parts(State):
                self._state_bytes += 2 * state.page_bytes
                self._multiply_adds[Rows.TOKENS] += 3 * state.floats

    def of(self, chunks: Sequence[Chunk]) -> OpCost:
        tokens, outputs = sum(len(c.tokens) for c in chunks), sum(c.outputs for c in chunks)
        weights, multiply_adds = self._weights, self._multiply_adds
        size = weights[Rows.TOKENS] + weights[Rows.OUTPUTS] * (outputs > 0)
        size += round(weights[Rows.EXPERT_TOKENS] * (1 - (1 - self._share_used) ** tokens))
        size += self._state_bytes * len(chunks)
        sums = multiply_adds[Rows.TOKENS] * tokens + multiply_adds[Rows.OUTPUTS] * outputs
        for (window, rows), key_bytes in self._keys.items():
            for chunk in chunks:
                if count := len(chunk.tokens) if rows is Rows.TOKENS else chunk.outputs:
                    start = chunk.start + len(chunk.tokens) - count
                    size += key_bytes * (min(start, window - 1) + count)
                    sums += (
                        self._scores[window, rows] * count * min(start + (count + 1) // 2, window)
                    )
        return OpCost(size, 2 * sums)
