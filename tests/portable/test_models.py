"""Whole models on an adapter, alone and beside the processor."""

import gc
import weakref
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

import wherry
from wherry.backends.devices import CPU, FreeMemory
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.gpu.fusion import left_to_the_cpu
from wherry.backends.loading import load_placed
from wherry.backends.placement import LoadOptions, Placement, place
from wherry.backends.reference import ReferenceBackend
from wherry.backends.wgpu.device import Device
from wherry.engine.sampler import log_softmax
from wherry.engine.scheduler import Scheduler
from wherry.engine.spec.draft_model import DraftModelProposer
from wherry.graph.stages import placed_layers
from wherry.protocol.step import Capacity, Chunk, PageTable, Step

from support.adapters import adapter, wgpu_backend, wgpu_outputs
from support.checkpoints import VOCABULARY, converted, random_checkpoint, transformers_logits
from support.draft_heads import check_drafts_against_transformers
from support.families import EMBEDDERS, FAMILIES
from support.ggufs import random_llama
from support.stepping import (
    agree,
    all_outputs,
    engine_config,
    graph_of,
    last_outputs,
    relative_error,
    roomy_capacity,
    router_margins,
)
from support.traffic import Follower, engine_on

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 134).tolist()


def built(family, folder, recipe=None, **changes):
    model_type, settings = FAMILIES[family]
    model = random_checkpoint(folder, model_type, **settings | changes)
    return model, graph_of(converted(folder, folder / "model.gguf", recipe))


def placed(graph):
    """On the adapter, but for the ops that it has no kernels for."""
    placement = Placement((adapter().id,) * len(placed_layers(graph)), roomy_capacity(graph), {})
    memory = FreeMemory(1 << 30, (adapter(),))
    if not left_to_the_cpu(graph):
        return wgpu_backend(graph)
    return load_placed(graph, placement, memory, engine_config(threads=1)).backend


def check_log_probabilities(found, wanted, graph):
    errors = np.array(
        [np.abs(log_softmax(a) - log_softmax(b)).max() for a, b in zip(found, wanted, strict=True)]
    )
    # Where two experts all but tie, rounding may choose the other.
    is_clear = router_margins(graph, TOKENS)[-len(errors) :] > 1e-3
    assert is_clear.mean() > 0.7 and errors[is_clear].max() < 0.03


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probabilities_against_transformers(family, tmp_path):
    """A prompt in two chunks, then a few tokens at once, and then one at a time."""
    model, graph = built(family, tmp_path)
    tables, rows = [PageTable(0, range(9))] * len(graph.cache_groups), []
    is_long = len(TOKENS) > (graph.long_after or len(TOKENS))
    with closing(placed(graph)) as backend:
        for start, end in pairwise((0, 100, 129, 132, 133, 134)):
            chunk = Chunk(TOKENS[start:end], start, tables, end - start, long_rope=is_long)
            backend.submit(Step([chunk]))
            rows += [row.whole() for row in backend.collect()]
        if len(graph.attending_rows) > 1:
            assert agree(last_outputs(backend, graph, TOKENS, 2), rows[-2:], 1e-3)
    check_log_probabilities(rows, transformers_logits(model, TOKENS), graph)


@pytest.mark.parametrize(
    ("family", "on_cpu", "experts_on_host"),
    [("qwen35", 2, 0), ("gemma3", 1, 0), ("gemma4, experts", 0, 3), ("gpt-oss", 1, 2)],
)
def test_a_split_with_the_processor(family, on_cpu, experts_on_host, tmp_path):
    (model, graph), gpu = built(family, tmp_path), adapter()
    devices = (CPU,) * on_cpu + (gpu.id,) * (len(placed_layers(graph)) - on_cpu)
    placement = Placement(devices, roomy_capacity(graph), {}, (), experts_on_host)
    loaded = load_placed(graph, placement, FreeMemory(1 << 30, (gpu,)), engine_config(threads=1))
    with closing(loaded):
        found = all_outputs(loaded.backend, graph, TOKENS, 66)
    check_log_probabilities(found, transformers_logits(model, TOKENS), graph)


@pytest.mark.parametrize("family", EMBEDDERS)
def test_an_embedder(family, tmp_path):
    model_type, settings, pooling = EMBEDDERS[family]
    random_checkpoint(tmp_path, model_type, head="", **settings)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(f'{{"pooling_mode_{pooling}": true}}')
    graph, ids = graph_of(converted(tmp_path, tmp_path / "model.gguf")), TOKENS[:120]
    with closing(placed(graph)) as backend:
        found, wanted = (all_outputs(b, graph, ids) for b in (backend, ReferenceBackend(graph)))
    assert agree(found, wanted, 2e-3)


@pytest.mark.parametrize("family", ["qwen35moe", "deepseek-v3"])
def test_a_draft_head(family, tmp_path):
    check_drafts_against_transformers(tmp_path, family, "wgpu")


