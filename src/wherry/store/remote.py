"""Reads the headers of a model that has not been pulled, and of its other quantizations."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import RepoFile

from wherry.config import StoreConfig
from wherry.store import pull
from wherry.store.checkpoint import Checkpoint
from wherry.store.convert import as_gguf, check_config
from wherry.store.hub_client import HubRepository
from wherry.store.hub_files import choose, gguf_sets, tag_of
from wherry.store.local import projector_among
from wherry.store.manifest import Manifest
from wherry.store.names import ModelName
from wherry.store.progress import Status
from wherry.store.registry import Opener, Repository, http_client, start_of
from wherry.store.retries import patiently
from wherry.weights.gguf_file import (
    HEADER_SIZES,
    MAX_HEADER_BYTES,
    GgufFile,
    header_only,
    joined,
    peek_header,
)
from wherry.weights.recipes import RECIPES, recipe_as_quantized
from wherry.weights.safetensors_file import absent_tensors, header_size
from wherry.weights.tensor import AbsentWeight, Weight

_USUAL_RECIPES = ("Q4_K_S", "Q4_K_M", "Q6_K", "Q8_0", "F16")
_USUAL_HEADER = 1 << 17


class Variant(NamedTuple):
    """One quantization of a model."""

    tag: str
    # Of its weights, once they are stored.
    size: int
    # Its weights are absent.
    read: Callable[[], GgufFile]


@contextmanager
def remote_variants(
    config: StoreConfig, name: ModelName, insecure: bool
) -> Iterator[list[Variant]]:
    """The one that a pull would bring comes first. A registry tells of no others."""
    pull.check_tag(name)
    with http_client(config, name.host) as client:
        if name.is_on_hub:
            yield _on_hub(HubRepository(client, f"{name.namespace}/{name.model}"), name)
        else:
            yield [_in_registry(Repository(config, client, name, insecure), name)]


def _in_registry(repository: Repository, name: ModelName) -> Variant:
    manifest = Manifest.decode(pull.manifests(repository, _ignore)[1], name)
    pull.check_layers(manifest, name)
    config, *parts = (
        (partial(repository.open, "GET", f"blobs/{layer.digest}"), layer.size)
        for layer in (manifest.config, *manifest.of_kind("model"))
    )
    pull.check_config(_start(*config), name)
    return _of_ggufs(name.tag, parts, str(name))


def _on_hub(repository: HubRepository, name: ModelName) -> list[Variant]:
    listing = patiently(repository.listing, _ignore)
    wanted, quantize = choose(name, list(listing))
    for path in wanted:
        repository.check_access(listing[path])
    if quantize:
        return _of_checkpoint(repository, [listing[path] for path in wanted], quantize, str(name))
    sets = gguf_sets(list(listing), name.tag)
    chosen = [path for path in wanted if path != projector_among(wanted[1:])]
    return [
        _of_ggufs(
            tag_of(stem, sets),
            [(partial(repository.open, path), listing[path].size) for path in paths],
            str(name) if paths == chosen else paths[0],
        )
        for stem, paths in sorted(sets.items(), key=lambda item: item[1] != chosen)
    ]


def _of_ggufs(tag: str, parts: Sequence[tuple[Opener, int]], label: str) -> Variant:
    def header(open_file: Opener, size: int) -> GgufFile:
        for length in HEADER_SIZES:
            if peek_header(start := _start(open_file, length), label)[1] or length >= size:
                break
        return header_only(start, size, label)

    return Variant(tag, sum(size for _, size in parts), lambda: joined([header(*p) for p in parts]))


def _of_checkpoint(
    repository: HubRepository, files: list[RepoFile], quantize: str, label: str
) -> list[Variant]:
    with tempfile.TemporaryDirectory() as folder:
        paths = {file.path: Path(folder, str(n)) for n, file in enumerate(files)}
        names = {path: name for name, path in paths.items()}

        def tensors(path: Path, label: str) -> dict[str, Weight]:
            start = _start(open_file := partial(repository.open, names[path]), _USUAL_HEADER)
            if (size := header_size(start)) > len(start):
                start = _start(open_file, size)
            return absent_tensors(start, label)

        for file in files:
            if not file.path.endswith(".safetensors"):
                data = _start(partial(repository.open, file.path), file.size) if file.size else b""
                paths[file.path].write_bytes(data)
        check_config(checkpoint := Checkpoint(paths, label, tensors))
        whole = as_gguf(checkpoint)
    own = recipe_as_quantized(whole.weights)
    variants, tags = [], dict.fromkeys((quantize, *_USUAL_RECIPES))
    for recipe in [own] if own else map(RECIPES.__getitem__, tags):
        weights: dict[str, Weight] = {
            name: AbsentWeight(name, recipe.format_for(name, w.shape, whole.weights), w.shape, b"")
            for name, w in whole.weights.items()
        }
        size = sum(weight.size for weight in weights.values())
        variants.append(Variant(recipe.name, size, partial(replace, whole, weights=weights)))
    return variants


def _start(open_file: Opener, size: int) -> bytes:
    return patiently(partial(start_of, open_file, min(size, MAX_HEADER_BYTES)), _ignore)


def _ignore(_: Status) -> None:
    pass
