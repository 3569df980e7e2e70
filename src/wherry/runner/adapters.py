"""Loads the adapters that a runner's requests name, and keeps the latest ones."""

import gc
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from wherry.backends.adapters import packed
from wherry.errors import NoRoomError
from wherry.graph.adapters import LowRank, match_adapter
from wherry.graph.graph import Graph
from wherry.graph.ops import Embed
from wherry.protocol.phases import timed
from wherry.protocol.step import Adapter, Floats
from wherry.units import format_size
from wherry.weights.gguf_file import GgufFile, open_gguf

_KEPT_BYTES = 512_000_000


class Adapters:
    """Its methods may be called from any thread. A sequence keeps its own adapter alive."""

    def __init__(
        self, base: GgufFile, graph: Graph, hold: Callable[[list[Adapter], Adapter], bool]
    ) -> None:
        """`hold` gives the GPUs some adapters in place of any others, and one more if it fits."""
        self._base, self._graph, self._hold, self._lock = base, graph, hold, threading.Lock()
        self._alive = WeakValueDictionary[str, Adapter]()
        # The one that was used last comes last.
        self._kept: dict[str, Adapter] = {}

    @property
    def size(self) -> int:
        return sum(len(adapter.packed.bytes) for adapter in list(self._kept.values()))

    def get(self, path: Path) -> Adapter:
        # A blob is named by its digest, and its time changes if it is repaired.
        key = f"{path.name} {path.stat().st_mtime_ns}"
        with timed("adapter"), self._lock:
            adapter = self._alive.get(key) or self._load(key, path)
            self._kept.pop(key, None)
            while self._kept and self.size + len(adapter.packed.bytes) > _KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
            if key not in self._alive:
                self._make_room(adapter)
            self._kept[key] = self._alive[key] = adapter
            return adapter

    def _make_room(self, adapter: Adapter) -> None:
        if self._hold(list(self._alive.values()), adapter):
            return
        self._kept.clear()
        gc.collect()
        if not self._hold(list(self._alive.values()), adapter):
            raise NoRoomError(
                f"the GPU has no room for an adapter of {format_size(len(adapter.packed.bytes))}; "
                "try again once other adapters' requests have ended, or lower num_gpu"
            )

    def _load(self, key: str, path: Path) -> Adapter:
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
