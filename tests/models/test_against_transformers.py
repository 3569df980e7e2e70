import numpy as np
import pytest
import torch
import transformers

import wherry
from wherry.backends.reference import ReferenceBackend
from wherry.text.tokenizer import Tokenizer
from wherry.weights.gguf_file import open_gguf

from support.checkpoints import VOCABULARY, converted, random_checkpoint, transformers_logits
from support.stepping import all_outputs, cpu_outputs, graph_of, relative_error

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama, tied, with biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama 3.1": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "llama, linear rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "mistral, windowed": ("mistral", {"sliding_window": 37}),
    "qwen2": ("qwen2", {}),
    "qwen2, partly windowed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3, yarn, in shards": (
        "qwen3",
        {"head_dim": 32, "rope_parameters": YARN, "shard_size": "200KB"},
    ),
}
PROSE = (
    "The ferryman kept two boats at the foot of the stairs, and in 1851 he charged 3½ pence. "
    "“Naïve travellers,” he'd say, paid twice.\n\n    def cross(river):\n\treturn 東京 🦊"
)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_model(family, tmp_path):
    model_type, settings = FAMILIES[family]
    model = random_checkpoint(tmp_path, model_type, **settings)
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, 300).tolist()
    wanted = transformers_logits(model, tokens)
    graph = graph_of(converted(tmp_path, tmp_path / "model.gguf"))
    assert relative_error(all_outputs(ReferenceBackend(graph), graph, tokens), wanted) < 3e-3
    assert relative_error(cpu_outputs(graph, tokens), wanted) < 3e-3


def test_smollm(smol_folder, smol_gguf, tmp_path):
    tokens = transformers.AutoTokenizer.from_pretrained(smol_folder).encode(PROSE)
    assert Tokenizer(open_gguf(smol_gguf).metadata).encode(PROSE) == tokens
    model = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    wanted = transformers_logits(model, tokens)
    own_precision = converted(smol_folder, tmp_path / "smol.gguf")
    assert open_gguf(own_precision).weights["token_embd.weight"].format.name == "BF16"
    assert np.abs(cpu_outputs(graph_of(own_precision), tokens) - wanted).max() < 0.05
    quantized = cpu_outputs(graph_of(smol_gguf), tokens)
    ours, theirs = (torch.tensor(logits).log_softmax(-1) for logits in (quantized, wanted))
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < 0.01


def test_minilm(minilm_folder, minilm_gguf):
    texts = ["Un café à Zürich, s'il vous plaît.", "CAFE", "importance", PROSE, "word " * 400]
    tokenizer = transformers.AutoTokenizer.from_pretrained(minilm_folder)
    reference = transformers.AutoModel.from_pretrained(minilm_folder)
    with wherry.load(minilm_gguf) as model:
        vectors = model.embed(texts)
        assert model.embed(texts[1:2]) == vectors[1:2] == model.embed(["café"])
    for text, vector in zip(texts, vectors, strict=True):
        with torch.no_grad():
            wanted = reference(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        assert np.dot(vector, wanted.numpy()) / wanted.norm() > 0.9999
