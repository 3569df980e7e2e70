"""A model's files, as one value, and the graphs that they hold."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from wherry.backends.estimate import MemoryEstimate
from wherry.config import EngineConfig
from wherry.errors import ModelFileError
from wherry.graph.adapters import match_adapter
from wherry.graph.graph import Graph
from wherry.graph.ops import Attention, Blocks
from wherry.models import build_draft_head, build_graph
from wherry.models.vision import build_tower, has_tower
from wherry.models.vision.tower import Tower
from wherry.system.disk_cache import DiskCache
from wherry.text.jinja_template import JinjaSource
from wherry.text.vocabulary import check_same_tokens
from wherry.weights.gguf_file import GgufFile, open_gguf, open_parts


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
    # The file of its vision tower, unless the weights hold that too.
    projector: tuple[Path, ...] = ()

    @classmethod
    def of(
        cls,
        label: str,
        weights: Sequence[Path],
        draft: Sequence[Path] = (),
        projector: Sequence[Path] = (),
    ) -> Self:
        stats = map(Path.stat, (*weights, *projector))
        stamp = (n for stat in stats for n in (stat.st_mtime_ns, stat.st_size))
        return cls(label, tuple(weights), tuple(draft), tuple(stamp), tuple(projector[:1]))

    @property
    def identity(self) -> tuple[object, ...]:
        """Models that have the same identity can share a runner."""
        return self.stamp, *(path.name for path in (*self.paths, *self.draft))

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files that decide its answers."""
        return *self.weights, *self.projector

    def open_weights(self) -> GgufFile:
        return open_parts(self.weights, self.label)

    def open_tower(self, file: GgufFile, graph: Graph) -> Tower | None:
        """Takes the weights and their graph. Only headers are read."""
        if self.projector:
            return build_tower(open_parts(self.projector, self.label), graph)
        return build_tower(file, graph) if has_tower(file) else None

    def open(self, config: EngineConfig, file: GgufFile | None = None) -> OpenedModel:
        """`file` takes the place of the weights. A draft model goes before the model's own head.

        If either is unusable that gives only a note, since the replies are the same without it.
        """
        cache, kv_format = DiskCache(config.cache_folder / "vocabularies"), config.kv_format
        file, draft, notes = file or open_parts(self.weights, self.label, cache), None, []
        try:
            if self.draft:
                small = open_parts(self.draft, "its draft model", cache)
                check_same_tokens(small.metadata, file.metadata)
                draft = build_graph(small, kv_format)
            else:
                draft = build_draft_head(file, kv_format)
        except ModelFileError as error:
            notes.append(f"draft tokens come from the prompt alone, since {error}")
        graph = build_graph(file, kv_format, gives_hidden=bool(draft) and not self.draft)
        if any(isinstance(op, Attention) and op.blocks is not Blocks.IGNORED for op in graph.ops):
            with suppress(ModelFileError):  # A request with a picture is told.
                tower = self.open_tower(file, graph)
                graph = replace(graph, longest_block=tower.longest_run if tower else 0)
        draft = None if graph.pooling else draft
        return OpenedModel(file, graph, draft, [*notes, *graph.notes])


@lru_cache(maxsize=64)
def estimate_memory(files: ModelFiles, config: EngineConfig) -> MemoryEstimate:
    """The memory that a model needs. It raises if the model cannot run."""
    file, graph, draft, _ = files.open(config)
    JinjaSource.of(file.metadata)
    return MemoryEstimate.of(graph, config, draft)


@lru_cache(maxsize=64)
def check_adapter(files: ModelFiles, adapter: Path) -> None:
    """Raises unless the adapter fits the model."""
    base = files.open_weights()
    match_adapter(open_gguf(adapter, f"the adapter of {files.label}"), base, build_graph(base))
