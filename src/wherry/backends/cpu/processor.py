"""Chooses this processor's instruction set."""

from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from wherry.backends.cpu.isa import Isa, Neon, PairedX86, Target, Vnni
from wherry.errors import WherryError
from wherry.system.platforms import PLATFORM

_ARM = ("aarch64", "arm64")
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The features that each needs, the fastest first.
FEATURES = {
    "amx": (*_AVX512, "avx512vnni", "amx-tile", "amx-int8"),
    "avx512-vnni": (*_AVX512, "avx512vnni"),
    "avx512": _AVX512,
    "avx-vnni": (*_AVX2, "avxvnni"),
    "avx2": _AVX2,
    "i8mm": ("neon", "dotprod", "i8mm"),
    "neon": ("neon", "dotprod"),
    "portable": (),
}


def isa_named(name: str, triple: str, cpu: str) -> Isa:
    """The instruction set may use the features that it needs, and any that `cpu` implies."""
    features = ",".join(f"+{feature}" for feature in FEATURES[name])
    target = Target(triple, cpu, features)
    if name == "amx":
        return replace(
            isa_named("avx512-vnni", triple, cpu), name=name, target=target, matrix_unit="amx"
        )
    if name.startswith("avx"):
        kind = Vnni if name.endswith("vnni") else PairedX86
        if name.startswith("avx512"):
            return kind(name, target, lanes=16, registers=32, tile=8)
        return kind(name, Target(triple, cpu, f"{features},-avx512f"), lanes=8, tile=4)
    if name in ("neon", "i8mm"):
        return Neon(name, target, matrix_unit="i8mm" if name == "i8mm" else None)
    if triple.startswith(_ARM):
        return Isa(name, Target(triple, "", ""), registers=32, has_fma=True, has_half=True)
    return Isa(name, Target(triple, "", ""))


@cache
def host_isas() -> dict[str, Isa]:
    """The instruction sets that this processor can run, the fastest first."""
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system.
        features = {}
    # A virtual machine may hide features that the processor's name implies.
    hidden = "".join(f",-{name}" for name, is_there in features.items() if not is_there)
    if triple.startswith(_ARM):
        features = {**features, "neon": True}
        features["dotprod"], features["i8mm"] = PLATFORM.arm_features()
    if features.get("amx-int8") and not PLATFORM.request_amx():
        features = {**features, "amx-int8": False}
    names = [name for name, needed in FEATURES.items() if all(map(features.get, needed))]
    isas = [isa_named(name, triple, cpu) for name in names]
    return {isa.name: _without(isa, hidden) if isa.target.cpu else isa for isa in isas}


def _without(isa: Isa, hidden: str) -> Isa:
    return replace(isa, target=isa.target._replace(features=isa.target.features + hidden))


def chosen_isa(wanted: str | None = None) -> Isa:
    isas = host_isas()
    name = wanted or next(iter(isas))
    if name not in isas:
        raise WherryError(
            f"WHERRY_CPU_ISA asks for {name}, and this processor runs only {', '.join(isas)}"
        )
    return isas[name]
