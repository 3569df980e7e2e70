"""Reads a GGUF file's header, believing no length until it is checked against the file's size."""

import mmap
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from msgspec import msgpack

from wherry.errors import ModelFileError, out_of_files
from wherry.system.disk_cache import DiskCache
from wherry.system.files import FileStamp, refuse_lfs_pointer
from wherry.units import format_size, round_up
from wherry.weights.formats import Format, format_with_id
from wherry.weights.metadata import Metadata
from wherry.weights.tensor import AbsentWeight, Weight

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 17
# In all arrays together.
MAX_ARRAY_ITEMS = 1 << 23
MAX_HEADER_BYTES = 128_000_000
# How much of a distant file to fetch, in turn. The first names the family, and a header with a
# large vocabulary takes about 10 MB.
HEADER_SIZES = (1 << 15, 1 << 22, 1 << 24, 1 << 27)
_MAX_DIMENSIONS = 4
_MANY_STRINGS = 10_000

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class GgufFile:
    metadata: Metadata
    # Each key's GGUF type id, and for an array its items' too.
    value_types: dict[str, tuple[int, ...]]
    weights: dict[str, Weight]
    # The files, as they were when they were mapped.
    sources: tuple[FileStamp, ...] = ()

    @property
    def architecture(self) -> str:
        return self.metadata.text("general.architecture")

    @property
    def parameter_count(self) -> int:
        return sum(weight.rows * weight.columns for weight in self.weights.values())


def open_gguf(path: Path, label: str | None = None, cache: DiskCache | None = None) -> GgufFile:
    """Maps a file. Errors call it `label`, since a stored blob's path means nothing to a user.

    `cache` keeps its long lists of strings, which take most of the time to read.
    """
    label = label or str(path)
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                refuse_lfs_pointer(path, label)
                raise ModelFileError(
                    f"{label} is not a GGUF file; give a .gguf file or a folder of safetensors"
                )
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            stamp = FileStamp.of(path, os.fstat(file.fileno()))
    except OSError as error:
        failure = ModelFileError(f"{label} cannot be read: {error.strerror}")
        raise out_of_files(error) or failure from None
    return replace(_Header(data, label, cache, repr(stamp)).read(len(data)), sources=(stamp,))


def open_parts(paths: Sequence[Path], label: str, cache: DiskCache | None = None) -> GgufFile:
    """A model in one file, or split into several of which the first has the metadata."""
    first = open_gguf(paths[0], label, cache)
    if first.metadata.integer("split.count", 1) <= 1:
        return first
    return joined([first, *(open_gguf(path, label) for path in paths[1:])])


def joined(parts: Sequence[GgufFile]) -> GgufFile:
    first = parts[0].metadata
    count = first.integer("split.count", 1) or 1
    numbers = [part.metadata.integer("split.no", 0) for part in parts]
    if count != len(parts) or sorted(numbers) != list(range(count)):
        raise ModelFileError(f"{first.source} is one of {count} parts of a model; give all of them")
    weights = {name: weight for part in parts for name, weight in part.weights.items()}
    if len(weights) < sum(len(part.weights) for part in parts):
        raise first.damaged("two of its parts hold the same tensor")
    sources = tuple(source for part in parts for source in part.sources)
    return GgufFile(first, parts[0].value_types, weights, sources)


def peek_header(start: bytes, label: str) -> tuple[Metadata, bool]:
    """The keys that lie in the first bytes of a file, and whether those hold all of its header."""
    if start[:4] != b"GGUF":
        raise ModelFileError(f"{label} is not a GGUF file; choose another")
    header = _Header(start, label)
    try:
        header.entries()
    except _TruncatedError:
        return header.metadata, False
    return header.metadata, True


def header_only(start: bytes, size: int, label: str) -> GgufFile:
    """A file of that size, from first bytes that hold its header. Its weights are absent."""
    return _Header(start, label).read(size)


class _TruncatedError(ModelFileError):
    pass


