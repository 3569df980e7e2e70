"""Writes the code that turns a slab's words into weights, from the table of formats."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wherry.backends.wgpu.kernels.shader import Statements
from wherry.backends.wgpu.packing import PANEL_ROWS, Packing
from wherry.weights.codebook import ranks_of
from wherry.weights.formats import Bits, BlockFormat, Field, FloatFormat, GridFormat, Real

# The fewest weights that share a scale in any format.
PIECE = 16
# Four bits times this lie at the bottoms of four bytes, with no carry.
_SPREAD, _BYTES = 0x00204081, 0x01010101


class Piece(NamedTuple):
    """Sixteen weights, each `scale * code + offset`."""

    # Four codes in each, as floats.
    quads: list[str]
    scale: str | None = None
    offset: str | None = None

    def weights(self, quad: int) -> str:
        scaled = f"{self.quads[quad]} * {self.scale}" if self.scale else self.quads[quad]
        return f"{scaled} + {self.offset}" if self.offset else scaled


def table_of(packing: Packing) -> NDArray[np.generic]:
    """What kernels find in the buffer `table`: a format's levels, or its codebook."""
    format = packing.format
    if isinstance(format, GridFormat):
        return np.array(format.levels, np.int8)[ranks_of(format)]
    codes = format.codes if isinstance(format, BlockFormat) else None
    return np.array([level - codes.zero for level in codes.levels] if codes else [], np.float32)


def declarations(packing: Packing) -> str:
    """What the unpacking code needs. All lanes call `load_levels` before they run it."""
    format = packing.format
    if isinstance(format, BlockFormat) and format.codes.levels:
        return f"""
            var<storage> table: array<f32>;
            var<workgroup> levels: array<f32, {len(format.codes.levels)}>;
            fn load_levels() {{
              if lane < {len(format.codes.levels)}u {{ levels[lane] = table[lane]; }}
              workgroupBarrier();
            }}"""
    return (
        "var<storage> table: array<u32>;" * isinstance(format, GridFormat) + "fn load_levels() {}"
    )


