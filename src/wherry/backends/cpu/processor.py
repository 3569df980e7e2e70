"""Chooses this processor's instruction set, and its number of threads."""

from dataclasses import replace
from functools import cache, partial

import llvmlite.binding as llvm

from wherry.backends.cpu.isa import Isa, Neon, PairedX86, Reading, Target, Vnni
from wherry.errors import WherryError
from wherry.system import machine
from wherry.system.native import has_arm_dot_product

_ARM = ("aarch64", "arm64")
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The features that each needs, the fastest first.
FEATURES = {
    "avx512-vnni": (*_AVX512, "avx512vnni"),
    "avx512": _AVX512,
    "avx-vnni": (*_AVX2, "avxvnni"),
    "avx2": _AVX2,
    "neon": ("neon", "dotprod"),
    "portable": (),
}
# By LLVM's name for the processor. Each was measured there, and what helps one slows the other.
_READINGS = {"znver3": Reading(pairs_panels=True), "znver4": Reading(prefetches_from=3)}


def isa_named(name: str, triple: str, cpu: str) -> Isa:
    """The instruction set may use the features that it needs, and any that `cpu` implies."""
    features = ",".join(f"+{feature}" for feature in FEATURES[name])
    if name.startswith("avx"):
        kind = Vnni if name.endswith("vnni") else PairedX86
        x86 = partial(kind, name, reading=_READINGS.get(cpu, Reading()))
        if name.startswith("avx512"):
            return x86(Target(triple, cpu, features), lanes=16, registers=32, tile=8)
        return x86(Target(triple, cpu, f"{features},-avx512f"), lanes=8, tile=4)
    if name == "neon":
        return Neon(name, Target(triple, cpu, features))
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
        features = {**features, "neon": True, "dotprod": has_arm_dot_product()}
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


def thread_count(wanted: int | None = None) -> int:
    return wanted or machine.usable_cores()
