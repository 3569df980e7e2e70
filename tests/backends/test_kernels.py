import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import get_args

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from hypothesis import settings

from wherry.backends.cpu.backend import CpuBackend
from wherry.backends.cpu.processor import host_isas
from wherry.backends.reference import ReferenceBackend
from wherry.graph import ops
from wherry.models import build_graph
from wherry.protocol.step import Chunk, PageTable, Step
from wherry.weights.gguf_file import open_gguf
from wherry.weights.tensor import Weight
from wherry.weights.widen import widened

from support.families import FAMILIES
from support.ggufs import decoded, random_llama, random_rows
from support.matmuls import FORMATS, MatmulCase, floats, lookup_graph
from support.stepping import all_outputs, cpu_outputs, graph_of, relative_error, roomy_capacity

each_isa = pytest.mark.parametrize("isa", host_isas().values(), ids=host_isas())
each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)


@each_isa
@each_format
def test_matmul_is_exact_for_activations_that_bytes_can_hold(isa, format):
    case = MatmulCase(isa, format)
    together = cpu_outputs(case.graph, case.tokens, isa=isa)
    case.check(together)
    for size in (1, 2, 3, 4, 5, 7, 13):
        assert np.array_equal(cpu_outputs(case.graph, case.tokens, size, isa=isa), together)


@each_format
def test_lookup_gives_what_the_gguf_package_decodes(format):
    stored = random_rows(np.random.default_rng(1), format.type_id, 9, 512)
    graph = lookup_graph(widened(Weight("table", format, (9, 512), stored.tobytes())))
    wanted = decoded(stored, format.type_id)[[8, 0, 3]]
    assert relative_error(cpu_outputs(graph, [8, 0, 3]), wanted) < 1e-6


def test_every_format_that_the_gguf_package_decodes_is_among_ours():
    known = {kind.name for kind in gguf.quants._type_traits}
    assert len(known) > 20 and known <= {format.name for format in FORMATS}


@each_isa
@pytest.mark.parametrize("kind", get_args(ops.ActivationKind))
def test_activations_over_their_whole_range(isa, kind):
    x = np.concatenate([np.linspace(-20, 20, 993), [-1e12, -200, -88, 0, 88, 200, 1e12]])[None]
    graph = lookup_graph(floats(x), lambda x: ops.Activation(ops.Tensor(1000), x, kind, None))
    wanted = all_outputs(ReferenceBackend(graph), graph, [0])
    np.testing.assert_allclose(cpu_outputs(graph, [0], isa=isa), wanted, rtol=1e-5, atol=2e-6)


@each_isa
@pytest.mark.parametrize(
    ("width", "heads", "window"),
    [(96, (3, 3), None), (160, (4, 1), None), (256, (2, 1), 70), (168, (28, 4), 300)],
)
@pytest.mark.parametrize(("cache", "tolerance"), [("f16", 1e-3), ("q8_0", 4e-3)])
def test_whole_model_matches_the_reference(
    isa, width, heads, window, cache, tolerance, tmp_path, monkeypatch
):
    monkeypatch.setenv("OLLAMA_KV_CACHE_TYPE", cache)
    keys = {"attention.sliding_window": window}
    graph = graph_of(random_llama(tmp_path / "m.gguf", Kind.F16, width, heads, **keys))
    tokens = np.random.default_rng(2).integers(0, 260, 600).tolist()
    wanted = all_outputs(ReferenceBackend(graph), graph, tokens)
    assert relative_error(cpu_outputs(graph, tokens, 77, isa=isa), wanted) < tolerance


def test_keys_and_values_in_bytes_take_half_the_room_and_change_little(tmp_path, monkeypatch):
    path, tokens = random_llama(tmp_path / "m.gguf", Kind.F16), list(range(200))
    usual = graph_of(path)
    monkeypatch.setenv("WHERRY_KV_CACHE_TYPE", "q8_0")
    small = graph_of(path)
    assert small.cache_groups[0].page_bytes * 64 == usual.cache_groups[0].page_bytes * 34
    assert 0 < relative_error(cpu_outputs(small, tokens), cpu_outputs(usual, tokens)) < 0.02
    assert np.array_equal(cpu_outputs(small, tokens, 1), cpu_outputs(small, tokens, 77))


@pytest.mark.parametrize("window", [None, 300])
def test_many_threads_share_one_tokens_attention_and_change_no_bit(window, tmp_path):
    graph = graph_of(
        random_llama(tmp_path / "m.gguf", width=64, **{"attention.sliding_window": window})
    )
    tokens = np.random.default_rng(4).integers(0, 260, 900).tolist()
    wanted = cpu_outputs(graph, tokens, threads=1)
    backend = CpuBackend(graph, roomy_capacity(graph), threads=64)
    assert np.array_equal(all_outputs(backend, graph, tokens, 15), wanted)
    assert backend._lowered.inputs.queries[ops.Rows.TOKENS].splits.memory.bytes[0] == 4
    backend.close()