class _Header:
    def __init__(
        self, data: mmap.mmap | bytes, label: str, cache: DiskCache | None = None, key: str = ""
    ) -> None:
        self._data, self._cache, self._key = data, cache, key
        self._at, self._array_items = 4, 0
        self._values: dict[str, object] = {}
        self.metadata = Metadata(self._values, label)
        self._types: dict[str, tuple[int, ...]] = {}

    def entries(self) -> list[tuple[str, Format, tuple[int, ...], int]]:
        if (version := self._integer("I")) not in (2, 3):
            kind = "big-endian GGUF" if version > 0xFFFF else f"GGUF version {version}"
            raise ModelFileError(
                f"{self.metadata.source} is {kind}, and wherry reads little-endian versions "
                "2 and 3; convert the model again"
            )
        tensor_count = self._count("tensors", MAX_TENSORS)
        for _ in range(self._count("keys", MAX_KEYS)):
            key = self._string()
            self._values[key], self._types[key] = self._value(self._integer("I"))
        return [self._tensor_entry() for _ in range(tensor_count)]

    def read(self, size: int) -> GgufFile:
        entries = self.entries()
        kind = Weight if isinstance(self._data, mmap.mmap) else AbsentWeight
        start = round_up(self._at, self.metadata.size("general.alignment", 32))
        weights = {
            name: kind(name, format, shape, self._data, start + offset)
            for name, format, shape, offset in entries
        }
        if len(weights) < len(entries):
            raise self.metadata.damaged("two tensors have the same name")
        self._require(max((w.offset + w.size for w in weights.values()), default=0), size)
        return GgufFile(self.metadata, self._types, {n: w for n, w in weights.items() if w.size})

    def _tensor_entry(self) -> tuple[str, Format, tuple[int, ...], int]:
        name, rank = self._string(), self._integer("I")
        if rank > _MAX_DIMENSIONS:
            raise self.metadata.damaged(f"tensor {name} claims {rank} dimensions")
        shape = tuple(reversed([self._integer("Q") for _ in range(rank)])) or (1,)
        type_id = self._integer("I")
        if (format := format_with_id(type_id)) is None:
            raise ModelFileError(
                f"{self.metadata.source} stores {name} in the unknown format number {type_id}; "
                "use another quantization, such as Q4_K_M or Q8_0"
            )
        # Ollama writes empty ones for factors that a model does not have.
        if (0 in shape and not name.startswith("rope_factors")) or shape[-1] % format.block:
            raise self.metadata.damaged(f"tensor {name} has the impossible shape {list(shape)}")
        return name, format, shape, self._integer("Q")

    def _value(self, type_id: int) -> tuple[object, tuple[int, ...]]:
        if type_id != _ARRAY:
            return self._items(type_id, 1)[0], (type_id,)
        item_type = self._integer("I")
        count = self._count("items in its arrays", MAX_ARRAY_ITEMS, self._array_items)
        self._array_items += count
        return self._items(item_type, count), (type_id, item_type)

    def _items(self, type_id: int, count: int) -> list[str] | list[object]:
        if type_id == _STRING:
            return self._strings(count) if count < _MANY_STRINGS else self._cached_strings(count)
        if type_id not in _SCALARS:
            raise self.metadata.damaged(f"a key has the unknown type {type_id}")
        dtype = np.dtype("<" + _SCALARS[type_id])
        return list(np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist())

    def _cached_strings(self, count: int) -> list[str]:
        if not self._cache:
            return self._strings(count)
        stored = self._cache.get_or_make(
            f"{self._key} {self._at}", lambda: msgpack.encode((self._strings(count), self._at))
        )
        strings, self._at = msgpack.decode(stored, type=tuple[list[str], int])
        return strings

    def _strings(self, count: int) -> list[str]:
        # A vocabulary has hundreds of thousands, so this loop calls no method of ours.
        data, at, unpack = self._data, self._at, _LENGTH.unpack_from
        limit = min(len(data), MAX_HEADER_BYTES)
        strings = []
        for _ in range(count):
            start = at + 8
            at = start + unpack(data, at)[0] if start <= limit else start
            if at > limit:
                break
            strings.append(data[start:at].decode(errors="replace"))
        self._advance(at)
        return strings

    def _string(self) -> str:
        return self._strings(1)[0]

    def _integer(self, code: str) -> int:
        return int.from_bytes(self._take(struct.calcsize(code)), "little")

    def _count(self, things: str, most: int, earlier: int = 0) -> int:
        if earlier + (count := self._integer("Q")) > most:
            raise self.metadata.damaged(
                f"it claims {earlier + count} {things}, and the limit is {most}"
            )
        return count

    def _take(self, size: int) -> bytes:
        start = self._at
        self._advance(start + size)
        return self._data[start : self._at]

    def _advance(self, position: int) -> None:
        self._require(position, len(self._data))
        if position > MAX_HEADER_BYTES:
            raise self.metadata.damaged(f"its header passes {format_size(MAX_HEADER_BYTES)}")
        self._at = position

    def _require(self, needed: int, size: int) -> None:
        if needed > size:
            raise _TruncatedError(
                f"{self.metadata.source} is truncated: it has {size:,} bytes and its "
                f"header needs {needed:,}; download it again"
            )
