"""Whole models, on one device and on several."""

import importlib
import random
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from gguf import GGMLQuantizationType as Kind

import wherry
from wherry.backends.cuda import backend as cuda_backend
from wherry.backends.cuda.device import compile_together
from wherry.backends.devices import CPU, FreeMemory
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.gpu.fusion import fuse
from wherry.backends.loading import load_graph
from wherry.backends.placement import LoadOptions
from wherry.backends.reference import ReferenceBackend
from wherry.engine.scheduler import Scheduler
from wherry.graph.stages import Stage
from wherry.protocol.cache_budget import CacheGrant
from wherry.protocol.step import (
    Capacity,
)

from support.checkpoints import VOCABULARY, converted, random_checkpoint, transformers_logits
from support.draft_heads import check_drafts_against_transformers
from support.families import FAMILIES
from support.ggufs import random_llama
from support.gpus import (
    GIB,
    GPU,
    RTX_3060,
    SECOND_GPU,
    backend_on,
    cuda_outputs,
    gpu_for,
    is_interpreted,
)
from support.stepping import (
    agree,
    all_outputs,
    engine_config,
    graph_of,
    last_outputs,
    relative_error,
)
from support.traffic import Follower, engine_on, related_scripts, traffic

interpreted = pytest.mark.skipif(not is_interpreted(), reason="it describes the GPUs")
WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("model_type", "settings", "devices"),
    [
        ("llama", {"tie_word_embeddings": True, "mlp_bias": True}, None),
        ("qwen3", {"head_dim": 32}, (CPU, GPU, GPU)),
        ("qwen2", WINDOWED, (GPU, CPU, GPU)),
        pytest.param("llama", {}, (CPU, SECOND_GPU, GPU), marks=interpreted),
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
    [
        ("qwen35moe", 0),
        ("gemma4", 0),
        ("gemma4, experts", 3),
        ("gpt-oss", 0),
        ("mistral3", 0),
        ("gemma2", 0),
        ("lfm2, experts", 0),
        ("nemotron-h, experts", 0),
        ("qwen3next", 0),
        ("glm-4.7-flash", 0),
    ],
)
def test_newer_families_against_transformers(family, experts_on_host, tmp_path):
    model_type, settings = FAMILIES[family]
    short = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    changes = {
        **dict.fromkeys(("qwen35moe", "qwen3next"), short),
        **{name: {"num_hidden_layers": 2} for name in ("gemma2", "glm-4.7-flash")},
        "mistral3": {"num_hidden_layers": 1},
    }
    model = random_checkpoint(tmp_path, model_type, **settings | changes.get(family, {}))
    count = {"qwen35moe": 19, "qwen3next": 9, "mistral3": 140}.get(family, 46)
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, count).tolist()
    graph = graph_of(converted(tmp_path, tmp_path / "model.gguf"))
    found = cuda_outputs(graph, tokens, min(128, count - 2), left=experts_on_host)
    wanted = transformers_logits(model, tokens)
    assert agree(found, wanted, 5e-3, (graph, tokens)) and agree(found[-2:], wanted[-2:], 5e-3)
    if len(graph.attending_rows) > 1:
        with closing(backend_on(graph)) as backend:
            assert agree(last_outputs(backend, graph, tokens, 2), wanted[-2:], 5e-3)


def test_a_draft_head(tmp_path):
    check_drafts_against_transformers(tmp_path, "qwen35moe", "cuda", length=5)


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
    assert len(fuse(Stage(GPU, graph.ops))) == 3 * 7 + 5


