"""Whole models, on one device and on several."""

import random
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

import wherry
from wherry.backends.cuda import backend as cuda_backend
from wherry.backends.cuda.arena import Arena
from wherry.backends.cuda.driver import is_interpreted
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.gpu.fusion import fuse
from wherry.backends.loading import load_graph
from wherry.backends.placement import HOST, FreeMemory, LoadOptions
from wherry.backends.reference import ReferenceBackend
from wherry.engine.cache.pool import PagePool
from wherry.engine.engine import Engine
from wherry.graph.ops import GatedDeltaNet
from wherry.graph.stages import Stage, layers_of
from wherry.protocol.step import (
    CacheGroup,
    Capacity,
    Chunk,
    CopyPage,
    FullHistory,
    PageTable,
    SlidingWindow,
    Step,
)

from support.checkpoints import VOCABULARY, converted, random_checkpoint, transformers_logits
from support.families import FAMILIES
from support.ggufs import random_llama
from support.gpus import GIB, RTX_3060, backend_on, cuda_outputs, gpu_for
from support.stepping import agree, all_outputs, graph_of, last_outputs, relative_error
from support.traffic import Follower, related_scripts, traffic

interpreted = pytest.mark.skipif(not is_interpreted(), reason="it describes the GPUs")
WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("model_type", "settings", "devices"),
    [
        ("llama", {"tie_word_embeddings": True, "mlp_bias": True}, (0,)),
        ("qwen3", {"head_dim": 32}, (HOST, 0, 0)),
        ("qwen2", WINDOWED, (0, HOST, 0)),
        pytest.param("llama", {}, (HOST, 1, 0), marks=interpreted),
    ],
)
def test_against_transformers(model_type, settings, devices, tmp_path):
    model = random_checkpoint(tmp_path, model_type, **settings)
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, 41).tolist()
    graph = graph_of(converted(tmp_path, tmp_path / "model.gguf"))
    found = cuda_outputs(graph, tokens, 40, devices=devices)
    assert max(map(relative_error, found, transformers_logits(model, tokens))) < 1e-2


@pytest.mark.parametrize(
    ("family", "experts_on_host"),
    [("qwen35moe", 0), ("gemma4", 0), ("gemma4, experts", 3), ("gpt-oss", 0), ("mistral3", 0)],
)
def test_newer_families_against_transformers(family, experts_on_host, tmp_path):
    model_type, settings = FAMILIES[family]
    changes = {
        "qwen35moe": {
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
        },
        "mistral3": {"num_hidden_layers": 1},
    }
    model = random_checkpoint(tmp_path, model_type, **settings | changes.get(family, {}))
    count = {"qwen35moe": 19, "mistral3": 140}.get(family, 46)
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, count).tolist()
    graph = graph_of(converted(tmp_path, tmp_path / "model.gguf"))
    devices = (0,) * len(layers_of(graph))
    found = cuda_outputs(graph, tokens, min(128, count - 2), devices=devices, left=experts_on_host)
    wanted = transformers_logits(model, tokens)
    assert agree(found, wanted, 5e-3, (graph, tokens)) and agree(found[-2:], wanted[-2:], 5e-3)
    if len(graph.attending_rows) > 1:
        with closing(backend_on(graph)) as backend:
            assert agree(last_outputs(backend, graph, tokens, 2), wanted[-2:], 5e-3)


def test_a_recurrent_state_is_kept_apart_from_its_drafts(tmp_path):
    model_type, settings = FAMILIES["qwen35"]
    random_checkpoint(tmp_path, model_type, **settings | {"linear_num_value_heads": 2})
    whole = graph_of(converted(tmp_path, tmp_path / "model.gguf"))
    end = next(n for n, op in enumerate(whole.ops) if isinstance(op, GatedDeltaNet))
    graph = replace(whole, ops=whole.ops[: end + 1], cache_groups=whole.cache_groups[:1])
    steps = [
        [
            Chunk([1, 2, 3], 0, [PageTable(0, [0, 1])], 3, drafts=2),
            Chunk([4], 0, [PageTable(0, [2])], 1),
        ],
        [Chunk([5], start, [PageTable(0, [page])], 1) for start, page in ((1, 0), (3, 1), (1, 2))],
    ]
    results = []
    for backend in (ReferenceBackend(graph), backend_on(graph, gpu=RTX_3060)):
        results.append(
            [backend.submit(Step(chunks)) or backend.collect().copy() for chunks in steps]
        )
        backend.close()
    assert max(map(relative_error, *map(np.concatenate, results))) < 3e-3


@pytest.mark.downloads
def test_an_embedder(minilm_gguf, monkeypatch):
    texts = ["Un café à Zürich, s'il vous plaît."]
    vectors = []
    for backend in ("cpu", "cuda"):
        monkeypatch.setenv("WHERRY_BACKEND", backend)
        with wherry.load(minilm_gguf) as model:
            vectors += model.embed(texts)
    assert np.dot(*vectors) > 0.9999 and vectors[0] != vectors[1]


def test_a_layer_takes_seven_fused_ops(tmp_path):
    random_checkpoint(tmp_path, "qwen3", head_dim=32)
    graph = graph_of(converted(tmp_path, tmp_path / "model.gguf"))
    # Besides: the embedding, two picks of the output rows, the last norm and the head.
    assert len(fuse(Stage(0, graph.ops))) == 3 * 7 + 5


