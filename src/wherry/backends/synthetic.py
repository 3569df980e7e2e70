"""Small graphs with random weights, on which a device is checked and timed."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from wherry.graph import ops
from wherry.graph.graph import Graph
from wherry.graph.ops import Cache, Op, Rows, Tensor
from wherry.protocol.step import CacheGroup, CacheKind
from wherry.weights.derived import constant
from wherry.weights.formats import Format
from wherry.weights.quantize import encode
from wherry.weights.tensor import Weight

# A table has this many rows, and a matrix repeats this many.
_ROWS = 61


class Chain:
    """A list of ops. A graph of them returns the last one's rows."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self._ops: list[Op] = []
        # Whether it is to be run with a LoRA adapter.
        self.is_adapted = False

    def add(
        self,
        kind: Callable[..., Op],
        width: int,
        *parts: Any,
        rows: Rows = Rows.TOKENS,
        **named: Any,
    ) -> Tensor:
        self._ops.append(kind(Tensor(width, rows), *parts, **named))
        return self._ops[-1].out

    def rows(self, width: int) -> Tensor:
        """Random rows, which the tokens pick."""
        return self.add(
            ops.Embed, width, constant("table", self.random.normal(size=(_ROWS, width)))
        )

    def vector(self, size: int) -> Weight:
        return constant("vector", self.random.normal(1, 0.3, size))

    def matrix(self, format: Format, rows: int, columns: int) -> Weight:
        values = self.random.normal(0, columns**-0.5, (_ROWS, columns)).astype(np.float32)
        stored = encode(values, format)[np.arange(rows) % _ROWS]
        return Weight("matrix", format, (rows, columns), stored.tobytes())

    def graph(self) -> Graph:
        sizes, last = Counter[CacheKind](), self._ops[-1].out
        for cache in dict.fromkeys(cache for op in self._ops for cache in op.parts(Cache)):
            sizes[cache.kind] += cache.page_bytes
        groups = tuple(CacheGroup(kind, size) for kind, size in sizes.items())
        outputs = {"logits" if last.rows is Rows.OUTPUTS else "embeddings": last}
        return Graph((tuple(self._ops),), {"embeddings": self._ops[0].out}, outputs, 1024, groups)
