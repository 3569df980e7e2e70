"""Every op on every driver and instruction set, beside the reference or the gguf package."""

import random
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import get_args

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from wherry.backends.adapters import packed
from wherry.backends.cpu.kernels.matmul.job import Tuning
from wherry.backends.cpu.processor import host_isas
from wherry.backends.reference import ReferenceBackend
from wherry.backends.synthetic import Chain
from wherry.engine.scheduler import Scheduler
from wherry.errors import WherryError
from wherry.graph import ops
from wherry.graph.adapters import LowRank
from wherry.protocol.step import Adapter, Capacity, Chunk, PageTable, SlidingWindow, Step, whole_row
from wherry.weights.formats import F16, Q4_K
from wherry.weights.tensor import Weight

from support.adapters import wgpu_backend
from support.ggufs import decoded, random_llama, random_rows
from support.gpus import backend_on
from support.graphs import experts_graph, three_group_graph
from support.matmuls import FORMATS, MatmulCase, floats, lookup_graph, runnable
from support.stepping import (
    agree,
    all_outputs,
    cpu_backend,
    cpu_outputs,
    graph_from,
    graph_of,
    graph_up_to,
    relative_error,
    roomy_capacity,
)
from support.traffic import engine_on, related_scripts, traffic

each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)


@dataclass
class Target:
    """A driver, and for the processor an instruction set. CUDA's matmuls read 16-bit floats."""

    driver: str
    isa: object = None

    @property
    def is_cuda(self):
        return self.driver == "cuda"

    def open(self, graph, capacity=None):
        capacity = capacity or roomy_capacity(graph)
        if self.isa:
            return closing(cpu_backend(graph, capacity, isa=self.isa))
        return closing((backend_on if self.is_cuda else wgpu_backend)(graph, capacity=capacity))

    def outputs(self, graph, tokens, chunk_size=128):
        with self.open(graph) as backend:
            return all_outputs(backend, graph, tokens, chunk_size)