@pytest.mark.parametrize("devices", [(0,), (HOST, 0)])
def test_traffic_through_the_engine(devices, tmp_path):
    keys = {"attention.sliding_window": 20, "attention.sliding_window_pattern": [False, True]}
    graph = graph_of(random_llama(tmp_path / "m.gguf", Kind.F16, 32, (1, 1), **keys))
    least = sum(g.most_pages(70, 64) * g.page_bytes for g in graph.cache_groups)
    capacity = Capacity(64, 4, 4, 70, least)
    backend = backend_on(graph, devices, capacity)
    engine, chance = Engine.for_graph(backend, graph, capacity), random.Random(3)
    sequences = traffic(engine, chance, related_scripts(chance, 5, 70), longest_reply=2)
    backend.close()
    assert any(sequence.cached_tokens for sequence in sequences)
    for sequence in sequences:
        wanted = all_outputs(ReferenceBackend(graph), graph, sequence.script)
        for length, row in sequence.outputs.items():
            assert relative_error(row, wanted[length - 1]) < 5e-3


def test_decoding_is_foreseen_and_replays_one_recording(tmp_path, monkeypatch):
    graph = graph_of(random_llama(tmp_path / "m.gguf", Kind.F16, 32, (1, 1)))
    capacity = Capacity(64, 4, 4, 64, 1 << 20)
    backend, made, begun = backend_on(graph, capacity=capacity), [], []
    record, begin = backend._device.capture, backend.begin
    monkeypatch.setattr(backend._device, "capture", lambda all: made.append(all) or record(all))
    monkeypatch.setattr(backend, "begin", lambda batch: begun.append(batch) or begin(batch))
    engine, sequence = Engine.for_graph(backend, graph, capacity), Follower(list(range(19)), 14)
    engine.scheduler.add(sequence)
    while engine.has_work:
        engine.step()
    backend.close()
    assert len(made) == len(begun) == 1
    wanted = all_outputs(ReferenceBackend(graph), graph, sequence.script)[13:]
    assert max(map(relative_error, sequence.outputs.values(), wanted)) < 5e-3


def test_pages_keep_their_contents_as_two_groups_trade_their_memory():
    groups = [CacheGroup(FullHistory(), 2000), CacheGroup(SlidingWindow(9), 1200)]
    capacity, chance = Capacity(1, 1, 1, 1, 30_000), random.Random(0)
    arena = Arena(groups, [1024, 256], capacity, torch.device("cpu"))
    pool, held, moves = PagePool(groups, capacity.cache_bytes), {}, 0
    for turn in range(3000):
        group = int(chance.random() < (0.1, 0.9)[turn // 100 % 2])
        if groups[group].page_bytes > pool.available_bytes:
            for page in chance.sample(list(held), 3):
                pool.release(page)
                del held[page]
            continue
        page, mark = pool.take(group), chance.randrange(127)
        source = next((other for other in held if other.group == group), None)
        copies = [CopyPage(group, source.number, page.number)] if source and turn % 3 else []
        moves += len(pool.edits)
        for edit in pool.edits + copies:
            arena.apply(edit)
        pool.edits.clear()
        if not copies:
            arena.page(group, page.number).fill_(mark)
        held[page] = held[source] if copies else mark
        page = chance.choice(list(held))
        assert (arena.page(page.group, page.number) == held[page]).all()
    assert moves > 100


def test_a_gpu_that_runs_out_at_load_gets_a_smaller_share(tmp_path, monkeypatch):
    graph, lowering = graph_of(random_llama(tmp_path / "m.gguf", width=64)), cuda_backend.Lowering

    def lower_one_layer_at_most(graph, stages, *rest):
        if stages[0].ops == graph.ops:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")
        return lowering(graph, stages, *rest)

    monkeypatch.setattr(cuda_backend, "Lowering", lower_one_layer_at_most)
    estimate = MemoryEstimate.of(graph, 4)
    large = tuple(layer._replace(on_gpu={n: GIB // 4}) for n, layer in enumerate(estimate.layers))
    estimate = MemoryEstimate(large, *list(vars(estimate).values())[1:])
    backend, placement, _ = load_graph(
        graph, estimate, FreeMemory(8 * GIB, (gpu_for(),)), LoadOptions(), "m", 1
    )
    assert placement.devices == (HOST, 0)
    assert "ran out of memory at load" in placement.notes[0] and "1 of the 2" in placement.notes[1]
    wanted = all_outputs(ReferenceBackend(graph), graph, [5, 6])
    assert relative_error(all_outputs(backend, graph, [5, 6]), wanted) < 0.05
    backend.close()


@interpreted
def test_a_pytorch_without_cuda_leaves_the_model_on_the_cpu(tmp_path, monkeypatch):
    graph = graph_of(random_llama(tmp_path / "m.gguf", width=64))
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(torch, "cuda", SimpleNamespace(is_available=lambda: False))
    asked = (
        graph,
        MemoryEstimate.of(graph, 4),
        FreeMemory(8 * GIB, (RTX_3060,)),
        LoadOptions(),
        "m",
        1,
    )
    monkeypatch.delenv("WHERRY_BACKEND")
    backend, placement, _ = load_graph(*asked)
    backend.close()
    assert placement.devices == (HOST, HOST) and "install a build of PyTorch" in placement.notes[0]
    monkeypatch.setenv("WHERRY_BACKEND", "cuda")
    with pytest.raises(wherry.WherryError, match="WHERRY_BACKEND is cuda, but PyTorch"):
        load_graph(*asked)
