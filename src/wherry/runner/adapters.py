"""Loads the adapters that a runner's requests name, and keeps the latest ones."""

import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from wherry.graph.adapters import LowRank, match_adapter
from wherry.graph.graph import Graph
from wherry.graph.ops import Embed
from wherry.protocol.phases import timed
from wherry.protocol.step import Adapter, Floats
from wherry.weights.gguf_file import GgufFile, open_gguf

_KEPT_BYTES = 512_000_000


class Adapters:
    """Its methods may be called from any thread. A sequence keeps its own adapter alive."""

    def __init__(self, base: GgufFile, graph: Graph) -> None:
        self._base, self._graph, self._lock = base, graph, threading.Lock()
        # The one that was used last comes last.
        self._kept: dict[str, Adapter] = {}

    @property
    def size(self) -> int:
        return sum(len(adapter.packed.bytes) for adapter in list(self._kept.values()))

    def get(self, path: Path) -> Adapter:
        # A blob is named by its digest, and its time changes if it is repaired.
        key = f"{path.name} {path.stat().st_mtime_ns}"
        with timed("adapter"), self._lock:
            self._kept[key] = adapter = self._kept.pop(key, None) or self._load(key, path)
            while len(self._kept) > 1 and self.size > _KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
            return adapter

    def _load(self, key: str, path: Path) -> Adapter:
        from wherry.backends.cpu.adapters import packed

        graph, embed = self._graph, None
        changes = match_adapter(open_gguf(path, "its adapter"), self._base, graph)
        for place, change in changes.items():
            if isinstance(op := graph.ops[place], Embed):
                embed = partial(self._embedded, op, change)
        return Adapter(key, packed(graph, changes), embed)

    def _embedded(self, op: Embed, change: LowRank, tokens: Sequence[int]) -> Floats:
        """The graph's other inputs stay zero."""
        others = sum(tensor.width for tensor in self._graph.inputs.values()) - op.out.width
        return np.pad(change.embedded(op, list(tokens)), ((0, 0), (0, others)))