@pytest.mark.parametrize("devices", [None, (CPU, GPU)])
def test_traffic_through_the_engine(devices, tmp_path):
    keys = {"attention.sliding_window": 20, "attention.sliding_window_pattern": [False, True]}
    graph = graph_of(random_llama(tmp_path / "m.gguf", Kind.F16, 32, (1, 1), **keys))
    least = sum(g.most_pages(70, 64) * g.page_bytes for g in graph.cache_groups)
    capacity = Capacity(64, 4, 4, 70, least, 3 * least)
    backend = backend_on(graph, devices, capacity)
    engine, chance = engine_on(backend, Scheduler.for_graph(graph, capacity)), random.Random(3)
    scripts, budgets = related_scripts(chance, 5, 70), [least // 2, least, 3 * least]
    sequences = traffic(engine, chance, scripts, longest_reply=2, budgets=budgets)
    backend.close()
    assert any(sequence.cached_tokens for sequence in sequences)
    for sequence in sequences:
        wanted = all_outputs(ReferenceBackend(graph), graph, sequence.script)
        for length, row in sequence.outputs.items():
            assert relative_error(row, wanted[length - 1]) < 5e-3


@pytest.mark.parametrize("room", ["for both", "for one", "for the old one"])
def test_a_cache_that_is_resized_keeps_its_pages_and_its_answers(room, tmp_path, monkeypatch):
    graph = graph_of(random_llama(tmp_path / "m.gguf", Kind.F16, 32, (1, 1)))
    page = graph.cache_groups[0].page_bytes
    capacity = Capacity(64, 4, 4, 64, 4 * page, 40 * page)
    backend, sequence = backend_on(graph, capacity=capacity), Follower(list(range(26)), 20)
    engine, arena = engine_on(backend, Scheduler.for_graph(graph, capacity)), backend._lowered.arena
    storage, try_size = arena._storage, arena._try_size
    most = {"for both": 99, "for one": 40, "for the old one": 4}[room] * page
    monkeypatch.setattr(
        arena, "_try_size", lambda n: (not n or n + len(storage) <= most) and try_size(n)
    )
    engine.scheduler.add(sequence)
    for _ in range(3):
        engine.step()
    engine.resize_cache(CacheGrant(40 * page, 40 * page))
    size = (4 if room == "for the old one" else 40) * page
    assert len(storage) == engine.scheduler.cache.pool.budget == size and not backend._captures
    while engine.has_work:
        engine.step()
    engine.resize_cache(CacheGrant(page, page))
    assert len(storage) == page and not sequence.preemptions
    backend.close()
    wanted = all_outputs(ReferenceBackend(graph), graph, sequence.script)[19:]
    assert max(map(relative_error, sequence.outputs.values(), wanted)) < 5e-3


def test_decoding_is_prepared_ahead_and_replays_one_capture(tmp_path, monkeypatch):
    graph = graph_of(random_llama(tmp_path / "m.gguf", Kind.F16, 32, (1, 1)))
    capacity = Capacity(64, 4, 4, 64, 1 << 20)
    backend, made, begun = backend_on(graph, capacity=capacity), [], []
    record, begin = backend._device.capture, backend.begin
    monkeypatch.setattr(backend._device, "capture", lambda all: made.append(all) or record(all))
    monkeypatch.setattr(backend, "begin", lambda batch: begun.append(batch) or begin(batch))
    engine, sequence = (
        engine_on(backend, Scheduler.for_graph(graph, capacity)),
        Follower(list(range(19)), 14),
    )
    engine.scheduler.add(sequence)
    while engine.has_work:
        engine.step()
    backend.close()
    assert len(made) == len(begun) == 1
    wanted = all_outputs(ReferenceBackend(graph), graph, sequence.script)[13:]
    assert max(map(relative_error, sequence.outputs.values(), wanted)) < 5e-3


def test_a_gpu_that_runs_out_at_load_gets_a_smaller_share(tmp_path, monkeypatch):
    graph, lowering = (
        graph_of(random_llama(tmp_path / "m.gguf", width=64)),
        cuda_backend.LoweringContext,
    )

    def lower_one_layer_at_most(graph, stages, *rest):
        if stages[0].ops == graph.ops:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")
        return lowering(graph, stages, *rest)

    monkeypatch.setattr(cuda_backend, "LoweringContext", lower_one_layer_at_most)
    estimate = MemoryEstimate.of(graph, engine_config(max_sequences=4))
    large = tuple(
        layer._replace(weights=layer.weights | {"cuda": {n: GIB // 4}})
        for n, layer in enumerate(estimate.layers)
    )
    estimate = replace(estimate, layers=large)
    backend, placement, *_ = load_graph(
        graph, estimate, FreeMemory(8 * GIB, (gpu_for(),)), LoadOptions(), "m", engine_config()
    )
    assert placement.devices == (CPU, GPU)
    assert "ran out of memory at load" in placement.notes[0] and "1 of the 2" in placement.notes[1]
    wanted = all_outputs(ReferenceBackend(graph), graph, [5, 6])
    assert relative_error(all_outputs(backend, graph, [5, 6]), wanted) < 0.05
    backend.close()


@interpreted
def test_a_pytorch_without_cuda_leaves_the_model_on_the_cpu(tmp_path, monkeypatch):
    graph = graph_of(random_llama(tmp_path / "m.gguf", width=64))
    monkeypatch.setattr(torch, "cuda", SimpleNamespace(is_available=lambda: False))
    asked = (
        graph,
        MemoryEstimate.of(graph, engine_config(max_sequences=4)),
        FreeMemory(8 * GIB, (RTX_3060,)),
        LoadOptions(),
        "m",
    )
    backend, placement, *_ = load_graph(
        *asked, engine_config(triton_interprets=False, backend=None)
    )
    backend.close()
    assert placement.devices == (CPU, CPU) and "install a build of PyTorch" in placement.notes[0]
    with pytest.raises(wherry.WherryError, match="WHERRY_BACKEND is cuda, but PyTorch"):
        load_graph(*asked, engine_config(triton_interprets=False, backend="cuda"))


def test_a_runtime_error_at_load_leaves_the_model_on_the_cpu(tmp_path, monkeypatch):
    def no_image(*_):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging, consider")

    graph, config = (
        graph_of(random_llama(tmp_path / "m.gguf", width=64)),
        engine_config(backend=None),
    )
    monkeypatch.setattr(cuda_backend, "LoweringContext", no_image)
    memory = FreeMemory(8 * GIB, (gpu_for(),))
    loaded = load_graph(graph, MemoryEstimate.of(graph, config), memory, LoadOptions(), "m", config)
    loaded.close()
    assert not loaded.placement.gpu_layers and "no kernel image" in loaded.placement.notes[0]


def test_a_lost_context_is_told_from_a_step_that_merely_failed(tmp_path, monkeypatch):
    def illegal(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    graph, config = graph_of(random_llama(tmp_path / "m.gguf", width=64)), engine_config()
    memory = FreeMemory(8 * GIB, (gpu_for(),))
    loaded = load_graph(graph, MemoryEstimate.of(graph, config), memory, LoadOptions(), "m", config)
    with closing(loaded), monkeypatch.context() as patch:
        assert loaded.loss() is None
        patch.setattr(loaded.backend._device, "mark", illegal)
        assert "was lost (CUDA error: an illegal" in str(loaded.loss())


def test_a_compile_error_does_not_spoil_later_loads():
    def wrong():
        raise ValueError("it does not compile")

    def failing_later():
        triton.runtime._async_compile.active_mode.get().submit("key", wrong, lambda _: None)

    with pytest.raises(ValueError, match="does not compile"):
        compile_together([SimpleNamespace(compile=failing_later)])
    compile_together([])


@interpreted
@pytest.mark.parametrize(
    "command",
    [
        "gpu_benchmark tiny --prompt-tokens 8 --tokens 1 --parallel --rounds 1",
        "cuda_tiles tiny --tokens 1 --rivals 1 --rounds 1",
    ],
)
def test_the_tools_for_a_real_gpu_run(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WHERRY_BACKEND", "cuda")
    monkeypatch.setattr(sys, "argv", [*command.split(), "--layers", "1", "--folder", str(tmp_path)])
    importlib.import_module(sys.argv[0]).main()
    assert "failed" not in (printed := capsys.readouterr().out) and "tokens" in printed
