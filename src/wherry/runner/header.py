"""The facts in a model's header. They are cached on disk, so that a list of models reads none."""

from functools import lru_cache
from pathlib import Path

import msgspec

from wherry.errors import ModelFileError
from wherry.models import build_graph
from wherry.protocol.messages import Json
from wherry.runner.model_files import ModelFiles
from wherry.store.convert import is_outdated
from wherry.system.disk_cache import DiskCache, source_digest
from wherry.text.jinja_template import JinjaSource
from wherry.weights.metadata import Metadata

# The keys under general.sampling, and the options that they are defaults for.
_SAMPLING = {
    **{name: name for name in ("top_k", "top_p", "min_p")},
    "temp": "temperature",
    "typ_p": "typical_p",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "penalty_present": "presence_penalty",
    "penalty_freq": "frequency_penalty",
}
_SOURCES = ("runner/header.py", "store/convert.py", "models/**/*.py", "text/vocabulary.py")


class Header(msgspec.Struct, frozen=True):
    # What it does if it does not generate: embedding or rerank.
    encodes: str | None
    jinja: JinjaSource | None
    # As Ollama lists them: context_length and embedding_length.
    sizes: dict[str, int]
    sampling: Json
    is_outdated: bool
    sees: bool
    # Why it does not, although it has a tower.
    tower_fault: str


@lru_cache(maxsize=1024)
def read_header(files: ModelFiles, cache_folder: Path) -> Header:
    def read() -> bytes:
        return msgspec.json.encode(_header_of(files))

    paths = [path.resolve() for path in (*files.weights, *files.projector)]
    key = repr((source_digest(_SOURCES), paths, files.stamp))
    stored = DiskCache(cache_folder / "headers").get_or_make(key, read)
    return msgspec.json.decode(stored, type=Header)


def _header_of(files: ModelFiles) -> Header:
    file, sees, fault = files.open_weights(), False, ""
    metadata, settings = file.metadata, file.metadata.under(file.architecture)
    try:
        graph, jinja = build_graph(file), JinjaSource.of(metadata)
        encodes = graph.pooling and ("rerank" if graph.pooling == "rank" else "embedding")
    except ModelFileError:  # It can still be shown, copied and pushed.
        encodes, jinja = "embedding" if "pooling_type" in settings else None, None
    else:
        try:
            sees = files.open_tower(file, graph) is not None
        except ModelFileError as error:
            fault = str(error)
    keys = ("context_length", "embedding_length")
    found = {key: metadata.values.get(f"{file.architecture}.{key}") for key in keys}
    sizes = {key: size for key, size in found.items() if type(size) is int}
    if type(window := metadata.values.get(f"{file.architecture}.max_seq_length")) is int:
        sizes["context_length"] = min(window, sizes.get("context_length", window))
    return Header(encodes, jinja, sizes, _sampling(metadata), is_outdated(metadata), sees, fault)


def _sampling(metadata: Metadata) -> Json:
    """A file holds 32-bit floats, in which 0.6 has become 0.60000002."""
    found = {
        name: metadata.values.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()
    }
    return {name: float(f"{n:.6g}") for name, n in found.items() if type(n) in (int, float)}