_CUDA = [pytest.mark.cuda, pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")]


@pytest.fixture(
    params=[
        *(
            pytest.param(("cpu", isa), id=name, marks=pytest.mark.cpu)
            for name, isa in host_isas().items()
        ),
        pytest.param(("cuda",), id="cuda", marks=_CUDA),
        pytest.param(("wgpu",), id="wgpu", marks=pytest.mark.wgpu),
    ]
)
def target(request):
    return Target(*request.param)


def reference_outputs(graph, tokens):
    return all_outputs(ReferenceBackend(graph), graph, tokens)


def run_steps(backend, steps):
    rows = (row for s in steps for row in backend.submit(Step(s)) or backend.collect())
    return np.array([whole_row(row).copy() for row in rows])


@each_format
def test_matmul_of_activations_that_bytes_can_hold(target, format):
    if not target.isa:
        case = MatmulCase(None, format, 45, 768)
        for size in (128,) if target.is_cuda else (1, 3, 128):
            case.check(
                target.outputs(case.graph, case.tokens, size), 1e-3 if target.is_cuda else 1e-5
            )
        return
    case = MatmulCase(target.isa, format)
    case.check(together := target.outputs(case.graph, case.tokens))
    for size in (1, 2, 3, 4, 5, 6, 7, 13):
        assert np.array_equal(target.outputs(case.graph, case.tokens, size), together)
    for size, tuning in (
        (1, Tuning(pairs_panels=1, prefetch_bytes=0)),
        (7, Tuning(packed_tiles=0, unpacked_bytes=1)),
        (29, Tuning(unit_tokens=2, unpacked_bytes=1 << 20)),
    ):
        found = cpu_outputs(case.graph, case.tokens, size, isa=target.isa, threads=1, tuning=tuning)
        assert np.array_equal(found, together)


@each_format
def test_embed_gives_what_the_gguf_package_decodes(target, format):
    stored = random_rows(np.random.default_rng(1), format.type_id, 9, 512)
    graph = lookup_graph(runnable(Weight("table", format, (9, 512), stored.tobytes())))
    wanted = decoded(stored, format.type_id)[[8, 0, 3]]
    assert relative_error(target.outputs(graph, [8, 0, 3]), wanted) < (
        1e-3 if target.is_cuda else 1e-6
    )


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("kind", get_args(ops.ActivationKind))
def test_activations_over_their_whole_range(target, kind, is_gated):
    x = np.concatenate([np.linspace(-20, 20, 1095), [-200, -88, 0, 88, 200]]).astype(np.float16)
    # CUDA keeps a table in 16-bit floats, with one scale for a row.
    x = x if target.is_cuda else np.concatenate([x, [-1e12, 1e12]])
    graph = lookup_graph(
        floats(x[None]),
        lambda x: ops.Activation(ops.Tensor(x.width), x, kind, x if is_gated else None),
    )
    found, least = target.outputs(graph, [0]), 3e-5 if is_gated or not target.isa else 2e-6
    np.testing.assert_allclose(found, reference_outputs(graph, [0]), rtol=1e-5, atol=least)


@pytest.mark.parametrize(("tokens", "used"), [(1, 3), (128, 9)])
def test_experts(target, tokens, used):
    graph = experts_graph(tokens, used, F16 if target.isa else Q4_K)
    found, wanted = (run(graph, list(range(tokens))) for run in (target.outputs, reference_outputs))
    assert max(map(relative_error, found, wanted)) < 3e-3


@pytest.mark.parametrize(
    ("width", "heads", "window"),
    [(96, (3, 3), None), (160, (4, 1), None), (256, (2, 1), 70), (168, (28, 4), 300)],
)
@pytest.mark.parametrize(("cache", "tolerance"), [("f16", 1e-3), ("q8_0", 4e-3)])
def test_attention(target, width, heads, window, cache, tolerance, tmp_path):
    """Triton's interpreter is too slow for the whole model."""
    keys = {"attention.sliding_window": window}
    graph = graph_of(random_llama(tmp_path / "m.gguf", Kind.F16, width, heads, **keys), cache)
    tokens = np.random.default_rng(2).integers(0, 260, 320 if target.is_cuda else 600).tolist()
    if target.is_cuda:
        graph, tolerance = graph_up_to(graph, ops.Attention), tolerance + 2e-3
    assert agree(target.outputs(graph, tokens, 77), reference_outputs(graph, tokens), tolerance)


def test_given_positions_and_embeddings_replace_the_usual_ones_unscaled(target, tmp_path):
    start = graph_up_to(graph_of(random_llama(tmp_path / "m.gguf", Kind.F16, 64)), ops.Attention)
    scaled = graph_from([replace(start.ops[0], scale=0.01), *start.ops[1:]], start.cache_groups)
    rows = np.random.default_rng(3).normal(size=(3, 64)).astype(np.float32)
    steps = [[Chunk([0, 0, 0], 0, [PageTable(0, [0])], 3, [900, 7, 7], [(0, rows)])]]
    wanted = run_steps(ReferenceBackend(start), steps)
    with target.open(scaled) as backend:
        assert relative_error(run_steps(backend, steps), wanted) < 2e-3
    usual = target.outputs(scaled, [5, 6, 7])
    assert relative_error(usual, reference_outputs(scaled, [5, 6, 7])) < 3e-3
    assert relative_error(usual, reference_outputs(start, [5, 6, 7])) > 3e-3


@pytest.mark.parametrize("blocks", ops.Blocks)
def test_blocks_grids_clamps_and_several_inputs(target, blocks):
    chain, chance, window = Chain(), np.random.default_rng(4), SlidingWindow(50)
    x, extra = chain.rows(64), chain.rows(32)
    rope_config = ops.RopeConfig(tuple(0.8**n for n in range(16)), False, axes=(0, 1, 2, 2) * 4)
    q, k = (chain.add(ops.Rope, t.width, t, 32, rope_config) for t in (x, extra))
    values = chain.add(ops.Clamp, 32, extra, -0.5, 1.0)
    cache = ops.KeyValueCache("cache", 1, 32, window)
    chain.add(ops.Attention, 64, q, k, values, cache, 0.2, blocks=blocks)
    graph = replace(chain.graph(), inputs={"embeddings": x, "extra": extra}, longest_block=60)
    given, tables = chance.normal(size=(60, 96)).astype(np.float32), [PageTable(0, range(9))]
    first = Chunk([1] * 70, 0, tables, 70, None, [(3, given[:4]), (9, given)])
    first = replace(first, grid=chance.integers(0, 99, (2, 70)).tolist())
    steps = [
        [replace(first, blocks=[range(3, 7), range(7, 8), range(9, 69)])],
        [
            Chunk([2] * 9, 70, tables, 9, blocks=[range(60, 75)]),
            Chunk([3], 0, [PageTable(0, [9])], 1),
        ],
    ]
    with target.open(graph) as backend:
        assert agree(run_steps(backend, steps), run_steps(ReferenceBackend(graph), steps), 2e-3)


def random_adapter(graph, rank, every):
    chance = np.random.default_rng(rank)

    def change(op):
        shapes = (rank, op.x.width), (op.out.width, rank)
        return LowRank(*(floats(chance.normal(0, 0.1, shape)) for shape in shapes), 0.5)

    linears = [(n, op) for n, op in enumerate(graph.ops) if isinstance(op, ops.Linear)]
    return Adapter(str(rank), packed(graph, {n: change(op) for n, op in linears[::every]}), None)


def test_each_chunk_of_a_step_has_its_own_adapter(target, tmp_path):
    graph = graph_of(random_llama(tmp_path / "m.gguf", Kind.F16, 160, (4, 1)))
    first, second, third = (random_adapter(graph, *each) for each in ((5, 1), (150, 2), (16, 3)))

    def chunks(start, *own):
        tables = ([PageTable(0, [2 * n, 2 * n + 1])] for n in range(3))
        return [
            Chunk([7 + n] * count, start, table, 1, adapter=adapter)
            for (count, adapter), (n, table) in zip(own, enumerate(tables), strict=False)
        ]

    early = [chunks(0, (19, first), (2, None), (5, second)), chunks(2, (1, first), (1, None))]
    late = [chunks(0, (3, third), (1, second))]
    with target.open(graph) as backend:
        hold = getattr(backend, "hold_adapters", lambda _: True)
        assert hold([first, second])
        found = [run_steps(backend, early)]
        assert hold([second, third])
        found.append(run_steps(backend, late))
    wanted = run_steps(ReferenceBackend(graph), early + late)
    assert agree(np.concatenate(found), wanted, 4e-3)
    plain = run_steps(ReferenceBackend(graph), [[replace(c, adapter=None) for c in late[0]]])
    assert min(map(relative_error, plain, wanted[-2:])) > 0.03


def test_a_recurrent_state_is_kept_apart_from_its_draft_tokens(target):
    graph = graph_up_to(three_group_graph(), ops.GatedDeltaNet)
    steps = [
        [
            Chunk([1, 2, 3], 0, [PageTable(0, [0, 1])], 3, drafts=2),
            Chunk([4], 0, [PageTable(0, [2])], 1),
        ],
        [Chunk([5], start, [PageTable(0, [page])], 1) for start, page in ((1, 0), (3, 1), (1, 2))],
    ]
    with target.open(graph) as backend:
        found = run_steps(backend, steps)
    assert agree(found, run_steps(ReferenceBackend(graph), steps), 2e-3)


def test_three_cache_groups_share_one_budget_under_traffic(target):
    graph = three_group_graph()
    assert len(graph.cache_groups) == 3
    least = sum(group.most_pages(70, 64) * group.page_bytes for group in graph.cache_groups)
    capacity, chance = Capacity(64, 8, 4, 70, int(1.5 * least)), random.Random(3)
    with target.open(graph, capacity) as backend:
        engine = engine_on(backend, Scheduler.for_graph(graph, capacity), 100)
        scripts = related_scripts(chance, 5, 70) + [list(range(n)) for n in (60, 41, 40)]
        sequences = traffic(engine, chance, scripts, longest_reply=2)
    assert any(sequence.cached_tokens for sequence in sequences)
    for sequence in sequences:
        wanted = reference_outputs(graph, sequence.script)
        for length, row in sequence.outputs.items():
            assert relative_error(row, wanted[length - 1]) < 5e-3


@dataclass(frozen=True)
class Novelty(ops.BaseOp):
    x: ops.Tensor


def test_an_unknown_op_is_an_error(target):
    graph = lookup_graph(floats(np.ones((2, 32))), lambda x: Novelty(ops.Tensor(32), x))
    for run in (target.outputs, reference_outputs):
        with pytest.raises(WherryError, match="back end cannot run the op Novelty"):
            run(graph, [0])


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
def test_a_bad_index_never_reaches_a_kernel(target, chunk, tmp_path):
    graph = graph_up_to(graph_of(random_llama(tmp_path / "m.gguf", width=64)), ops.Attention)
    with target.open(graph) as backend, pytest.raises(ValueError, match="the step has"):
        backend.submit(Step([chunk]))
