"""Instruction sets: each gives its vector width, its tile sizes and its integer dot product."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from wherry import settings
from wherry.backends.cpu.lang import F16, F32, I8, I16, I32, U8, U16, U32, Function, Value
from wherry.errors import WherryError


class Target(NamedTuple):
    """What LLVM compiles for."""

    triple: str
    cpu: str
    features: str


class Group(NamedTuple):
    """Weights that share a scale. In each step, every lane takes four of them."""

    steps: int
    # Step -> unsigned bytes of at most `top`, four to a 32-bit lane.
    weights: Callable[[int], Value]
    top: int
    # (step, token) -> that token's four signed bytes, the same in every lane.
    activations: Callable[[int, int], Value]
    # From `Isa.multiplier`, or None for 1.
    scale: Value | None


@dataclass(frozen=True)
class Isa:
    """Portable vectors: plain LLVM operations, which compile for any processor."""

    name: str
    target: Target
    # 32-bit lanes in a vector.
    lanes: int = 4
    registers: int = 16
    # How many tokens a product works on at once.
    tile: int = 4
    has_fma: bool = False
    has_half: bool = False

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        if not self.has_fma:
            return a * b + c
        return a.function.call(f"llvm.fma.{a.type.suffix}", a.type, a, a.like(b), a.like(c))

    def from_half(self, bits: Value) -> Value:
        if self.has_half:
            return bits.view(F16).to(F32)
        wide = bits.to(U32)
        magnitude = ((wide & 0x7FFF) << 13).view(F32) * 2.0**112
        special = ((wide & 0x7C00).equals(0x7C00)).pick(wide.like(0x7F800000), 0)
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
        half = (magnitude < 113 << 23).pick(subnormal, normal.min(0x7E00))
        return (half | bits >> 16 & 0x8000).to(U16)

    def multiplier(self, scale: Value) -> Value:
        """Small 32-bit integers, in the form that `Group.scale` takes."""
        return scale

    def add_dots(self, totals: list[Value], group: Group) -> list[Value]:
        """For each token, its total plus scale * (weights . activations) in every lane."""
        sums = [total.like(0) for total in totals]
        for step in range(group.steps):
            weights = group.weights(step).view(U8).to(I16)
            for token in range(len(totals)):
                products = weights * group.activations(step, token).view(I8).to(I16)
                sums[token] += _add_neighbours(_add_neighbours(products.to(I32)))
        scale = 1 if group.scale is None else group.scale
        return [total + dot * scale for total, dot in zip(totals, sums, strict=True)]

    def dot_pairs(self, a: Value, b: Value) -> Value:
        """Each lane holds two signed 16-bit numbers: the sum of their two products."""
        return _add_neighbours(a.view(I16).to(I32) * b.view(I16).to(I32))

    def pause(self, function: Function) -> None:
        """Tell the core that this is a waiting loop."""
        if self.target.triple.startswith("x86"):
            function.call("llvm.x86.sse2.pause", None)


def _add_neighbours(x: Value) -> Value:
    return x.shuffle(range(0, x.type.lanes, 2)) + x.shuffle(range(1, x.type.lanes, 2))


@dataclass(frozen=True)
class X86(Isa):
    """AVX2 and AVX-512, whose byte products are summed in pairs into 16 bits."""

    has_fma: bool = True
    has_half: bool = True

    def multiplier(self, scale: Value) -> Value:
        return scale.view(I16).shuffle([lane // 2 * 2 for lane in range(2 * self.lanes)]).view(I32)

    def add_dots(self, totals: list[Value], group: Group) -> list[Value]:
        scale = self.multiplier(totals[0].like(1)) if group.scale is None else group.scale
        if group.top > 127:
            # Two products of whole bytes can pass 16 bits, so each nibble takes its own turn.
            low = group._replace(weights=lambda s: group.weights(s) & 0x0F0F0F0F, top=15)
            high = low._replace(
                weights=lambda s: group.weights(s) >> 4 & 0x0F0F0F0F,
                scale=(scale.view(I16) << 4).view(I32),
            )
            return self.add_dots(self.add_dots(totals, low), high)
        # As many steps as cannot overflow are summed in 16 bits before one widening.
        chain = 32767 // (2 * group.top * 127)
        totals = list(totals)
        for start in range(0, group.steps, chain):
            partial: dict[int, Value] = {}
            for step in range(start, min(start + chain, group.steps)):
                weights = group.weights(step).view(I8)
                for token in range(len(totals)):
                    pairs = self._byte_pairs(weights, group.activations(step, token).view(I8))
                    partial[token] = _pin(partial[token] + pairs) if step > start else pairs
            for token, pairs in partial.items():
                totals[token] = _pin(totals[token] + self.dot_pairs(pairs, scale))
        return totals

    def dot_pairs(self, a: Value, b: Value) -> Value:
        name = "avx512.pmaddw.d.512" if self.lanes == 16 else "avx2.pmadd.wd"
        return a.function.call(f"llvm.x86.{name}", I32[self.lanes], a.view(I16), b.view(I16))

    def _byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        name = "avx512.pmaddubs.w.512" if self.lanes == 16 else "avx2.pmadd.ub.sw"
        return signed.function.call(f"llvm.x86.{name}", I16[2 * self.lanes], unsigned, signed)


def _pin(x: Value) -> Value:
    """Keeps LLVM from regrouping a chain of sums, which would spill every term to the stack."""
    return x.function.emit(x.type, f'call {x.type} asm "", "=v,0"({x})')


@cache
def host_isas() -> dict[str, Isa]:
    """What this processor can run, the fastest first."""
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name implies them.
        features = llvm.FeatureMap()
    native = Target(triple, cpu, features.flatten())
    isas: list[Isa] = []
    if all(map(features.get, ("avx2", "fma", "f16c"))):
        if all(map(features.get, ("avx512f", "avx512bw", "avx512dq", "avx512vl"))):
            isas.append(X86("avx512", native, lanes=16, registers=32, tile=12))
        narrow = native._replace(features=native.features + ",-avx512f")
        isas.append(X86("avx2", narrow, lanes=8, tile=6))
    if triple.startswith(("aarch64", "arm64")):
        isas.append(Isa("portable", native, registers=32, has_fma=True, has_half=True))
    else:
        isas.append(Isa("portable", Target(triple, "", "")))
    return {isa.name: isa for isa in isas}


def chosen_isa() -> Isa:
    isas = host_isas()
    name = settings.cpu_isa() or next(iter(isas))
    if name not in isas:
        raise WherryError(
            f"WHERRY_CPU_ISA asks for {name}, and this processor runs only {', '.join(isas)}"
        )
    return isas[name]
