"""A model's files, as one value, and the graphs that they hold."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from wherry.backends.estimate import MemoryEstimate
from wherry.config import EngineConfig
from wherry.errors import ModelFileError
from wherry.graph.graph import Graph
from wherry.models import build_graph
from wherry.system.disk_cache import DiskCache
from wherry.text.jinja_template import JinjaSource
from wherry.text.vocabulary import check_same_tokens
from wherry.weights.gguf_file import GgufFile, open_parts


class OpenedModel(NamedTuple):
    file: GgufFile
    graph: Graph
    draft: Graph | None
    notes: list[str]


class ModelFiles(msgspec.Struct, frozen=True):
    # The model's name, for messages.
    label: str
    # One file, or the parts of one.
    weights: tuple[Path, ...]
    draft: tuple[Path, ...]
    # Each weight file's time and size, which change when a damaged blob is repaired.
    stamp: tuple[int, ...]

    @classmethod
    def of(cls, label: str, weights: Sequence[Path], draft: Sequence[Path] = ()) -> Self:
        stamp = (n for stat in map(Path.stat, weights) for n in (stat.st_mtime_ns, stat.st_size))
        return cls(label, tuple(weights), tuple(draft), tuple(stamp))

    @property
    def identity(self) -> tuple[object, ...]:
        """Models that have the same identity can share a runner."""
        return self.stamp, *(path.name for path in (*self.weights, *self.draft))

    def open_weights(self) -> GgufFile:
        return open_parts(self.weights, self.label)

    def open(self, config: EngineConfig) -> OpenedModel:
        """An unusable draft model gives only a note, since the replies are the same without it."""
        cache, kv_format = DiskCache(config.cache_folder / "vocabularies"), config.kv_format
        graph = build_graph(file := open_parts(self.weights, self.label, cache), kv_format)
        draft, notes = None, list(graph.notes)
        try:
            if self.draft:
                small = open_parts(self.draft, "its draft model", cache)
                check_same_tokens(small.metadata, file.metadata)
                draft = build_graph(small, kv_format)
        except ModelFileError as error:
            notes.insert(0, f"draft tokens come from the prompt alone, since {error}")
        return OpenedModel(file, graph, draft, notes)


@lru_cache(maxsize=64)
def estimate_memory(files: ModelFiles, config: EngineConfig) -> MemoryEstimate:
    """The memory that a model needs. It raises if the model cannot run."""
    file, graph, draft, _ = files.open(config)
    JinjaSource.of(file.metadata)
    return MemoryEstimate.of(graph, config, draft)
