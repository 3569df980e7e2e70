"""Maps a safetensors file's tensors."""

import mmap
from pathlib import Path
from typing import Annotated

import msgspec
from safetensors import SafetensorError, safe_open

from wherry.errors import ModelFileError
from wherry.system.files import refuse_lfs_pointer
from wherry.weights.formats import BF16, F16, F32, Format
from wherry.weights.tensor import AbsentWeight, Weight

# The parts of quantized matrices, which mean nothing until they are joined.
U8, F8_E4M3, F8_E8M0 = (Format(name, -1, 1, 1) for name in ("U8", "F8_E4M3", "F8_E8M0"))
_FORMATS = {format.name: format for format in (F32, F16, BF16, U8, F8_E4M3, F8_E8M0)}


def open_safetensors(path: Path, label: str) -> dict[str, Weight]:
    refuse_lfs_pointer(path, label)
    try:
        # The library checks that the header is sound and that every tensor lies inside the file.
        with safe_open(path, "numpy"), path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (SafetensorError, OSError) as error:
        raise ModelFileError(
            f"{label} is truncated or is not a safetensors file ({error}); download it again"
        ) from None
    return _tensors(data, Weight)


def header_size(start: bytes | mmap.mmap) -> int:
    return 8 + int.from_bytes(start[:8], "little")


def absent_tensors(start: bytes, label: str) -> dict[str, Weight]:
    """A file's tensors, from first bytes that hold its header."""
    try:
        return _tensors(start, AbsentWeight)
    except msgspec.DecodeError as error:
        raise ModelFileError(
            f"{label} is not a safetensors file ({error}); choose another"
        ) from None


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data_offsets: tuple[int, int]


def _tensors(data: bytes | mmap.mmap, kind: type[Weight]) -> dict[str, Weight]:
    start, tensors = header_size(data), {}
    for name, raw in msgspec.json.decode(data[8:start], type=dict[str, msgspec.Raw]).items():
        if name != "__metadata__":
            entry = msgspec.json.decode(raw, type=_Entry)
            format = _FORMATS.get(entry.dtype, Format(entry.dtype, -1, 1, 0))
            offset = start + entry.data_offsets[0]
            tensors[name] = kind(name, format, entry.shape or (1,), data, offset)
    return tensors
