"""Runs models with every buffer and weight against a page that cannot be touched.

A fault kills the process, so this is a program of its own.
"""

import ctypes
import mmap
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Kind

from wherry.backends.cpu.kernels.matmul.job import Tuning
from wherry.backends.cpu.processor import host_isas
from wherry.models import build_graph
from wherry.protocol.step import Capacity
from wherry.system.native import Memory
from wherry.units import round_up
from wherry.weights.gguf_file import open_gguf

from support.ggufs import random_llama
from support.stepping import all_outputs, cpu_backend

PAGE = mmap.PAGESIZE


def guarded(size, at_end):
    inner = round_up(size, PAGE)
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), np.uint8)
    for offset in (0, PAGE + inner):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + offset), PAGE, 0)
    start = PAGE + (inner - size if at_end else 0)
    return whole[start : start + size]


def run(path, at_end, shortfall, cache="f16"):
    def allocate(memory, size):
        memory.bytes = guarded(size, at_end)
        memory.address = memory.bytes.ctypes.data + shortfall

    def moved(weight):
        buffer = guarded(weight.size, at_end)
        buffer[:] = weight.raw().ravel()
        return replace(weight, buffer=buffer, offset=0)

    Memory.__init__ = allocate
    file = open_gguf(path)
    graph = build_graph(
        replace(file, weights={n: moved(w) for n, w in file.weights.items()}), cache
    )
    for isa in host_isas().values():
        # Exactly enough of everything, so that the last row and the last page are used.
        stride = max(group.page_bytes for group in graph.cache_groups)
        backend = cpu_backend(
            graph, Capacity(41, 41, 1, 287, 18 * stride), 3, isa, Tuning(unit_tokens=20)
        )
        for chunk_size in (41, 16):
            assert np.isfinite(all_outputs(backend, graph, [259] * 287, chunk_size)).all()
        backend.close()


if __name__ == "__main__":
    for kind, width in (
        (Kind.F16, 72),
        (Kind.Q8_0, 96),
        (Kind.Q4_K, 256),
        (Kind.NVFP4, 192),
        (Kind.IQ2_S, 256),
    ):
        model = random_llama(Path(sys.argv[1]) / f"{kind.name}.gguf", kind, width)
        for at_end, cache in ((True, "f16"), (True, "q8_0"), (False, "f16")):
            run(model, at_end, 64 * ("overrun" in sys.argv), cache)
    # Those that need transformers to be made.
    for model in Path(sys.argv[1]).glob("*/model.gguf"):
        for at_end in (True, False):
            run(model, at_end, 0)
