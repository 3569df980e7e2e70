"""Reads a file's blocks, as the table of formats describes them."""

from collections.abc import Callable, Sequence

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.lang import F32, I8, I16, U8, U16, U32, Pointer, Type, Value
from wherry.backends.cpu.panels import byte_mask, shifted
from wherry.weights.formats import Bits, BlockFormat, Field, FloatFormat, Real

E4M3_SHORTFALL = 256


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


def bits_type(size: int) -> Type:
    return {1: U8, 2: U16, 4: U32}[size]


def load_floats(isa: Isa, format: FloatFormat, address: Pointer, lanes: int) -> Value:
    """8-bit floats come out `E4M3_SHORTFALL` times too small."""
    bits = address.load(bits_type(format.value_bytes)[lanes])
    if format.dtype == "e4m3":
        return isa.from_half((bits.view(I8).to(I16) << 7).view(U16) & 0xBF80)
    if format.dtype == "float16":
        return isa.from_half(bits)
    return (bits.to(U32) << 32 - bits.type.bits).view(F32)


def real_value(isa: Isa, real: Real, bits: Value) -> Value:
    if real.kind == "e8m0":
        wide = bits.to(U32)
        return (wide < 2).select(wide.like(1 << 21) << (wide & 1), wide - 1 << 23).view(F32)
    if real.kind == "e4m3":
        # The code for "not a number" counts as zero, as it does in llama.cpp.
        usable = bits.equals(0x7F).select(bits.like(0), bits & 0x7F)
        return isa.from_half(usable.to(U16) << 7) * (E4M3_SHORTFALL / 2)
    return isa.from_half(bits) if real.kind == "float16" else bits.view(F32)


def group_factors(
    format: BlockFormat,
    group: int,
    real: Callable[[Real], Value],
    number: Callable[[Field, int], Value],
) -> tuple[Value, Value | None]:
    """A group's scale and offset, from its block's floats and groups' numbers."""
    scale = real(format.scales[group % len(format.scales)])
    if format.group_scales:
        scale *= number(format.group_scales, group)
    if format.offset_scale and format.group_offsets:
        return scale, -real(format.offset_scale) * number(format.group_offsets, group)
    return scale, real(format.offset) if format.offset else None
