"""Instruction sets that the machine at hand may lack."""

import re
from collections import Counter
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from wherry.backends.cpu import jit
from wherry.backends.cpu.isa import Isa, PairedX86
from wherry.backends.cpu.kernels.attention import paged_attention
from wherry.backends.cpu.kernels.matmul import matmul
from wherry.backends.cpu.kernels.matmul.job import Tuning
from wherry.backends.cpu.kernels.pages import Heads
from wherry.backends.cpu.panels import panel_for
from wherry.backends.cpu.processor import chosen_isa, host_isas, isa_named
from wherry.backends.reference import ReferenceBackend
from wherry.errors import WherryError
from wherry.weights.formats import F16, IQ2_XS, IQ4_NL, Q4_K, Q5_K, Q6_K, Q8_0

from support.amx import emulated_amx, emulator
from support.ggufs import random_llama
from support.graphs import experts_graph
from support.matmuls import MatmulCase
from support.stepping import all_outputs, cpu_outputs, engine_config, graph_of, relative_error

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("name", "triple", "cpu", "multiply", "look_up", "register"),
    [
        ("avx2", X86, "haswell", "vpmaddubsw", "vpshufb", "%ymm"),
        ("avx2", X86, "znver3", "vpmaddubsw", "vpshufb", "%ymm"),
        ("avx-vnni", X86, "alderlake", "vpdpbusd", "vpshufb", "%ymm"),
        ("avx512", X86, "skylake-avx512", "vpmaddubsw", "vpshufb", "%zmm"),
        ("avx512-vnni", X86, "icelake-server", "vpdpbusd", "vpshufb", "%zmm"),
        ("avx512-vnni", "x86_64-pc-windows-msvc", "znver4", "vpdpbusd", "vpshufb", "%zmm"),
        ("neon", ARM, "generic", "sdot", "tbl", ""),
        ("neon", "arm64-apple-darwin", "apple-m1", "sdot", "tbl", ""),
    ],
)
def test_they_compile_to_the_intended_instructions(name, triple, cpu, multiply, look_up, register):
    if triple.startswith("x86") and not llvm.get_process_triple().startswith("x86"):
        pytest.skip("llvmlite parses inline assembly only for the processor that it runs on")
    isa = isa_named(name, triple, cpu)
    lines = jit.assembly(matmul(isa, panel_for(IQ4_NL, isa)), isa.target).splitlines()
    products = [line for line in lines if multiply in line]
    # 8 steps for 2 vectors of rows: on both paths for each size of tile, and for pairs of panels.
    assert len(products) == 16 * (2 * sum(range(isa.widest_tile + 1)) + 2)
    assert all(register in line for line in products) and any(look_up in line for line in lines)
    text = jit.assembly(paged_attention(isa, Heads(8, 128, 4, "f16")), isa.target)
    assert "fmla" in text or any("vfmadd" in x and register in x for x in text.splitlines())


