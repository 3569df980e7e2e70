"""Small random checkpoints, built with transformers."""

import re

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from wherry.store.checkpoint import Checkpoint
from wherry.store.convert import convert_checkpoint
from wherry.store.local import model_files
from wherry.weights.recipes import RECIPES

VOCABULARY = 260


def converted(folder, out, recipe=None):
    checkpoint = Checkpoint(model_files(folder), str(folder))
    convert_checkpoint(checkpoint, recipe and RECIPES[recipe], out, lambda _: None)
    return out


SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 257,
}


def random_checkpoint(
    folder, model_type, shard_size="1GB", head="ForCausalLM", outer=None, **settings
):
    """`outer` is the config of a model that sees too, and holds this one."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    if outer:
        config = transformers.AutoConfig.for_model(**outer, text_config=config.to_dict())
        head = "ForImageTextToText"
    # transformers' other ways to attend leave out this family's cap.
    config._attn_implementation = "eager" if model_type == "gemma2" else None
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    # Fresh norms are all ones and biases all zeros, which would hide a mistake in either.
    for name, tensor in model.state_dict().items():
        is_gain = (
            tensor.ndim == 1 and re.search("norm|_ln.w|scal", name, re.I) and "bias" not in name
        )
        # Those that start at zero are added to one.
        mean = float(tensor.any()) if is_gain else 0
        if tensor.is_floating_point():
            torch.nn.init.normal_(tensor, mean, 0.3 if tensor.ndim == 1 else 0.12)
        # Nothing else scales this family's scores down.
        if model_type.startswith("gemma4") and "q_norm" in name:
            tensor *= 0.2
    model.save_pretrained(folder, max_shard_size=shard_size)
    _byte_tokenizer().save(str(folder / "tokenizer.json"))
    return model


def transformers_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().numpy()


def _byte_tokenizer():
    ids = {text: n for n, text in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "th"])}
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer
