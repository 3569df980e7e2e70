"""LoRA adapters with random matrices, made by PEFT."""

import copy

import numpy as np
from tokenizers import Tokenizer

import wherry
from wherry.config import StoreConfig
from wherry.store.create import CreateRequest, create
from wherry.store.local import adapter_files, model_files
from wherry.store.names import ModelName
from wherry.store.store import Store

from support.checkpoints import random_checkpoint

GREEDY = {"temperature": 0, "repeat_penalty": 1, "num_predict": 4}


def random_lora(model, folder, seed=0, spread=0.05, **settings):
    """Gives a copy of the model that has the adapter."""
    import peft
    import torch

    torch.manual_seed(seed)
    config = peft.LoraConfig(
        **{"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | settings
    )
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for name, tensor in adapted.state_dict().items():
        if "lora_" in name:
            torch.nn.init.normal_(tensor, 0, spread)
    adapted.save_pretrained(folder)
    return adapted


def stored(store, name, base, adapter=None, **fields):
    """Puts a checkpoint in the store, with an adapter if one is given."""

    def uploaded(files):
        return {name: importing.blobs.add_bytes(path.read_bytes()) for name, path in files.items()}

    with store.transaction() as importing:
        adapters = adapter and uploaded(adapter_files(adapter))
        request = CreateRequest(files=uploaded(model_files(base)), adapters=adapters, **fields)
        create(importing, ModelName.parse(name), request, lambda _: None)
    return name


def distance(reply, model, tokens):
    """The largest gap from the model's log-probabilities, along its own greedy reply."""
    import torch

    gaps, tokens = [], list(tokens)
    for entry in reply.logprobs:
        with torch.no_grad():
            best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).topk(5)
        gaps.append(np.abs(best.values.numpy() - [other.logprob for other in entry.top_logprobs]))
        tokens.append(int(best.indices[0]))
    return float(np.max(gaps))


def check_adapter_on_a_gpu(folder, backend, monkeypatch):
    model = random_checkpoint(folder / "base", "llama", num_hidden_layers=1)
    targets = ["embed_tokens", "q_proj", "v_proj", "up_proj", "down_proj", "lm_head"]
    adapted = random_lora(model, folder / "lora", target_modules=targets)
    monkeypatch.setenv("WHERRY_MODELS", str(folder / "models"))
    monkeypatch.setenv("WHERRY_BACKEND", backend)
    name = stored(Store(StoreConfig.from_env()), "tuned", folder / "base", folder / "lora")
    tokens = Tokenizer.from_file(str(folder / "base/tokenizer.json")).encode("Two boats").ids
    with wherry.load(name) as ours:
        reply = ours.generate("Two boats", raw=True, options=GREEDY, top_logprobs=5).result()
    assert distance(reply, adapted, tokens) < 0.02 < distance(reply, model, tokens)
    # Without a change to the embeddings, a step is laid out while the last one runs.
    adapted = random_lora(model, folder / "other", target_modules=targets[1:])
    name = stored(Store(StoreConfig.from_env()), "other", folder / "base", folder / "other")
    with wherry.load(name) as ours:
        reply = ours.generate("Two boats", raw=True, options=GREEDY, top_logprobs=5).result()
    assert distance(reply, adapted, tokens) < 0.02
