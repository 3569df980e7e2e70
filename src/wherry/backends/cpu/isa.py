"""Instruction sets: each gives its vector width, its tile sizes and its integer dot product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import llvmlite.binding as llvm

from wherry.backends.cpu.lang import (
    F16,
    F32,
    I8,
    I16,
    I32,
    U8,
    U16,
    U32,
    Function,
    Pointer,
    Type,
    Value,
)


class Target(NamedTuple):
    """The machine that LLVM compiles for."""

    triple: str
    cpu: str
    features: str


class Codes(NamedTuple):
    """Weights that share a scale: `size` unsigned bytes of at most `top`, less `zero`."""

    size: int
    top: int
    zero: int


@dataclass(frozen=True)
class Isa:
    """Portable vectors: plain LLVM operations, which compile for any processor."""

    name: str
    target: Target
    # 32-bit lanes in a vector.
    lanes: int = 4
    registers: int = 16
    # How many tokens a matmul works on at once, with two vectors of rows each.
    tile: int = 2
    has_fma: bool = False
    has_half: bool = False
    matrix_unit: Literal["amx", "i8mm"] | None = None

    @property
    def stored_tile(self) -> int:
        """How many tokens' activations lie together, as bytes. AMX multiplies 16 at once."""
        return 16 if self.matrix_unit == "amx" else self.tile

    @property
    def widest_tile(self) -> int:
        """The most tokens whose sums fit the registers. Floats always use tiles of this size."""
        return 6 if (self.registers, self.tile) == (16, 4) else self.tile

    @property
    def common_tile(self) -> int:
        return math.lcm(self.stored_tile, self.widest_tile)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        if not self.has_fma:
            return a * b + c
        return a.function.call(f"llvm.fma.{a.type.suffix}", a.type, a, a.like(b), a.like(c))

    def from_half(self, bits: Value) -> Value:
        if self.has_half:
            return bits.view(F16).to(F32)
        wide = bits.to(U32)
        magnitude = ((wide & 0x7FFF) << 13).view(F32) * 2.0**112
        special = ((wide & 0x7C00).equals(0x7C00)).select(wide.like(0x7F800000), 0)
        return (magnitude.view(U32) | special | (wide & 0x8000) << 16).view(F32)

    def to_half(self, x: Value) -> Value:
        """The bits of the nearest 16-bit float. Too large a number becomes the largest."""
        x = x.min(65504.0).max(-65504.0)
        if self.has_half:
            return x.to(F16).view(U16)
        bits = x.view(U32)
        magnitude = bits & 0x7FFFFFFF
        normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
        # Adding a half leaves a subnormal's digits, rounded, at the bottom of the float.
        subnormal = (magnitude.view(F32) + 0.5).view(U32) - 0x3F000000
        half = (magnitude < 113 << 23).select(subnormal, normal.min(0x7E00))
        return (half | bits >> 16 & 0x8000).to(U16)

    def look_up(self, levels: Sequence[int], indexes: Value) -> Value:
        """Each byte of `indexes`, which is below 16, replaced by its level."""
        found = indexes.like(levels[0])
        for index, level in enumerate(levels[1:], 1):
            found = indexes.equals(index).select(indexes.like(level), found)
        return found

    def spread(self, activations: Pointer, step: int) -> Value:
        """The four bytes of a step, in every lane."""
        return activations.load(I32, 4 * step).splat(self.lanes)

    def limits_pairs(self, codes: Codes) -> bool:
        """True if the sum of two neighbouring activations must fit a byte too."""
        return False

    def first_sum(self, codes: Codes, activations: Value) -> Value:
        """The value that each lane starts from, so that the weights' zero is taken off."""
        return activations.sum() * -codes.zero

    def add_products(self, codes: Codes, sums: Value, weights: Value, activations: Value) -> Value:
        """Adds to each lane's sum four unsigned bytes times four signed ones."""
        products = weights.view(U8).to(I16) * activations.view(I8).to(I16)
        return sums + _add_neighbours(_add_neighbours(products.to(I32)))

    def finished(self, codes: Codes, sums: Value) -> Value:
        """A whole group's sums as 32-bit integers."""
        return sums

    def scales(self, codes: Codes) -> bool:
        """True if `scaled` may stand in for `finished`, at no more cost."""
        return False

    def scaled(self, sums: Value, scales: Value) -> Value:
        """A whole group's sums times scales, each of which is in both halves of its lane."""
        raise NotImplementedError

    def pause(self, function: Function) -> None:
        """Tells the core that this is a waiting loop."""
        if self.target.triple.startswith("x86"):
            function.call("llvm.x86.sse2.pause", None)


