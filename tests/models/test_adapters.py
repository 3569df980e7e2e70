import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import wherry
from wherry.config import StoreConfig
from wherry.errors import ModelFileError
from wherry.store.store import Store

from support.checkpoints import random_checkpoint
from support.families import FAMILIES
from support.loras import GREEDY, distance, random_lora, stored

TEXT = "The ferryman kept two boats at the foot of the stairs."
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
CASES = {
    "every linear layer": ("llama", {}),
    "rsLoRA of an odd rank": ("llama", {"r": 37, "use_rslora": True, "lora_alpha": 3}),
    "chosen layers": (
        "qwen2",
        {"target_modules": ["v_proj", "k_proj"], "layers_to_transform": [1]},
    ),
    "patterns": ("qwen3", {"rank_pattern": {"q_proj": 1}, "alpha_pattern": {r"1\.mlp\..*": 40}}),
    "both ends": ("llama", {"target_modules": ["embed_tokens", "lm_head"], "spread": 0.1}),
    "a tied head": ("llama, tied, with biases", {"target_modules": ["lm_head", "up_proj"]}),
    "scaled embeddings": ("gemma3", {"target_modules": ["embed_tokens", *ATTENTION]}),
    "fused matrices": ("phi3", {}),
    "reordered heads": ("qwen35", {"exclude_modules": r".*visual.*"}),
    "beside experts": ("qwen3moe", {"target_modules": ATTENTION}),
    "inputs for each layer": ("gemma4", {}),
    "inside a model that sees": ("mistral3", {"exclude_modules": r".*(vision|projector).*"}),
}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("WHERRY_MODELS", str(tmp_path / "models"))
    return Store(StoreConfig.from_env())


def base_of(family, folder, **changes):
    model_type, settings = FAMILIES[family]
    model = random_checkpoint(folder, model_type, **settings | changes)
    return model, Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids


def answer(name):
    with wherry.load(name) as ours:
        return ours.generate(TEXT, raw=True, options=GREEDY, top_logprobs=5).result()


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_answers_as_pefts_does(case, tmp_path, store):
    family, settings = CASES[case]
    model, tokens = base_of(family, tmp_path / "base")
    adapted = random_lora(model, tmp_path / "lora", **settings)
    name = stored(store, "tuned", tmp_path / "base", tmp_path / "lora")
    reply = answer(name)
    assert distance(reply, adapted, tokens) < 0.02 < 0.05 < distance(reply, model, tokens)


def test_the_kernels_without_vector_extensions_agree(tmp_path, store, monkeypatch):
    model, tokens = base_of("llama", tmp_path / "base", num_hidden_layers=1, intermediate_size=150)
    adapted = random_lora(model, tmp_path / "lora")
    monkeypatch.setenv("WHERRY_CPU_ISA", "portable")
    name = stored(store, "tuned", tmp_path / "base", tmp_path / "lora")
    assert distance(answer(name), adapted, tokens) < 0.02


def test_a_quantized_base_is_no_further_off_with_an_adapter(tmp_path, store):
    model, tokens = base_of("llama", tmp_path / "base")
    adapted = random_lora(model, tmp_path / "lora")
    plain = stored(store, "plain", tmp_path / "base", quantize="Q8_0")
    tuned = stored(store, "tuned", tmp_path / "base", tmp_path / "lora", quantize="Q8_0")
    assert distance(answer(tuned), adapted, tokens) < 1.5 * distance(answer(plain), model, tokens)


def test_an_adapter_in_gguf_is_scaled_by_its_alpha(tmp_path, store):
    model, tokens = base_of("qwen2", tmp_path / "base")
    adapted = random_lora(model, tmp_path / "lora")
    writer, names = (
        gguf.GGUFWriter(tmp_path / "lora.gguf", "qwen2"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 3),
    )
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 16)
    for name, tensor in load_file(tmp_path / "lora/adapter_model.safetensors").items():
        module, half, _ = name.removeprefix("base_model.model.").rsplit(".", 2)
        writer.add_tensor(
            f"{names.get_name(module)}.weight.{half.lower()}", tensor.astype(np.float16)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    name = stored(store, "tuned", tmp_path / "base", tmp_path / "lora.gguf")
    assert distance(answer(name), adapted, tokens) < 0.02
    base_of("llama", tmp_path / "other")
    with pytest.raises(ModelFileError, match=r"another base model.*qwen2, not llama"):
        stored(store, "tuned", tmp_path / "other", tmp_path / "lora.gguf")


@pytest.mark.parametrize(
    ("settings", "base", "error"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, {}, "replaces lm_head.weight whole"),
        ({}, {"hidden_size": 192}, "another base model"),
        ({}, {"num_key_value_heads": 1}, "another base model"),
        ({}, {"num_hidden_layers": 2}, "another base model.*blk.2"),
        ({}, {"num_hidden_layers": 4}, "another base model.*fewer than 4"),
    ],
)
def test_what_would_give_wrong_answers_is_refused(settings, base, error, tmp_path, store):
    random_lora(base_of("llama", tmp_path / "own")[0], tmp_path / "lora", **settings)
    base_of("llama", tmp_path / "base", **base)
    with pytest.raises(ModelFileError, match=error):
        stored(store, "tuned", tmp_path / "base", tmp_path / "lora")


def test_a_config_that_an_editor_saved_reads_the_same(tmp_path, store):
    model, tokens = base_of("llama", tmp_path / "base")
    adapted, config = random_lora(model, tmp_path / "lora"), tmp_path / "lora/adapter_config.json"
    text = json.dumps(json.loads(config.read_text()), indent=1).replace("\n", "\r\n")
    config.write_bytes(text.encode("utf-8-sig"))
    assert distance(answer(stored(store, "m", tmp_path / "base", config)), adapted, tokens) < 0.02
