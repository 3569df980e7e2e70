"""Each way of splitting text gives llama.cpp's ids."""

import json
import subprocess

import gguf
import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from wherry.text.pretokenizers import PRE_TOKENIZERS
from wherry.text.tokenizer import Tokenizer
from wherry.weights.gguf_file import open_gguf

from support.shared import PEERS, SHARED

VOCABULARIES = SHARED / "data/vocab"
# The peer's build is older than these names.
NEWER = {"glm5", "domyn-edge", "mellum2", "tekken-num3", "talkie", "hy_v4", "raon"}
NEWER |= {"minicpm5", "ufakzeka", "pixtral"}
# We have these vendors' own patterns, which llama.cpp approximates for capitals and other scripts.
APPROXIMATED = ("gpt-4o", "kanana2", "llama4", "minimax-m2", "tekken", "youtu")
MORE = "It's 1234567 camelCase ÉtéÉ, (x_y/z)\r\n  東京とカナ。한국어！ Привет…  $5+`a` \n\n  "


def by_llama_cpp(path, text):
    command = [PEERS / "tools/bin/llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape"]
    done = subprocess.run([*command, "--log-disable"], input=text.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def text():
    samples = (VOCABULARIES / "ggml-vocab-gpt-2.gguf.inp").read_bytes().decode()
    return samples.replace("__ggml_vocab_test__", "") + MORE


@pytest.fixture(scope="module")
def trained(text):
    """Its merges cross every boundary of the text, so that any other split gives other ids."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    windows = [text[at : at + 4] for at in range(len(text))]
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(windows, trainer)
    return json.loads(tokenizer.to_str())["model"]


@pytest.mark.parametrize("name", sorted(PRE_TOKENIZERS.keys() - NEWER))
def test_a_pre_tokenizer(name, text, trained, tmp_path):
    text = text.lower().encode("ascii", "ignore").decode() if name in APPROXIMATED else text
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list([*sorted(trained["vocab"], key=trained["vocab"].get), "<s>", "<mask>"])
    writer.add_token_types([1] * len(trained["vocab"]) + [3, 3])
    writer.add_token_merges([" ".join(merge) for merge in trained["merges"]])
    writer.add_bos_token_id(len(trained["vocab"]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    ours = Tokenizer(open_gguf(path).metadata)
    found, wanted = ours.with_start(ours.encode(text)), by_llama_cpp(path, text)
    assert [ours.decode([n]) for n in found] == [ours.decode([n]) for n in wanted]


def test_phi_3s_markers_swallow_white_space():
    path = VOCABULARIES / "ggml-vocab-phi-3.gguf"
    text = "<|user|>\nHi <|end|>\n<|assistant|>\n\n Yes<|endoftext|>\nmore"
    ours = Tokenizer(open_gguf(path).metadata)
    assert ours.with_start(ours.encode(text)) == by_llama_cpp(path, text)
