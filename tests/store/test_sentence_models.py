"""An imported checkpoint gives sentence-transformers' vectors, or is refused by name."""

import json
import shutil

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers
from safetensors.torch import load_file, save_file

import wherry

from support.checkpoints import converted, random_checkpoint
from support.families import EMBEDDERS

TEXTS = ["Un café à Zürich, CAFE", "東京 naïve Straße"]
DENSE = {"idx": 2, "name": "2", "path": "2_Dense", "type": "sentence_transformers.models.Dense"}
POOLING, SETTINGS = "1_Pooling/config.json", "config_sentence_transformers.json"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def folder(minilm_folder, tmp_path):
    """MiniLM's files, around small random weights."""
    folder = tmp_path / "model"
    shutil.copytree(minilm_folder, folder, ignore=shutil.ignore_patterns("*.safetensors", ".*"))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, initializer_range=0.3)
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


def change(folder, name, **values):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def with_module(folder, module):
    first, pooling, last = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([first, pooling, module, last]))


def with_stray(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, folder / "model_old.safetensors")


def in_shards(folder):
    with_stray(folder)
    model = transformers.BertModel.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="1MB")


def with_plain_tokenizer(folder):
    change(folder, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    normalizer = json.loads((folder / "tokenizer.json").read_text())["normalizer"]
    change(folder, "tokenizer.json", normalizer=normalizer | {"strip_accents": False})


def with_added_word(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["cafe"])
    tokenizer.save_pretrained(folder)


FOLLOWED = {
    "an added word": with_added_word,
    "accents": lambda f: change(f, "tokenizer_config.json", strip_accents=False),
    "accents, by tokenizer.json": with_plain_tokenizer,
    "case": lambda f: change(f, "tokenizer_config.json", do_lower_case=False),
    "case, undone": lambda f: (
        change(f, "tokenizer_config.json", do_lower_case=False),
        change(f, "sentence_bert_config.json", do_lower_case=True),
    ),
    "chinese": lambda f: change(f, "tokenizer_config.json", tokenize_chinese_chars=False),
    "first token": lambda f: change(f, POOLING, pooling_mode=["cls"]),
    "a prompt that is no default": lambda f: change(f, SETTINGS, prompts={"query": "q: "}),
    "a stray file": with_stray,
    "a stray file beside shards": in_shards,
}


@pytest.mark.parametrize("case", FOLLOWED)
def test_the_vectors_are_the_librarys(folder, tmp_path, case):
    FOLLOWED[case](folder)
    wanted = sentence_transformers.SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    with wherry.load(converted(folder, tmp_path / "m.gguf")) as model:
        assert (np.sum(model.embed(TEXTS) * wanted, axis=1) > 0.9999).all()


REFUSED = {
    "max pooling": lambda f: change(f, POOLING, pooling_mode="max"),
    "cls joined with mean pooling": lambda f: change(f, POOLING, pooling_mode_cls_token=True),
    "mean joined with max pooling": lambda f: change(f, POOLING, pooling_mode_max_tokens=True),
    "lacks 1_Pooling": lambda f: (f / POOLING).unlink(),
    "dense layer 2_Dense": lambda f: with_module(f, DENSE),
    "module LayerNorm": lambda f: with_module(
        f, DENSE | {"type": "sentence_transformers.models.LayerNorm"}
    ),
    "default prompt 'q: '": lambda f: change(
        f, SETTINGS, prompts={"query": "q: "}, default_prompt_name="query"
    ),
    "truncate_dim": lambda f: change(f, SETTINGS, truncate_dim=8),
    "an adapter": lambda f: change(f, "adapter_config.json", r=8),
    r"\.bin files": lambda f: (
        with_stray(f),
        (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    ),
    "model.safetensors is only a Git LFS": lambda f: (f / "model.safetensors").write_text(LFS),
    "tokenizer.json is only a Git LFS": lambda f: (f / "tokenizer.json").write_text(LFS),
}


@pytest.mark.parametrize("clue", REFUSED)
def test_what_would_give_other_vectors_is_refused_by_name(folder, tmp_path, clue):
    REFUSED[clue](folder)
    with pytest.raises(wherry.WherryError, match=clue):
        converted(folder, tmp_path / "m.gguf")


def test_a_dense_layer_that_is_not_read_is_not_left_out(folder, tmp_path):
    model_type, settings, _ = EMBEDDERS["gemma-embedding"]
    random_checkpoint(folder, model_type, head="", **settings)
    with_module(folder, DENSE)
    for activation, clue in (("activation.Tanh", "Tanh in 2_Dense"), ("linear.Identity", r"\.bin")):
        change(folder, "2_Dense/config.json", activation_function=f"torch.nn.modules.{activation}")
        with pytest.raises(wherry.WherryError, match=clue):
            converted(folder, tmp_path / "m.gguf")


def test_a_stray_file_that_is_named_is_not_swapped_for_the_folders_own(folder):
    with_stray(folder)
    with pytest.raises(wherry.WherryError, match="not among the weights"):
        wherry.load(folder / "model_old.safetensors")
