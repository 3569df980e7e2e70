import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer

import wherry
from wherry.backends.reference import ReferenceBackend
from wherry.engine.scheduler import Scheduler
from wherry.graph.ops import Attention, Rows
from wherry.text import tokenizer as our
from wherry.weights.gguf_file import open_gguf

from support.checkpoints import VOCABULARY, converted, random_checkpoint, transformers_logits
from support.families import EMBEDDERS, FAMILIES
from support.stepping import (
    agree,
    all_outputs,
    cpu_backend,
    cpu_outputs,
    graph_of,
    last_outputs,
    relative_error,
    roomy_capacity,
    router_margins,
)
from support.traffic import Follower, engine_on

PROSE = (
    "The ferryman kept two boats at the foot of the stairs, and in 1851 he charged 3½ pence. "
    "“Naïve travellers,” he'd say, paid twice.\n\n    def cross(river):\n\treturn 東京 🦊"
)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_model(family, tmp_path, monkeypatch):
    model_type, settings = FAMILIES[family]
    model = random_checkpoint(tmp_path, model_type, **settings)
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, 300).tolist()
    wanted = transformers_logits(model, tokens)
    graph = graph_of(converted(tmp_path, tmp_path / "model.gguf"))
    # With keys and values left as they are, only the last bits may differ.
    monkeypatch.setattr("wherry.backends.reference._as_stored", lambda values, _: values)
    exact = all_outputs(ReferenceBackend(graph), graph, tokens)
    assert max(map(relative_error, exact, wanted)) < 1e-4
    assert agree(cpu_outputs(graph, tokens), wanted, 3e-3, (graph, tokens))


def test_layers_that_share_keys_run_only_for_the_outputs(tmp_path):
    model_type, settings = FAMILIES["gemma4"]
    model, tokens = random_checkpoint(tmp_path, model_type, **settings), list(range(70))
    graph = graph_of(converted(tmp_path, tmp_path / "model.gguf"))
    assert [op.out.rows for op in graph.ops if isinstance(op, Attention)][2:] == [Rows.OUTPUTS] * 2
    for backend in (ReferenceBackend(graph), cpu_backend(graph, roomy_capacity(graph))):
        assert agree(
            last_outputs(backend, graph, tokens, 2), transformers_logits(model, tokens)[-2:], 3e-3
        )
        backend.close()


@pytest.mark.parametrize("family", EMBEDDERS)
def test_random_embedder(family, tmp_path):
    model_type, settings, pooling = EMBEDDERS[family]
    model = random_checkpoint(tmp_path, model_type, head="", **settings)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(f'{{"pooling_mode_{pooling}": true}}')
    text = " ".join(PROSE.split()) * 2
    tokens = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    with torch.no_grad():
        rows = model(torch.tensor([tokens])).last_hidden_state[0]
    wanted = {"lasttoken": rows[-1], "cls_token": rows[0]}.get(pooling, rows.mean(0))
    for n, shape in enumerate([(128, 96), (64, 128)] if family == "gemma-embedding" else [], 2):
        (tmp_path / f"{n}_Dense").mkdir()
        save_file(
            {"linear.weight": (dense := torch.randn(shape))},
            tmp_path / f"{n}_Dense/model.safetensors",
        )
        wanted = dense @ wanted
    with wherry.load(tmp_path) as ours:
        vector, _ = ours.embed([text, "another"])
    assert relative_error(np.array(vector), (wanted / wanted.norm()).numpy()) < 2e-3


def test_phi3_changes_its_rotation_as_a_reply_passes_the_original_context(tmp_path):
    model_type, settings = FAMILIES["phi3, long rope"]
    model = random_checkpoint(
        tmp_path, model_type, **settings | {"original_max_position_embeddings": 40}
    )
    graph, script = graph_of(converted(tmp_path, tmp_path / "model.gguf")), [7, 8, 9, 10] * 12
    backend, capacity = cpu_backend(graph, roomy_capacity(graph)), roomy_capacity(graph)
    engine = engine_on(backend, Scheduler.for_graph(graph, capacity))
    for start in (34, 44, 36):
        engine.scheduler.add(sequence := Follower(script, start, drafts=9))
        while engine.has_work:
            engine.step()
        for length, row in sequence.outputs.items():
            assert relative_error(row, transformers_logits(model, script[:length])[-1]) < 3e-3
    backend.close()


def test_smollm(smol_folder, smol_gguf, tmp_path):
    tokens = transformers.AutoTokenizer.from_pretrained(smol_folder).encode(PROSE)
    assert our.Tokenizer(open_gguf(smol_gguf).metadata).encode(PROSE) == tokens
    model = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    wanted = transformers_logits(model, tokens)
    own_precision = converted(smol_folder, tmp_path / "smol.gguf")
    assert open_gguf(own_precision).weights["token_embd.weight"].format.name == "BF16"
    assert np.abs(cpu_outputs(graph_of(own_precision), tokens) - wanted).max() < 0.05
    quantized = cpu_outputs(graph_of(smol_gguf), tokens)
    ours, theirs = (torch.tensor(logits).log_softmax(-1) for logits in (quantized, wanted))
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < 0.01


def test_minilm(minilm_folder, minilm_gguf):
    texts = ["Un café à Zürich, s'il vous plaît.", "CAFE", "importance", PROSE, "word " * 250]
    tokenizer = transformers.AutoTokenizer.from_pretrained(minilm_folder)
    reference = transformers.AutoModel.from_pretrained(minilm_folder)
    with wherry.load(minilm_gguf) as model:
        vectors = model.embed(texts)
        assert model.embed(texts[1:2]) == vectors[1:2] == model.embed(["café"])
    for text, vector in zip(texts, vectors, strict=True):
        with torch.no_grad():
            wanted = reference(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        assert np.dot(vector, wanted.numpy()) / wanted.norm() > 0.9999


def test_agreement_excuses_no_row_but_for_a_near_tie(tmp_path):
    model_type, settings = FAMILIES["qwen3moe"]
    random_checkpoint(tmp_path, model_type, **settings)
    graph, tokens = graph_of(converted(tmp_path, tmp_path / "model.gguf")), list(range(250))
    wanted, margins = cpu_outputs(graph, tokens), router_margins(graph, tokens)
    for row, is_excused in ((margins.argmin(), True), (margins.argmax(), False)):
        found = wanted.copy()
        found[row] *= 1.1
        assert agree(found, wanted, 3e-3, (graph, tokens)) == is_excused
        assert not agree(found, wanted, 3e-3)
