"""Reads a file's blocks, as the table of formats describes them."""

from collections.abc import Sequence

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.lang import F32, U8, U16, U32, Pointer, Type, Value
from wherry.backends.cpu.panels import byte_mask, shifted
from wherry.weights.formats import Bits, Field, FloatFormat


class BlockReader:
    """Reads several blocks side by side, one to a lane."""

    def __init__(self, blocks: Sequence[Pointer]) -> None:
        self._blocks = blocks
        self._gathered: dict[tuple[Type, int], Value] = {}

    def gather(self, type: Type, offset: int) -> Value:
        if (type, offset) not in self._gathered:
            scalars = [block.load(type, offset) for block in self._blocks]
            self._gathered[type, offset] = scalars[0].function.vector(scalars)
        return self._gathered[type, offset]

    def quad(self, field: Field, index: int) -> Value:
        """The unsigned codes of four values from `4 * index` on, one to a byte."""
        parts, low = [], 0
        for pieces in zip(*(field.locate(4 * index + n) for n in range(4)), strict=True):
            parts.append(self._four(pieces, low))
            low += pieces[0].width
        codes = sum(parts[1:], parts[0])
        return codes ^ byte_mask(1, low - 1) if field.signed else codes

    def _four(self, pieces: Sequence[Bits], low: int) -> Value:
        byte, shift, width = pieces[0]
        if all(piece == (byte + n, shift, width) for n, piece in enumerate(pieces)):
            return shifted(self.gather(U32, byte), low - shift) & byte_mask(width, low)
        moved = [
            (self.gather(U8, piece.byte).to(U32) >> piece.shift & (1 << width) - 1) << 8 * n + low
            for n, piece in enumerate(pieces)
        ]
        return sum(moved[1:], moved[0])


def load_floats(isa: Isa, format: FloatFormat, address: Pointer, lanes: int) -> Value:
    if format.dtype == "float32":
        return address.load(F32[lanes])
    bits = address.load(U16[lanes])
    return isa.from_half(bits) if format.dtype == "float16" else (bits.to(U32) << 16).view(F32)
