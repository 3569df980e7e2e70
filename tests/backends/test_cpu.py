"""What only the processor's kernels promise."""

import os
import random
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

import wherry
from wherry.backends.cpu.processor import host_isas
from wherry.backends.cpu.tuning import Choices
from wherry.graph import ops
from wherry.models import build_graph
from wherry.protocol.step import Chunk, PageTable, Step
from wherry.weights.gguf_file import open_gguf

from support.families import FAMILIES
from support.ggufs import random_llama
from support.matmuls import FORMATS, floats
from support.stepping import (
    all_outputs,
    cpu_backend,
    cpu_outputs,
    engine_config,
    graph_of,
    relative_error,
    roomy_capacity,
)

each_isa = pytest.mark.parametrize("isa", host_isas().values(), ids=host_isas())


def test_every_format_that_the_gguf_package_decodes_is_among_ours():
    known = {kind.name for kind in gguf.quants._type_traits}
    assert len(known) > 20 and known <= {format.name for format in FORMATS}


def test_keys_and_values_in_bytes_take_half_the_room_and_change_little(tmp_path):
    path, tokens = random_llama(tmp_path / "m.gguf", Kind.F16), list(range(200))
    usual = graph_of(path)
    small = graph_of(path, "q8_0")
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
    backend = cpu_backend(graph, roomy_capacity(graph), threads=64)
    assert np.array_equal(all_outputs(backend, graph, tokens, 15), wanted)
    assert backend._lowered.inputs.queries[ops.Rows.TOKENS].splits.memory.bytes[0] == 4
    backend.close()


def test_any_number_of_threads_may_come_and_go_between_steps(tmp_path):
    graph = graph_of(random_llama(tmp_path / "m.gguf", Kind.Q8_0, 1056, (3, 3)))
    wanted, chance = cpu_outputs(graph, tokens := list(range(200)), threads=1), random.Random(5)
    backend = cpu_backend(graph, roomy_capacity(graph), threads=19)
    start, tables = 0, [PageTable(0, range(13))]
    while part := tokens[start : start + chance.choice([1, 1, 2, 9])]:
        backend.choose(Choices(chance.randint(1, 19), chance.randint(1, 19)))
        backend.submit(Step([Chunk(part, start, tables, len(part))]))
        assert np.array_equal(backend.collect(), wanted[start : start + len(part)])
        start += len(part)
    backend.close()


@pytest.mark.posix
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
@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")
def test_kernels_call_no_library(isa, tmp_path):
    cpu_outputs(graph_of(random_llama(tmp_path / "m.gguf", Kind.Q4_K)), [1, 2], isa=isa)
    objects = [file.read_bytes() for file in engine_config().cache_folder.glob("kernels/[!.]*")]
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


def test_an_edit_of_a_kernels_source_takes_effect(tmp_path):
    shutil.copytree(Path(wherry.__file__).parent, tmp_path / "wherry")
    script = (
        "import numpy as np; from support.matmuls import *; from support.stepping import *\n"
        "add = lambda x: ops.Add(ops.Tensor(32), x, x)\n"
        "print(cpu_outputs(lookup_graph(floats(np.full((1, 32), 3.0)), add), [0])[0, 0])"
    )
    paths = os.pathsep.join(map(str, (tmp_path, Path(__file__).parents[1])))
    env = os.environ | {"PYTHONPATH": paths, "WHERRY_CACHE": str(tmp_path / "cache")}

    def result():
        return float(subprocess.check_output([sys.executable, "-c", script], env=env))

    assert result() == 6
    source = tmp_path / "wherry/backends/cpu/kernels/rows.py"
    source.write_text(source.read_text().replace(") + right.load", ") * right.load"))
    assert result() == 9