class Slab:
    """One row's slab."""

    def __init__(self, packing: Packing, code: Statements, word: Callable[[int], str]) -> None:
        self._packing, self._let, self._word = packing, code.let, word
        self._start = 0

    @classmethod
    def in_panel(cls, packing: Packing, code: Statements) -> "Slab":
        """The slab whose first word is `weights[at]`."""
        return cls(packing, code, lambda n: code.let(f"weights[at + {n * PANEL_ROWS}u]"))

    def piece(self, number: int) -> Piece:
        format = self._packing.format
        block, first = divmod(number * PIECE, format.block)
        self._start, firsts = block * format.block_bytes, range(first, first + PIECE, 4)
        if isinstance(format, FloatFormat):
            quads = [self._floats(format, at) for at in firsts]
            # An 8-bit float's bits, moved up, are those of a 16-bit one that is 256 times smaller.
            return Piece(quads, format.scale and self._let(f"256.0 * {self._real(format.scale)}"))
        if isinstance(format, GridFormat):
            group = self._bits(format.group_scales.locate(first // format.group))
            whole = self._let(f"unpack2x16float({self._bits(format.scale.locate(0))}).x")
            scale = self._let(f"{whole} * {float(format.unit)} * f32(2u * {group} + 1u)")
            return Piece([self._entry(format, at) for at in firsts], scale)
        return Piece([self._codes(format.codes, at) for at in firsts], *self._scales(format, first))

    def _scales(self, format: BlockFormat, first: int) -> tuple[str, str | None]:
        group, codes = first // format.group, format.codes
        scale = self._real(format.scales[group % len(format.scales)])
        if format.group_scales:
            scale = self._let(f"{scale} * {self._number(format.group_scales, group)}")
        if format.offset_scale and format.group_offsets:
            number = self._number(format.group_offsets, group)
            return scale, self._let(f"-{self._real(format.offset_scale)} * {number}")
        if format.offset:
            return scale, self._real(format.offset)
        is_shifted = codes.zero and not (codes.signed or codes.levels)
        return scale, self._let(f"{scale} * -{codes.zero}.0") if is_shifted else None

    def _codes(self, field: Field, first: int) -> str:
        parts, low = [], 0
        for quad in zip(*map(field.locate, range(first, first + 4)), strict=True):
            byte, shift, width = quad[0]
            if quad[1].byte == byte:
                assert width == 1 and quad[3].shift == shift + 3
                spread = f"({self._bits([Bits(byte, shift, 4)])} * {_SPREAD << low}u)"
                parts.append(f"({spread} & {_BYTES << low}u)")
            else:
                word = self._word(self._packing.places[self._start + byte] // 4)
                parts.append(_masked(word, low - shift, _BYTES * ((1 << width) - 1) << low))
            low += width
        codes = f"unpack4x{'I' if field.signed else 'U'}8({' | '.join(parts)})"
        if field.levels:
            return f"vec4f({', '.join(f'levels[{self._let(codes)}[{n}]]' for n in range(4))})"
        return f"vec4f({codes})"

    def _entry(self, format: GridFormat, first: int) -> str:
        index, words = format.indexes.locate(first // format.entry_size), format.entry_size // 4
        entry = f"table[{self._bits(index)} * {words}u + {first // 4 % words}u]"
        levels = self._let(f"vec4f(unpack4xI8({entry}))")
        flags = self._bits(format.flags.locate(first // 8))
        if format.flags.bits == 1:
            return f"({levels} + f32({flags}) * {format.levels[8] - format.levels[0]}.0)"
        if format.flags.bits == 7:
            flags = self._let(f"{flags} | ((countOneBits({flags}) & 1u) << 7u)")
        own = ", ".join(f"{1 << first % 8 + n}u" for n in range(4))
        return f"select({levels}, -{levels}, (vec4u({flags}) & vec4u({own})) != vec4u())"

    def _floats(self, format: FloatFormat, first: int) -> str:
        start = (self._start + first * format.value_bytes) // 4
        words = [self._word(start + n) for n in range(format.value_bytes)]
        if format.dtype == "float32":
            return f"bitcast<vec4f>(vec4u({', '.join(words)}))"
        if format.dtype == "float16":
            return f"vec4f(unpack2x16float({words[0]}), unpack2x16float({words[1]}))"
        if format.dtype == "bfloat16":
            halves = (f"{word} << 16u, {word} & 0xffff0000u" for word in words)
            return f"bitcast<vec4f>(vec4u({', '.join(halves)}))"
        even, odd = (
            f"unpack2x16float({_masked(words[0], up - 1, 0x3F803F80)} | "
            f"{_masked(words[0], up, 0x80008000)})"
            for up in (8, 0)
        )
        return f"vec4f({even}, {odd}).xzyw"

    def _number(self, field: Field, index: int) -> str:
        bits = self._bits(field.locate(index))
        unsigned = f"({bits} ^ {field.zero}u)" if field.signed else bits
        return f"(f32({unsigned}) - {field.zero}.0)" if field.zero else f"f32({unsigned})"

    def _real(self, real: Real) -> str:
        bits = self._bits([Bits(real.byte, 0, 8 * real.size)])
        return self._let(
            {
                "float32": f"bitcast<f32>({bits})",
                "float16": f"unpack2x16float({bits}).x",
                "e8m0": f"0.5 * bitcast<f32>({bits} << 23u)",
                "e4m3": f"unpack2x16float(({bits} & 127u) << 7u).x * f32({bits} != 127u) * 128.0",
            }[real.kind]
        )

    def _bits(self, pieces: Iterable[Bits]) -> str:
        """The number that some bits of the block make, the lowest first."""
        places = [
            8 * self._packing.places[self._start + byte + bit // 8] + bit % 8
            for byte, shift, width in pieces
            for bit in range(shift, shift + width)
        ]
        # By word and distance, the bits that it gives.
        masks: dict[tuple[int, int], int] = {}
        for low, place in enumerate(places):
            key = place // 32, low - place % 32
            masks[key] = masks.get(key, 0) | 1 << low
        parts = (_masked(self._word(word), up, mask) for (word, up), mask in masks.items())
        return self._let(" | ".join(parts))


def _masked(word: str, up: int, mask: int) -> str:
    moved = f"({word} {'<<' if up > 0 else '>>'} {abs(up)}u)" if up else word
    return moved if mask == 0xFFFFFFFF else f"({moved} & {mask:#x}u)"
