"""What only wgpu has: its tiles, its optional features, and its limits."""

import random
from contextlib import closing

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from wherry.backends.devices import DeviceError
from wherry.backends.reference import ReferenceBackend
from wherry.backends.speed import matmuls_graph
from wherry.backends.wgpu import survey
from wherry.backends.wgpu.backend import WgpuBackend
from wherry.backends.wgpu.device import Device
from wherry.backends.wgpu.kernels.shader import Features
from wherry.backends.wgpu.packing import packing_for
from wherry.backends.wgpu.roofline import measure_roofline
from wherry.backends.wgpu.self_check import cases_for, passes
from wherry.backends.wgpu.tiles import Choices, MatvecTile, PromptTile, Tiles, candidates
from wherry.engine.scheduler import Scheduler
from wherry.graph import ops
from wherry.protocol.step import Capacity, Chunk, PageTable, Step
from wherry.weights.formats import F16, Q8_0, RUNNABLE

from support.adapters import adapter, wgpu_backend, wgpu_outputs
from support.ggufs import random_llama
from support.graphs import experts_graph, three_group_graph
from support.matmuls import MatmulCase, floats, lookup_graph
from support.stepping import agree, all_outputs, graph_of, graph_up_to, relative_error
from support.traffic import engine_on, related_scripts, traffic

CANDIDATES = [
    pytest.param(Tiles(**{path: tile}), tokens, id=str(tile))
    for path, tokens, tiles in zip(
        Tiles._fields, (1, 7, 87), candidates(Features(True, True), 1 << 15), strict=True
    )
    for tile in tiles
]


def reference_outputs(graph, tokens):
    return all_outputs(ReferenceBackend(graph), graph, tokens)


@pytest.mark.parametrize("format", RUNNABLE, ids=lambda format: format.name)
def test_a_format_keeps_its_size(format):
    assert 1 <= packing_for(format).size(64, 4096) / (64 * format.row_bytes(4096)) <= 1.04


@pytest.mark.parametrize(("tiles", "tokens"), CANDIDATES)
def test_every_tile_that_may_be_chosen(tiles, tokens, tmp_path):
    """With rows of one slab and of many, and with biases, gating and a residual."""
    if not all(Device(adapter()).features):
        pytest.skip("the adapter lacks subgroups or 16-bit floats")
    for columns in (64, 2240):
        case = MatmulCase(None, Q8_0, 141, columns)
        found = wgpu_outputs(case.graph, case.tokens * 3, tokens, tiles=tiles)
        case.check(found[-len(case.tokens) :], 1e-3 if tiles.prompt.f16 else 1e-6)
    whole = graph_of(random_llama(tmp_path / "m.gguf", width=64, heads=(2, 2)))
    ids = list(range(tokens + 1))
    assert agree(wgpu_outputs(whole, ids, tokens, tiles=tiles), reference_outputs(whole, ids), 6e-3)


@pytest.mark.parametrize(("tokens", "used"), [(1, 3), (9, 3), (128, 9)])
def test_experts_in_shards_and_in_the_largest_tile(tokens, used):
    graph, ids = experts_graph(tokens, used, F16), list(range(tokens))
    capacity, tiles = Capacity(tokens, tokens, 1, 128, 0), Tiles(prompt=PromptTile(8, 8))
    limit = max(tokens * used * 1024, 5 * 64 * 512)
    found = wgpu_outputs(graph, ids, capacity=capacity, tiles=tiles, binding_bytes=limit, groups=5)
    assert max(map(relative_error, found, reference_outputs(graph, ids))) < 1e-4


@pytest.mark.parametrize("chunk", [1, 5, 40])
def test_a_model_is_split_at_small_limits_and_needs_no_optional_feature(chunk, tmp_path):
    graph, ids = graph_of(random_llama(tmp_path / "m.gguf", Kind.F32)), list(range(219, 260))
    capacity = Capacity(40, 40, 1, 64, 80 * graph.cache_groups[0].page_bytes)
    limits = {"binding_bytes": 250_000, "groups": 3, "workgroup_bytes": 16384}
    with closing(wgpu_backend(graph, capacity, features=Features(), **limits)) as backend:
        assert backend._context.arena.segments.number > 3
        assert all(len(m.shards) > 1 for m in backend._context.uploader._matrices.values())
        assert agree(all_outputs(backend, graph, ids, chunk), reference_outputs(graph, ids), 1e-3)


def test_a_tensor_beyond_the_limit_is_refused(tmp_path):
    with pytest.raises(DeviceError, match="binds at most 200 KB"):
        wgpu_backend(graph_of(random_llama(tmp_path / "m.gguf")), binding_bytes=200_000)