class TwoHalves(PairedX86):
    """AVX-512's arithmetic, with each of its instructions made of two of AVX2's."""

    def _call(self, narrow, wide, result, *arguments):
        def half(value, index):
            lanes = value.type.lanes // 2
            return value.shuffle(range(index * lanes, (index + 1) * lanes))

        call, type = arguments[0].function.call, result[result.lanes // 2]
        low, high = (
            call(f"llvm.x86.{narrow}", type, *(half(a, n) for a in arguments)) for n in (0, 1)
        )
        return low.shuffle(range(result.lanes), high)


@pytest.fixture(params=["avx512", "avx512-vnni", "avx-vnni"])
def stand_in(request, monkeypatch):
    """The same widths and tiles. Portable products are sums of four, as VNNI's are."""
    real, host = isa_named(request.param, X86, ""), next(iter(host_isas().values()))
    shape = {"lanes": real.lanes, "registers": real.registers, "tile": real.tile}
    if request.param != "avx512":
        return replace(
            Isa("wide", host.target, has_fma=host.has_fma, has_half=host.has_half), **shape
        )
    if "avx2" not in host_isas():
        pytest.skip("this processor has no AVX2")
    monkeypatch.setattr("wherry.backends.cpu.isa._pin", lambda value: value)
    return TwoHalves("halves", host_isas()["avx2"].target, **shape)


@pytest.mark.parametrize("format", [F16, Q8_0, Q5_K], ids=lambda format: format.name)
def test_matmuls_are_right_at_their_width(stand_in, format):
    case = MatmulCase(stand_in, format)
    together = cpu_outputs(case.graph, case.tokens, isa=stand_in)
    case.check(together)
    for size in (1, 3):
        assert np.array_equal(cpu_outputs(case.graph, case.tokens, size, isa=stand_in), together)


@pytest.mark.parametrize(
    ("name", "triple", "cpu", "instructions"),
    [
        (
            "amx",
            X86,
            "sapphirerapids",
            "ldtilecfg tilezero tileloadd tdpbssd tilestored tilerelease",
        ),
        ("i8mm", ARM, "generic", "smmla"),
        ("i8mm", "arm64-apple-darwin", "apple-m2", "smmla"),
    ],
)
def test_matrix_units_compile_to_their_instructions(name, triple, cpu, instructions):
    if triple.startswith("x86") and not llvm.get_process_triple().startswith("x86"):
        pytest.skip("llvmlite parses inline assembly only for the processor that it runs on")
    isa = isa_named(name, triple, cpu)
    text = jit.assembly(matmul(isa, panel_for(Q8_0, isa)), isa.target)
    used = Counter(re.findall(r"^\s+([a-z]+)", text, re.MULTILINE))
    assert all(used[instruction] for instruction in instructions.split())
    if name == "amx":
        assert used["tdpbssd"] == used["tilezero"] == used["tilestored"] == used["tileloadd"] // 2
        assert {*re.findall(r"tdpbssd\s+(.*)", text)} == {
            f"%tmm{6 + n % 2}, %tmm{4 + n % 2}, %tmm{n}" for n in range(4)
        }


@pytest.fixture
def amx(monkeypatch):
    yield emulated_amx(monkeypatch)
    assert not emulator.faults


@pytest.mark.parametrize("format", [Q8_0, Q4_K, Q6_K, IQ2_XS], ids=lambda format: format.name)
def test_emulated_amx_changes_no_bit(amx, format):
    case, before = MatmulCase(amx, format, rows=70), emulator.multiplies
    case.check(wanted := cpu_outputs(case.graph, case.tokens, isa=amx))
    assert emulator.multiplies == before
    for size, unpacked_bytes in ((29, 12 << 10), (16, 1), (3, 1 << 20)):
        tuning = Tuning(unit_tokens=3, unpacked_bytes=unpacked_bytes)
        assert np.array_equal(
            cpu_outputs(case.graph, case.tokens, size, isa=amx, tuning=tuning), wanted
        )
    assert emulator.multiplies > before


def test_emulated_amx_serves_experts(amx):
    graph, tokens, before = experts_graph(128, 9, Q4_K), list(range(128)), emulator.multiplies
    found = cpu_outputs(graph, tokens, isa=amx, tuning=Tuning(unit_tokens=8))
    assert emulator.multiplies > before and np.array_equal(
        found, cpu_outputs(graph, tokens, isa=amx)
    )


def test_a_whole_model_is_right_at_their_width(stand_in, tmp_path):
    graph, tokens = (
        graph_of(random_llama(tmp_path / "m.gguf", Kind.F16, 160, (4, 1))),
        [*range(260)] * 2,
    )
    wanted = all_outputs(ReferenceBackend(graph), graph, tokens)
    assert relative_error(cpu_outputs(graph, tokens, isa=stand_in), wanted) < 1e-3


def test_one_can_be_forced(monkeypatch):
    monkeypatch.setenv("WHERRY_CPU_ISA", "Portable")
    assert chosen_isa(engine_config().cpu_isa).name == "portable"
    with pytest.raises(WherryError, match=r"runs only .*portable"):
        chosen_isa("mmx")
