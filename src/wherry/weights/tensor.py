"""A tensor as a file stores it."""

import math
import mmap
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wherry.protocol.step import Floats
from wherry.system.platforms import PLATFORM
from wherry.weights.formats import F16, F32, FP8, Format

Bytes = NDArray[np.uint8]

# An 8-bit float's bits, moved up, are those of a 16-bit float that is 256 times smaller.
_AS_HALVES = np.arange(256).astype(np.int8).astype(np.int16) << 7 & ~0x4000
E4M3: Floats = _AS_HALVES.view(np.float16).astype(np.float32) * np.float32(256)


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    format: Format
    # Outermost first, as NumPy counts: a matrix is (rows, columns).
    shape: tuple[int, ...]
    buffer: mmap.mmap | bytes
    offset: int = 0

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.columns)

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    def raw(self) -> Bytes:
        """The stored bytes, row by row, with no copy."""
        data = np.frombuffer(self.buffer, np.uint8, self.size, self.offset)
        return data.reshape(self.rows, self.row_bytes)

    def floats(self) -> Floats:
        return self.rows_at(slice(None)).reshape(self.shape)

    def rows_at(self, index: slice | list[int]) -> Floats:
        return decode(self.raw()[index], self.format)

    def release(self, rows: range) -> None:
        """Takes rows that have been read out of this process's memory. They stay readable."""
        if isinstance(self.buffer, mmap.mmap):
            start = (self.offset + rows.start * self.row_bytes) // mmap.PAGESIZE * mmap.PAGESIZE
            end = self.offset + rows.stop * self.row_bytes
            address = np.frombuffer(self.buffer, np.uint8).ctypes.data
            PLATFORM.release_file_pages(address + start, end - start)


class AbsentWeight(Weight):
    """A weight of which only the header has been read. A graph that has one cannot be run."""

    def raw(self) -> Bytes:
        """Families work some constants out as they build, and may divide by them."""
        ones = {"F32": b"\0\0\x80\x3f", "F16": b"\0\x3c", "BF16": b"\x80\x3f"}
        row = np.resize(np.frombuffer(ones.get(self.format.name, b"\0"), np.uint8), self.row_bytes)
        return np.broadcast_to(row, (self.rows, self.row_bytes))


def decode(rows: Bytes, format: Format) -> Floats:
    if format in (F32, F16):
        return rows.view(np.float32 if format is F32 else np.float16).astype(np.float32)
    if format is FP8:
        blocks = rows.reshape(-1, FP8.block_bytes)
        values: Floats = E4M3[blocks[:, : FP8.block]] * blocks[:, FP8.block :].view(np.float32)
        return values.reshape(len(rows), -1)
    import gguf  # Slow to import, and no usual model needs it to load.

    return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType(format.type_id)), np.float32)
