"""Compiles a load's kernels for a GPU that is not there, and prints what each one needs.

It is a program of its own, since Triton cannot both interpret and compile in one process.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from wherry.backends.adapters import packed
from wherry.backends.cuda import backend
from wherry.backends.cuda.device import Interpreter, compile_together
from wherry.graph import ops
from wherry.graph.adapters import LowRank
from wherry.graph.stages import Stage
from wherry.protocol.step import Adapter, CacheGroup, Capacity, FullHistory, RecurrentState
from wherry.weights.formats import F32, Q4_K, Q6_K
from wherry.weights.tensor import Weight
from wherry.weights.widen import WIDER

from support.gpus import DESCRIBED
from support.matmuls import FORMATS
from support.stepping import graph_from


def zeros(format, *shape):
    weight = Weight("zeros", format, shape, b"")
    return replace(weight, buffer=bytes(weight.size))


class Ops(list):
    def add(self, kind, width, *parts, rows=ops.Rows.TOKENS, **named):
        self.append(kind(ops.Tensor(width, rows), *parts, **named))
        return self[-1].out

    def linear(self, x, width, format=Q4_K):
        return self.add(ops.Linear, width, x, zeros(format, width, x.width), rows=x.rows)

    def attention(
        self, x, heads, gqa_ratio, size, cache="f16", interleaved=False, has_norms=False, cap=0.0
    ):
        q, k, v = (self.linear(x, heads * size * n) for n in (gqa_ratio, 1, 1))
        if has_norms:
            q, k = (self.add(ops.Norm, t.width, t, zeros(F32, size), 1e-6) for t in (q, k))
        rope_config = ops.RopeConfig((1.0,) * (size // 2), interleaved)
        q, k = (self.add(ops.Rope, t.width, t, size, rope_config) for t in (q, k))
        kept = ops.KeyValueCache("cache", heads, size, FullHistory(), cache)
        return self.linear(self.add(ops.Attention, q.width, q, k, v, kept, 1.0, cap=cap), 256)


def every_kernel():
    """With the heads, widths and vocabularies of the families' usual models."""
    made = Ops()
    x = made.add(ops.Embed, 256, zeros(Q4_K, 16, 256))
    x = made.attention(x, 8, 4, 128, interleaved=True)
    x = made.attention(x, 8, 4, 128, "q8_0", has_norms=True)
    x = made.attention(x, 4, 3, 64, cap=50.0)
    for heads, gqa_ratio, size in ((4, 4, 256), (1, 8, 512), (8, 8, 64)):
        x = made.attention(x, heads, gqa_ratio, size, has_norms=size > 64)
    routing, picks = ops.Routing(256, 8, True, is_sigmoid=True), {"rows": ops.Rows.EXPERT_TOKENS}
    y = made.add(ops.MoeDispatch, 256, x, made.linear(x, 256), routing, **picks)
    y = made.add(ops.Linear, 256, y, zeros(Q4_K, 256, 256, 256), routing=routing, **picks)
    x = made.add(ops.MoeCombine, 256, y, routing)
    x = made.add(ops.Activation, 256, made.linear(x, 1), "sigmoid", x)
    state, rates, gates = ops.State("state", 1 << 16), zeros(F32, 4), made.linear(x, 4)
    y = made.add(ops.CausalConv1d, 1024, made.linear(x, 1024), zeros(F32, 1024, 4), state)
    y = made.add(ops.GatedDeltaNet, 512, y, gates, gates, rates, rates, state, 2)
    x = made.add(ops.Slice, 256, y, 256)
    for width, bias in ((4096, None), (768, zeros(F32, 768))):
        x = made.add(ops.Norm, width, made.linear(x, width), zeros(F32, width), 1e-6, bias)
    x = made.add(ops.Add, 768, x, made.add(ops.Activation, 768, x, "gelu", x))
    x = made.add(ops.SelectRows, 256, made.linear(x, 256), rows=ops.Rows.OUTPUTS)
    made.linear(x, 151936, Q6_K)
    return made


def every_format():
    made = Ops()
    for format in FORMATS:
        format = WIDER.get(format.name, format)
        made.linear(made.add(ops.Embed, 256, zeros(format, 16, 256)), 16, format)
    return made


def needs_of(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "name": kernel.name,
        "constants": str(list(kernel.src.constants.values())),
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "traps": "trap;" in kernel.asm["ptx"],
        "uses_tensor_cores": "mma" in kernel.asm["ptx"],
    }


class Compiler(Interpreter):
    def compile(self, launches):
        compile_together(launches)
        kernels = {launch.compile() for launch in launches}
        print(json.dumps([needs_of(kernel) for kernel in kernels]))


def main(capability, subject):
    gpu = next(gpu for gpu in DESCRIBED if gpu.capability == capability)
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    backend.open_device = lambda gpu, _: Compiler(gpu)
    graph = graph_from(
        globals()[subject](),
        tuple(CacheGroup(kind(), 1 << 20) for kind in (FullHistory, RecurrentState)),
    )
    loaded = backend.CudaBackend(
        graph, Capacity(1024, 8, 8, 1024, 1 << 22), gpu, [Stage(gpu.id, graph.ops)], None
    )
    if subject == "every_kernel":
        change = LowRank(zeros(F32, 16, 256), zeros(F32, graph.ops[1].out.width, 16), 1.0)
        loaded.hold_adapters([Adapter("zeros", packed(graph, {1: change}), None)])


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
