"""Every kernel beside the reference: on a GPU if there is one, and else in the interpreter."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from wherry.backends.reference import ReferenceBackend
from wherry.graph import ops
from wherry.graph.graph import Graph
from wherry.protocol.step import Chunk, PageTable, Step
from wherry.weights.formats import Q4_K, Q6_K
from wherry.weights.tensor import Weight
from wherry.weights.widen import widened

from support.ggufs import decoded, random_llama, random_rows
from support.gpus import H100, INTERPRETER, RTX_3060, backend_on, cuda_outputs
from support.matmuls import FORMATS, floats, lookup_graph
from support.stepping import all_outputs, graph_of, relative_error

each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)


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
    found = cuda_outputs(graph, list(range(tokens)), gpu=gpu)
    for row, wanted in zip(found, x @ weights.T * 0.5 + bias, strict=True):
        assert relative_error(row, wanted) < 2e-3


@each_format
def test_matmul(format):
    check_matmul(
        format, 45, 768 if format.block > 64 else max(70, 5 * format.block), 3, INTERPRETER
    )


@pytest.mark.parametrize("GPU", [RTX_3060, H100], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("tokens", [1, 19, 70])
def test_matmul_in_a_gpus_own_tiles(gpu, tokens):
    check_matmul(Q4_K if gpu is H100 else Q6_K, 70, 1280 if tokens == 1 else 256, tokens, gpu)


@each_format
def test_lookup_gives_what_the_gguf_package_decodes(format):
    table, wanted = random_matrix(format, 9, 256)
    assert relative_error(cuda_outputs(lookup_graph(table), [8, 0, 3]), wanted[[8, 0, 3]]) < 1e-3


@pytest.mark.parametrize("kind", get_args(ops.ActivationKind))
def test_activations_over_their_whole_range(kind):
    x = np.concatenate([np.linspace(-20, 20, 1095), [-200, -88, 0, 88, 200]]).astype(np.float16)
    graph = lookup_graph(floats(x[None]), lambda x: ops.Activation(ops.Tensor(1100), x, kind, x))
    wanted = all_outputs(ReferenceBackend(graph), graph, [0])
    np.testing.assert_allclose(cuda_outputs(graph, [0]), wanted, rtol=1e-5, atol=3e-5)


@pytest.mark.parametrize(("GPU", "tokens"), [(RTX_3060, 1), (RTX_3060, 21), (INTERPRETER, 128)])
def test_experts(gpu, tokens):
    random, routing = np.random.default_rng(tokens), ops.Routing(12, 9 if tokens > 99 else 3, False)
    matrix = replace(random_matrix(Q4_K, 12 * 32, 256)[0], shape=(12, 32, 256))
    x, scores = random.normal(size=(tokens, 256)), random.normal(size=(tokens, 12))
    # One that no token wants, and one that all do.
    scores[:, 4], scores[:, 7] = -9, 9
    bias, gains = floats(random.normal(size=(12, 32))), floats(random.normal(size=12))
    given = [
        ops.Embed(ops.Tensor(len(part.T)), floats(part.astype(np.float16))) for part in (x, scores)
    ]
    spread = ops.MoeDispatch(
        ops.Tensor(256, ops.Rows.EXPERT_TOKENS), given[0].out, given[1].out, routing
    )
    picks = ops.Tensor(32, ops.Rows.EXPERT_TOKENS)
    product = ops.Linear(picks, spread.out, matrix, bias, routing=routing, expert_scales=gains)
    graph = Graph(
        (*given, spread, product, ops.MoeCombine(ops.Tensor(32), picks, routing)), 1024, ()
    )
    wanted = all_outputs(ReferenceBackend(graph), graph, list(range(tokens)))
    assert (
        max(map(relative_error, cuda_outputs(graph, list(range(tokens)), gpu=gpu), wanted)) < 3e-3
    )


def attention_graph(tmp_path, width, heads, window):
    keys = {"attention.sliding_window": window}
    whole = graph_of(random_llama(tmp_path / "m.gguf", Kind.F16, width, heads, **keys))
    end = next(n for n, op in enumerate(whole.ops) if isinstance(op, ops.Attention))
    return Graph(whole.ops[: end + 1], whole.context_length, whole.cache_groups)


@pytest.mark.parametrize(("cache", "tolerance"), [("f16", 2e-3), ("q8_0", 6e-3)])
@pytest.mark.parametrize(
    ("GPU", "width", "heads", "window", "chunk"),
    [
        (INTERPRETER, 96, (3, 3), None, 128),
        (INTERPRETER, 168, (28, 4), 70, 77),
        (RTX_3060, 80, (2, 1), None, 98),
        (RTX_3060, 256, (2, 1), 90, 99),
    ],
)
def test_attention(gpu, width, heads, window, chunk, cache, tolerance, tmp_path, monkeypatch):
    """The last chunks are short. On the GPU, their keys are split among programs."""
    monkeypatch.setenv("WHERRY_KV_CACHE_TYPE", cache)
    graph = attention_graph(tmp_path, width, heads, window)
    tokens = (
        np.random.default_rng(2).integers(0, 260, chunk + 1 if gpu.capability else 300).tolist()
    )
    wanted = all_outputs(ReferenceBackend(graph), graph, tokens)
    found = cuda_outputs(graph, tokens, chunk, gpu=gpu)
    assert max(map(relative_error, found, wanted)) < 3 * tolerance
    assert relative_error(found, wanted) < tolerance


def test_given_positions_and_embeddings_replace_the_usual_ones(tmp_path):
    graph = attention_graph(tmp_path, 64, (2, 1), None)
    rows = np.random.default_rng(3).normal(size=(3, 64)).astype(np.float32)
    step = Step([Chunk([0, 0, 0], 0, [PageTable(0, [0])], 3, [1000, 7, 7], rows)])
    results = []
    for backend in (ReferenceBackend(graph), backend_on(graph)):
        backend.submit(step)
        results.append(backend.collect().copy())
        backend.close()
    assert (
        relative_error(*results) < 2e-3 < relative_error(results[0], cuda_outputs(graph, [0] * 3))
    )


@pytest.mark.parametrize(("GPU", "width"), [(INTERPRETER, 9000), (INTERPRETER, 50), (H100, 2100)])
def test_a_shortlist_holds_all_that_is_above_its_floor(gpu, width):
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
