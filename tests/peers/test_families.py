"""The GGUF conventions of each family, proved by engines that share no code with ours."""

import json
import string
import subprocess

import gguf
import numpy as np
import pytest

from support.checkpoints import VOCABULARY, converted, random_checkpoint, transformers_logits
from support.families import FAMILIES, GPT_OSS, YARN
from support.server import Server
from support.shared import PEERS
from support.stepping import agree, cpu_outputs, graph_of

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY - 4, 150).tolist()
TEXT = "".join(string.ascii_letters[token % 52] for token in TOKENS)
# What llama.cpp takes for granted.
AS_PUBLISHED = {
    "gpt-oss": GPT_OSS | {"rope_parameters": YARN},
    "gemma3": {"query_pre_attn_scalar": 32},
    # It scores groups by their best two experts, and knows one model without a query latent.
    "deepseek-v2": {"topk_method": "greedy", "q_lora_rank": 64},
    "phi3": {"sliding_window": None},
    "phi3, long rope": {"original_max_position_embeddings": 100},
}
FOR_LLAMA_CPP = [
    *("qwen3moe", "qwen35", "qwen35moe", "gemma3", "gemma3, seeing", "gemma4", "gemma4, experts"),
    *("gpt-oss", "mistral3", "phi3", "phi3, long rope"),
    *("mixtral", "smollm3", "gemma2", "olmo3", "granite", "granite, experts", "granite4"),
    *("granite4, experts", "nemotron-h", "nemotron-h, experts", "lfm2", "lfm2, experts"),
    *("qwen3next", "deepseek-v2", "deepseek-v3", "glm-4.7-flash"),
]


@pytest.mark.parametrize("family", FOR_LLAMA_CPP)
def test_llama_cpp_gives_the_same_logits_on_our_file(family, tmp_path):
    model_type, settings = FAMILIES[family]
    random_checkpoint(tmp_path, model_type, **settings | AS_PUBLISHED.get(family, {}))
    path, out = converted(tmp_path, tmp_path / "model.gguf"), tmp_path / "results.gguf"
    flags = ["-m", path, "-p", TEXT, "-o", out, "-c", "512", "-t", "1", "-fa", "off", "-fit", "off"]
    command = [PEERS / "tools/bin/llama-results", *flags]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    tokens, logits = (tensor.data.ravel() for tensor in gguf.GGUFReader(out).tensors)
    graph, tokens = graph_of(path), tokens.tolist()
    assert len(tokens) > 140
    wanted = logits.reshape(len(tokens), -1)
    assert agree(cpu_outputs(graph, tokens, 50), wanted, 1e-2, (graph, tokens))


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("ollama"), [str(PEERS / "ollama/bin/ollama")]) as running:
        yield running


def imported_by(ollama, folder):
    files = {p.name: ollama.upload(p) for p in folder.iterdir() if p.is_file()}
    ollama.ok("/api/create", model="imported", files=files, stream=False)
    return ollama.blob_of("imported")


def as_on_the_hub(folder, family):
    """Ollama's importer reads the keys that published configs have."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    rope = text.get("rope_parameters", {})
    text |= {"rope_theta": rope.get("rope_theta", 1e6)}
    if family.startswith("qwen35"):
        text |= {"full_attention_interval": 4}
        config = {"text_config": text, "vision_config": {}} if text is config else config
        name = "Qwen3_5Moe" if "moe" in family else "Qwen3_5"
        config["architectures"] = [f"{name}ForConditionalGeneration"]
    if family.startswith("gemma4"):
        text |= {key: value for key, value in FAMILIES[family][1].items() if "global" in key}
        config = {"text_config": text, "architectures": ["Gemma4ForConditionalGeneration"]}
    if family == "gpt-oss":
        text |= {"experts_per_token": 3, "initial_context_length": 128, "rope_scaling": rope}
    if family == "olmo3":
        text |= {"rope_theta": 5e5, "rope_scaling": YARN | {"attention_factor": 1.1386}}
    if family == "deepseek-v3":
        text |= {"rope_scaling": rope | {"type": "yarn"}, "scoring_func": "sigmoid"}
    if family.startswith("nemotron"):
        pattern = FAMILIES[family][1]["hybrid_override_pattern"]
        text |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        del text["layers_block_type"], text["time_step_limit"]
        unused = "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"
        text |= {} if "E" in pattern else dict.fromkeys(unused, 0)
    if family == "gemma3":
        text["rope_local_base_freq"] = 1e4
    (folder / "config.json").write_text(json.dumps(config))


def with_hub_tensors(folder, family, model):
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    if family.startswith("gemma4") or family == "qwen35moe":
        tensors = {n.replace("model.", "model.language_model.", 1): t for n, t in tensors.items()}
    if family == "gpt-oss":
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        for name in [name for name in tensors if name.endswith("_proj") and ".experts." in name]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            model.state_dict()[name].copy_(values)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    "family",
    [
        "qwen35",
        "qwen35moe",
        "gemma3",
        "gemma4",
        "gemma4, experts",
        "gpt-oss",
        "mistral3",
        "phi3",
        "gemma2",
        "olmo3",
        "nemotron-h",
        "nemotron-h, experts",
        "lfm2",
        "lfm2, experts",
        "qwen3next",
        "deepseek-v3",
        "glm-4.7-flash",
    ],
)
def test_we_give_transformers_logits_on_the_file_that_ollama_wrote(family, ollama, tmp_path):
    model_type, settings = FAMILIES[family]
    # It writes neither this scale nor a router's groups.
    changes = {
        "gemma3": {"query_pre_attn_scalar": 32},
        "deepseek-v3": {"n_group": 1, "topk_group": 1},
    }
    model = random_checkpoint(tmp_path, model_type, **settings | changes.get(family, {}))
    as_on_the_hub(tmp_path, family)
    with_hub_tensors(tmp_path, family, model)
    graph = graph_of(imported_by(ollama, tmp_path))
    found = cpu_outputs(graph, TOKENS)
    # It stores 16-bit floats, and MXFP4 experts get activations in bytes.
    assert agree(found[:, :VOCABULARY], transformers_logits(model, TOKENS), 4e-2, (graph, TOKENS))