def test_given_positions_and_embeddings_replace_the_usual_ones(tmp_path):
    graph = graph_of(random_llama(tmp_path / "m.gguf", Kind.F32, 64))
    rows = np.random.default_rng(3).normal(size=(3, 64)).astype(np.float32)
    step = Step([Chunk([0, 0, 0], 0, [PageTable(0, [0])], 3, [900, 7, 7], rows)])
    results = []
    for backend in (ReferenceBackend(graph), CpuBackend(graph, roomy_capacity(graph))):
        backend.submit(step)
        results.append(backend.collect().copy())
        backend.close()
    assert relative_error(*results) < 1e-3 < relative_error(results[0], cpu_outputs(graph, [0] * 3))


@pytest.mark.parametrize(
    "chunk",
    [
        Chunk([260], 0, [PageTable(0, [0])]),
        Chunk([-1], 0, [PageTable(0, [0])]),
        Chunk([1], 16, [PageTable(0, [0])]),
        Chunk([1], 16, [PageTable(1, [0])]),
        Chunk([1], 0, [PageTable(0, [10**6])]),
        Chunk([1], 0, [PageTable(0, [0])], outputs=2),
        Chunk([1] * 129, 0, [PageTable(0, range(9))]),
    ],
)
def test_a_bad_index_never_reaches_a_kernel(chunk, tmp_path):
    graph = graph_of(random_llama(tmp_path / "m.gguf", width=64))
    backend = CpuBackend(graph, roomy_capacity(graph))
    with pytest.raises(ValueError, match="the step has"):
        backend.submit(Step([chunk]))
    backend.close()


def test_no_kernel_touches_a_guard_page(tmp_path):
    from support.checkpoints import converted, random_checkpoint

    for family in ("qwen35moe", "gpt-oss"):
        model_type, sizes = FAMILIES[family]
        random_checkpoint(folder := tmp_path / family, model_type, **sizes)
        converted(folder, folder / "model.gguf", "Q8_0")
    script = [sys.executable, "-m", "support.guarded", str(tmp_path)]
    tests = Path(__file__).parents[1]
    assert subprocess.run(script, cwd=tests).returncode == 0
    assert subprocess.run([*script, "overrun"], cwd=tests).returncode < 0


@each_isa
def test_kernels_call_no_library(isa, tmp_path):
    cpu_outputs(graph_of(random_llama(tmp_path / "m.gguf", Kind.Q4_K)), [1, 2], isa=isa)
    objects = [file.read_bytes() for file in settings.cache_folder().glob("kernels/[!.]*")]
    # An object file's table of strings names what it defines, and whatever it would call.
    assert len(objects) > 10 and all(b"kernel_" in code for code in objects)
    assert not any(re.search(rb"\0(mem(cpy|set|move)|__\w+)\0", code) for code in objects)


def test_kernels_are_cached_and_a_damaged_cache_is_rebuilt(tmp_path):
    path, cache = random_llama(tmp_path / "m.gguf", Kind.Q4_K), tmp_path / "cache"
    script = f"import wherry; wherry.load({str(path)!r}).close()"

    def load():
        subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | {"WHERRY_CACHE": str(cache)},
            check=True,
        )
        return {file: (file.stat().st_ino, file.read_bytes()) for file in cache.glob("*/*")}

    first = load()
    assert load() == first and len(first) > 10
    for file, (_, whole) in first.items():
        file.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    assert all(data == first[file][1] for file, (_, data) in load().items())


@pytest.mark.skipif("EXPECTED_ISA" not in os.environ, reason="only an emulator's is known")
def test_the_expected_instruction_set_is_chosen():
    assert next(iter(host_isas())) == os.environ["EXPECTED_ISA"]


def test_a_matrixs_own_scale_is_applied(tmp_path):
    file = open_gguf(random_llama(tmp_path / "m.gguf", Kind.NVFP4))
    table, quarter = file.weights["token_embd.weight"], floats(np.array([0.25]))

    def outputs(changes):
        weights = file.weights | {"output.weight": table} | changes
        return cpu_outputs(build_graph(replace(file, weights=weights)), [1, 2])

    scaled = outputs({"output.scale": quarter, "output.input_scale": quarter})
    assert np.array_equal(scaled, outputs({}) / 4)
    by_hand = outputs({"token_embd.weight": floats(table.floats() / 4)})
    assert np.array_equal(outputs({"token_embd.scale": quarter}), by_hand)
