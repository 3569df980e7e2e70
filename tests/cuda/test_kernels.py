"""What only CUDA has: a real GPU's tiles, and the top logits."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from wherry.backends.cuda import tiles
from wherry.backends.reference import ReferenceBackend
from wherry.graph import ops
from wherry.protocol.step import Chunk, Step
from wherry.weights.formats import Q4_K, Q6_K
from wherry.weights.tensor import Weight
from wherry.weights.widen import widened

from support.ggufs import decoded, random_llama, random_rows
from support.gpus import H100, INTERPRETER, RTX_3060, backend_on, cuda_outputs, is_interpreted
from support.graphs import experts_graph, three_group_graph
from support.matmuls import FORMATS, floats, lookup_graph
from support.stepping import (
    agree,
    all_outputs,
    graph_of,
    graph_up_to,
    relative_error,
    roomy_capacity,
)


def random_matrix(format, rows, columns, seed=0):
    stored = random_rows(np.random.default_rng(seed), format.type_id, rows, columns)
    weight = Weight("matrix", format, (rows, columns), stored.tobytes())
    return widened(weight), decoded(stored, format.type_id)


def check_matmul(format, rows, columns, tokens, gpu):
    matrix, weights = random_matrix(format, rows, columns)
    random = np.random.default_rng(1)
    # Rows of very different sizes, up to beyond what a 16-bit float holds.
    x = random.normal(size=(tokens, columns)) * 2.0 ** random.integers(0, 17, (tokens, 1))
    bias = random.normal(size=rows)
    graph = lookup_graph(
        floats(x), lambda x: ops.Linear(ops.Tensor(rows), x, matrix, floats(bias), scale=0.5)
    )
    capacity = roomy_capacity(graph, step_tokens=512)
    found = cuda_outputs(graph, list(range(tokens)), 512, gpu=gpu, capacity=capacity)
    for row, wanted in zip(found, x @ weights.T * 0.5 + bias, strict=True):
        assert relative_error(row, wanted) < 2e-3


@pytest.mark.parametrize("gpu", [RTX_3060, H100], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("tokens", [1, 19, 70, 257])
def test_matmul_in_a_gpus_own_tiles(gpu, tokens):
    check_matmul(Q4_K if gpu is H100 else Q6_K, 70, 1280 if tokens == 1 else 256, tokens, gpu)


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
@pytest.mark.parametrize("most", tiles.MATMULS)
def test_every_format_in_a_gpus_own_tiles(format, most, monkeypatch):
    """Only a real GPU is quick enough for a matrix of a real size."""
    monkeypatch.setattr(tiles, "MATMULS", {1 << 31: tiles.MATMULS[most]})
    check_matmul(format, *(20, 256, 3) if is_interpreted() else (4096, 14336, min(most, 300)), H100)


@pytest.mark.parametrize("tokens", [1, 21])
def test_experts_in_a_gpus_own_tiles(tokens):
    graph, ids = experts_graph(tokens, 3, Q4_K), list(range(tokens))
    wanted = all_outputs(ReferenceBackend(graph), graph, ids)
    assert max(map(relative_error, cuda_outputs(graph, ids, gpu=RTX_3060), wanted)) < 3e-3


def test_a_recurrence_in_a_gpus_own_tiles():
    graph, ids = graph_up_to(three_group_graph(), ops.GatedDeltaNet), [1, 2, 3, 4]
    wanted = all_outputs(ReferenceBackend(graph), graph, ids)
    assert agree(cuda_outputs(graph, ids, 3, gpu=RTX_3060), wanted, 2e-3)


@pytest.mark.parametrize(("cache", "tolerance"), [("f16", 2e-3), ("q8_0", 6e-3)])
@pytest.mark.parametrize(("width", "window", "chunk"), [(80, None, 98), (256, 90, 99)])
def test_attention_in_a_gpus_own_tiles(width, window, chunk, cache, tolerance, tmp_path):
    """The last chunk is one token, whose keys are split among programs."""
    keys = {"attention.sliding_window": window}
    path = random_llama(tmp_path / "m.gguf", Kind.F16, width, (2, 1), **keys)
    graph = graph_up_to(graph_of(path, cache), ops.Attention)
    tokens = np.random.default_rng(2).integers(0, 260, chunk + 1).tolist()
    wanted = all_outputs(ReferenceBackend(graph), graph, tokens)
    assert agree(cuda_outputs(graph, tokens, chunk, gpu=RTX_3060), wanted, tolerance)


@pytest.mark.parametrize(("gpu", "width"), [(INTERPRETER, 9000), (INTERPRETER, 50), (H100, 2100)])
def test_the_top_logits_hold_all_that_is_above_their_floor(gpu, width):
    rows = np.random.default_rng(width).integers(-900, 900, (3 - bool(gpu.capability) * 2, width))
    rows = rows.astype(np.float32)
    # Too many of the best for one pile to give.
    rows[1:2, ::256] = 1000
    graph = lookup_graph(
        floats(rows), lambda x: ops.SelectRows(ops.Tensor(width, ops.Rows.OUTPUTS), x)
    )
    backend = backend_on(graph, gpu=gpu)
    backend.submit(Step([Chunk(range(len(rows)), 0, [], len(rows))]))
    for n, (row, found) in enumerate(zip(rows, backend.collect(), strict=True)):
        assert np.array_equal(found.whole(), row) and np.array_equal(found.scores, row[found.ids])
        assert (np.diff(found.ids) > 0).all()
        above = np.flatnonzero(row > found.floor)
        assert set(above) <= set(found.ids) and (len(above) >= 40 or n == 1)
    backend.close()