def test_a_cache_of_three_groups_grows_and_shrinks_over_several_buffers():
    graph, chance, segments = three_group_graph(), random.Random(3), set()
    least = sum(group.most_pages(70, 16) * group.page_bytes for group in graph.cache_groups)
    capacity = Capacity(16, 8, 4, 70, least, 4 * least)
    with closing(wgpu_backend(graph, capacity)) as backend:
        block, begin = backend._context.arena._block, backend.begin
        # It divides no page's size, so that pages lie across the buffers' ends.
        block.segment_units, block.buffers = least // 256 | 1, []
        assert block.reallocate(backend._context.arena.allocator.units)
        backend.begin = lambda batch: segments.add(len(block.buffers)) or begin(batch)
        engine = engine_on(backend, Scheduler.for_graph(graph, capacity), 100)
        scripts, budgets = related_scripts(chance, 12, 70), [least, 3 * least]
        sequences = traffic(engine, chance, scripts, longest_reply=12, budgets=budgets)
        assert not backend.resize_cache(40 * least)
    assert len(segments) > 1 and any(sequence.cached_tokens for sequence in sequences)
    assert any(sequence.events()["accepted"] for sequence in sequences)
    for sequence in sequences:
        wanted = reference_outputs(graph, sequence.script)
        for length, row in sequence.outputs.items():
            assert relative_error(row, wanted[length - 1]) < 5e-3


@pytest.mark.parametrize(("width", "heads"), [(128, (1, 1)), (1024, (2, 1))])
def test_attention_over_a_long_context_in_many_parts(width, heads, tmp_path, monkeypatch):
    monkeypatch.setattr("wherry.backends.wgpu.lower.attention._MOST_MULTIPLY_ADDS", 1)
    graph = graph_up_to(
        graph_of(random_llama(tmp_path / "m.gguf", Kind.F16, width, heads)), ops.Attention
    )
    count = 600 if width < 200 else 70
    ids, rows = np.random.default_rng(2).integers(0, 260, count + 4).tolist(), []
    with closing(wgpu_backend(graph)) as backend:
        all_outputs(backend, graph, ids[:count])
        tables = [PageTable(0, [*reversed(range(count // 16 + 1))])]
        for start, end in ((count, count + 3), (count + 3, count + 4)):
            backend.submit(Step([Chunk(ids[start:end], start, tables, end - start)]))
            rows += [*backend.collect()]
    assert agree(rows, reference_outputs(graph, ids)[count:], 1e-3)


@pytest.mark.parametrize("width", [9000, 50])
def test_the_top_logits_hold_all_that_is_above_their_floor(width):
    rows = np.random.default_rng(width).integers(-900, 900, (5, width)).astype(np.float32)
    # Too many of the best for one pile to give.
    rows[1, ::256], rows[3], rows[4, 7] = 1000, -np.abs(rows[3]) - 1, np.nan
    graph = lookup_graph(
        floats(rows), lambda x: ops.SelectRows(ops.Tensor(width, ops.Rows.OUTPUTS), x)
    )
    with closing(wgpu_backend(graph)) as backend:
        backend.submit(Step([Chunk(range(5), 0, [], 5)]))
        *sound, damaged = backend.collect()
        for n, (row, found) in enumerate(zip(rows, sound, strict=False)):
            assert np.array_equal(found.whole(), row) and np.array_equal(
                found.scores, row[found.ids]
            )
            assert (np.diff(found.ids) > 0).all()
            above = np.flatnonzero(row > found.floor)
            assert set(above) <= set(found.ids) and (len(above) >= 40 or n == 1)
    assert damaged.ids[damaged.scores == np.inf].tolist() == [7]


def test_the_self_check_passes_and_notices_a_wrong_kernel(tmp_path, monkeypatch):
    def opener(graph, capacity):
        return WgpuBackend.whole(adapter(), Choices(), graph, capacity)

    graphs = three_group_graph(), experts_graph(4, 3, F16)
    cases = cases_for(op for graph in graphs for op in graph.ops)
    assert len(cases) == 6 and all(passes(make(), opener) for make in cases.values())
    bind = Device.bind

    def without_the_last_row(device, dispatch):
        x, *rest = dispatch.grid
        return bind(device, dispatch._replace(grid=(x - (x == 1 and bool(dispatch.ops)), *rest)))

    monkeypatch.setattr(Device, "bind", without_the_last_row)
    assert not any(passes(make(), opener) for make in cases.values())


def test_the_fastest_tile_that_is_right_is_chosen(monkeypatch):
    slow, fast, wrong = (MatvecTile(1, lanes, 4) for lanes in (64, 128, 256))
    monkeypatch.setattr(
        survey, "candidates", lambda *_: [[slow, fast, wrong], [Tiles().batch], [Tiles().prompt]]
    )
    monkeypatch.setattr(survey, "step_seconds", lambda b, _: 1 / b._context.tiles.token.lanes)
    monkeypatch.setattr("wherry.backends.speed.Q4_K", Q8_0)
    run_step = survey.run_step
    monkeypatch.setattr(
        survey, "run_step", lambda b, n: run_step(b, n) * (1 + (b._context.tiles.token == wrong))
    )
    assert survey.fastest_tiles(adapter(), Features(), matmuls_graph(256, 2)) == Tiles(fast)


def test_the_roofline_is_measured():
    assert all(1e6 < rate < 1e15 for rate in measure_roofline(Device(adapter())))