def test_a_load_says_what_is_left_to_the_cpu(tmp_path):
    _, graph = built("granite4", tmp_path)
    memory, estimate = FreeMemory(1 << 32, (adapter(),)), MemoryEstimate.of(graph, engine_config())
    placement = place(estimate, memory, LoadOptions(), "model")
    assert placement.gpu_layers == 3 and 0 < placement.costs[CPU].cache_share <= 1
    assert placement.notes == ("the CPU runs its state spaces, for which the GPU has no kernels",)


@pytest.mark.downloads
def test_a_real_embedder_and_reranker_agree_with_the_cpu(minilm_gguf, ms_marco_folder, monkeypatch):
    texts, vectors, scores = ["Un café à Zürich, s'il vous plaît.", "Tea."], [], []
    for backend in ("cpu", "wgpu"):
        monkeypatch.setenv("WHERRY_BACKEND", backend)
        with wherry.load(minilm_gguf) as model:
            vectors.append(np.array(model.embed(texts)))
        with wherry.load(ms_marco_folder) as model:
            scores.append([ranked.relevance_score for ranked in model.rerank("coffee", texts)])
    assert ((vectors[0] * vectors[1]).sum(1) > 0.9999).all() and (vectors[0] != vectors[1]).any()
    assert np.allclose(*scores, atol=1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "gemma4, unified", "phi3"])
def test_a_dense_layers_decode_takes_at_most_ten_dispatches(family, tmp_path):
    """The context is long enough to be split. Values in a format of their own take one more."""
    counts = []
    for layers in (4, 6):
        kinds = {"layer_types": ["sliding_attention", "full_attention"] * (layers // 2)}
        changes = {"num_hidden_layers": layers, "max_position_embeddings": 1024}
        changes |= kinds if "gemma" in family else {}
        _, graph = built(family, tmp_path / str(layers), **changes)
        with closing(wgpu_backend(graph)) as backend:
            tables = [PageTable(0, range(60))] * len(graph.cache_groups)
            backend.submit(Step([Chunk([1], 900, tables, 1)], kernels=(kernels := {})))
        counts.append(sum(use.calls for use in kernels.values()))
    assert counts[1] - counts[0] <= 2 * (9 if "gemma" in family else 7)


def test_the_next_step_is_encoded_while_this_one_runs_and_little_is_read(tmp_path, monkeypatch):
    graph, calls = graph_of(random_llama(tmp_path / "m.gguf", Kind.F16, 32, (1, 1))), []
    capacity, sequence = Capacity(64, 4, 4, 64, 1 << 20), Follower(list(range(19)), 14)
    with closing(wgpu_backend(graph, capacity)) as backend:
        for name in ("encode", "submit", "collect", "read"):
            act = getattr(Device, name)
            monkeypatch.setattr(
                Device, name, lambda *a, n=name, act=act: calls.append(n) or act(*a)
            )
        engine = engine_on(backend, Scheduler.for_graph(graph, capacity))
        engine.scheduler.add(sequence)
        while engine.has_work:
            engine.step()
        # The test's own sequence asks for each whole row.
        assert calls == ["encode"] + ["submit", "encode", "collect", "read"] * 6
    wanted = all_outputs(ReferenceBackend(graph), graph, sequence.script)[13:]
    assert max(map(relative_error, sequence.outputs.values(), wanted)) < 1e-3


def test_a_draft_model_and_its_pages_after_a_failed_step(tmp_path):
    _, graph = built("qwen35", tmp_path)
    least = sum(group.most_pages(64, 32) * group.page_bytes for group in graph.cache_groups)
    capacity, script = Capacity(32, 8, 2, 64, 2 * least), list(range(20))
    while len(script) < 40:
        script.append(int(all_outputs(ReferenceBackend(graph), graph, script)[-1].argmax()))
    large, small = wgpu_backend(graph, capacity), wgpu_backend(graph, capacity)
    with closing(large), closing(small):
        drafter = DraftModelProposer(small, graph, capacity, 260, clock=lambda: 0)
        engine = engine_on(large, Scheduler.for_graph(graph, capacity), 100, proposers=[drafter])
        engine.scheduler.add(sequence := Follower(script, 20, drafts=4))
        while engine.has_work:
            engine.step()
        events = sequence.events()
        engine.discard_pages()
        for backend in (large, small):
            assert all(r.start == r.end for r in backend._context.arena.allocator._regions)
    assert events["accepted"] > 10 and not events["rejected"]


def test_a_close_frees_every_buffer_at_once(tmp_path, monkeypatch):
    made, empty = weakref.WeakSet(), Device.empty
    monkeypatch.setattr(Device, "empty", lambda *a: made.add(buffer := empty(*a)) or buffer)
    _, graph = built("qwen35moe", tmp_path)
    gc.disable()
    try:
        wgpu_outputs(graph, [1, 2, 3])
        assert not made
    finally:
        gc.enable()