def _add_neighbours(x: Value) -> Value:
    return x.shuffle(range(0, x.type.lanes, 2)) + x.shuffle(range(1, x.type.lanes, 2))


@dataclass(frozen=True)
class X86(Isa):
    has_fma: bool = True
    has_half: bool = True

    def look_up(self, levels: Sequence[int], indexes: Value) -> Value:
        table = indexes.function.constant(U8, _sixteen(levels) * (self.lanes // 4))
        return self._call("avx2.pshuf.b", "avx512.pshuf.b.512", indexes.type, table, indexes)

    def _call(self, narrow: str, wide: str, result: Type, *arguments: Value) -> Value:
        name = wide if self.lanes == 16 else narrow
        return arguments[0].function.call(f"llvm.x86.{name}", result, *arguments)


@dataclass(frozen=True)
class PairedX86(X86):
    """AVX2 and AVX-512, whose byte products are summed in pairs into 16 bits."""

    def limits_pairs(self, codes: Codes) -> bool:
        # It costs activations a third of a bit, and saves splitting each weight in two.
        return 2 * codes.top * 127 > 32767

    def first_sum(self, codes: Codes, activations: Value) -> Value:
        if not _fits_16_bits(codes):
            return super().first_sum(codes, activations)
        pairs = _add_neighbours(activations)
        halves = [pairs.shuffle(range(odd, pairs.type.lanes, 2)).sum() for odd in (0, 1)]
        return (activations.function.vector(halves) * -codes.zero).to(I16).view(I32)[0]

    def add_products(self, codes: Codes, sums: Value, weights: Value, activations: Value) -> Value:
        names, type = ("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"), I16[2 * self.lanes]
        pairs = self._call(*names, type, weights.view(I8), activations.view(I8))
        if _fits_16_bits(codes):
            # On the way the sums may wrap around, which does the last one no harm.
            return _pin((sums.view(I16) + pairs).view(I32))
        return _pin(sums + self._widened(pairs))

    def finished(self, codes: Codes, sums: Value) -> Value:
        return self._widened(sums.view(I16)) if _fits_16_bits(codes) else sums

    def scales(self, codes: Codes) -> bool:
        return _fits_16_bits(codes)

    def scaled(self, sums: Value, scales: Value) -> Value:
        names = "avx2.pmadd.wd", "avx512.pmaddw.d.512"
        return self._call(*names, I32[self.lanes], sums.view(I16), scales.view(I16))

    def _widened(self, pairs: Value) -> Value:
        return self.scaled(pairs, pairs.like(1))


def _fits_16_bits(codes: Codes) -> bool:
    return codes.size // 2 * max(codes.zero, codes.top - codes.zero) * 127 <= 32767


@dataclass(frozen=True)
class Vnni(X86):
    """AVX-VNNI and AVX-512 VNNI, which sum four products into 32 bits."""

    def add_products(self, codes: Codes, sums: Value, weights: Value, activations: Value) -> Value:
        # LLVM 22 changed the types in which it wants the bytes.
        bytes = I8 if llvm.llvm_version_info >= (22,) else I32
        names = "avx512.vpdpbusd.256", "avx512.vpdpbusd.512"
        return _pin(
            self._call(*names, sums.type, sums, weights.view(bytes), activations.view(bytes))
        )


@dataclass(frozen=True)
class Neon(Isa):
    """NEON with the dot product extension, whose weights are signed too."""

    registers: int = 32
    tile: int = 4
    has_fma: bool = True
    has_half: bool = True

    def look_up(self, levels: Sequence[int], indexes: Value) -> Value:
        table = indexes.function.constant(U8, _sixteen(levels))
        return indexes.function.call("llvm.aarch64.neon.tbl1.v16i8", indexes.type, table, indexes)

    def spread(self, activations: Pointer, step: int) -> Value:
        # The instruction can name a lane, so one load serves four steps.
        return activations.load(I32[4], step // 4 * 16).shuffle([step % 4] * 4)

    def first_sum(self, codes: Codes, activations: Value) -> Value:
        return activations.sum() * (128 * (codes.top > 127) - codes.zero)

    def add_products(self, codes: Codes, sums: Value, weights: Value, activations: Value) -> Value:
        signed = (weights.view(U8) ^ 128 * (codes.top > 127)).view(I8)
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return sums.function.call(name, sums.type, sums, signed, activations.view(I8))


def _sixteen(levels: Sequence[int]) -> list[int]:
    return [*levels, *[0] * (16 - len(levels))]


def _pin(x: Value) -> Value:
    """Keeps LLVM from regrouping or reordering sums, which would spill their terms to the stack."""
    return x.function.emit(x.type, f'call {x.type} asm sideeffect "", "=v,0"({x})')
