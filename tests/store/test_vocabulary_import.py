"""An imported tokenizer gives the ids that the checkpoint's own does."""

import inspect
import json
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

from wherry.errors import ModelFileError, WherryError
from wherry.store.checkpoint import Checkpoint
from wherry.store.vocabulary_import import tokenizer_keys
from wherry.text.tokenizer import Tokenizer
from wherry.weights.gguf_file import open_gguf
from wherry.weights.metadata import Metadata

from support.checkpoints import converted, random_checkpoint

LLAMA3 = inspect.signature(TikTokenConverter).parameters["pattern"].default
CORPUS = (topics["specialnames"] + topics["formatstrings"]).splitlines()
TEXTS = [*topics["assignment"].split("\n\n"), "  Naïve 東京 🦊, it'S 1234567\t\r\n\n x"]


def imported(folder, architecture="llama"):
    (folder / "config.json").write_text('{"bos_token_id": 1}')
    keys = tokenizer_keys(
        Checkpoint({path.name: path for path in folder.iterdir()}, "test"), 1200, architecture
    )
    keys["general.architecture"] = architecture
    return Tokenizer(Metadata(keys, "test")), keys


def byte_level(pattern, **settings):
    theirs = tokenizers.Tokenizer(models.BPE(**settings))
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    theirs.pre_tokenizer = pre_tokenizers.Sequence(steps)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1100, initial_alphabet=alphabet, special_tokens=["<e>", "<s>"]
    )
    theirs.train_from_iterator(CORPUS, trainer)
    return theirs


@pytest.mark.parametrize(
    ("name", "pattern"), [("llama-bpe", LLAMA3), ("qwen2", QWEN), ("qwen35", QWEN35)]
)
def test_byte_level(name, pattern, tmp_path):
    theirs = byte_level(pattern, ignore_merges=name == "llama-bpe")
    if name == "llama-bpe":
        theirs.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours, keys = imported(tmp_path)
    assert keys["tokenizer.ggml.pre"] == name
    assert [ours.with_start(ours.encode(t)) for t in TEXTS] == [theirs.encode(t).ids for t in TEXTS]


def test_unknown_rules_are_refused_not_guessed(tmp_path):
    byte_level(r"\w+").save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(ModelFileError, match="rules that wherry does not know"):
        imported(tmp_path)


@pytest.mark.parametrize("file", ["tokenizer.model", "tokenizer.json"])
def test_sentencepiece(file, tmp_path):
    with (tmp_path / "tokenizer.model").open("wb") as out:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=out,
            model_type="bpe",
            vocab_size=1100,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    if file == "tokenizer.json":
        ids = {theirs.id_to_piece(n): n for n in range(1100)}
        cuts = ((p[:n], p[n:]) for p in ids for n in range(1, len(p)) if ids[p] > 258)
        merges = [cut for cut in cuts if cut[0] in ids and cut[1] in ids]
        converted = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
        converted.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        converted.save(str(tmp_path / file))
    ours, _ = imported(tmp_path)
    assert [ours.encode(text) for text in TEXTS] == theirs.encode(TEXTS)
    assert [ours.decode(ours.encode(text)) for text in TEXTS] == TEXTS


def test_gemma_4_in_both_dialects(tmp_path):
    theirs = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    theirs.normalizer = normalizers.Replace(" ", "▁")
    theirs.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=900, special_tokens=["<e>", "<s>"])
    )
    document = json.loads(theirs.to_str())
    document["model"]["vocab"] |= {f"<0x{byte:02X}>": 900 + byte for byte in range(256)}
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    ours, keys = imported(tmp_path, "gemma4")
    assert keys["tokenizer.ggml.model"] == "gemma4"
    as_ollamas = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"}
    for tokenizer in (ours, Tokenizer(Metadata(keys | as_ollamas, "test"))):
        for text in TEXTS:
            tokens = tokenizer.encode(text)
            assert tokens == theirs.encode(text).ids and tokenizer.decode(tokens) == text


def test_ollamas_files_are_split_by_their_architectures_rules(tmp_path):
    (theirs := byte_level(QWEN35)).save(str(tmp_path / "tokenizer.json"))
    keys = imported(tmp_path, "qwen35")[1] | {"tokenizer.ggml.pre": "default"}
    ours = Tokenizer(Metadata(keys, "test"))
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text).ids for text in TEXTS]


def test_a_template_reads_however_it_was_saved_or_its_file_is_named(tmp_path):
    random_checkpoint(tmp_path, "llama")
    (template := tmp_path / "chat_template.jinja").write_bytes("é\r\n".encode("utf-16"))
    metadata = open_gguf(converted(tmp_path, tmp_path / "m.gguf")).metadata
    assert metadata.text("tokenizer.chat_template") == "é\n"
    template.write_bytes("café".encode("cp1252"))
    with pytest.raises(WherryError, match=r"line 1 of chat_template.jinja .* not UTF-8"):
        converted(tmp_path, tmp_path / "m.gguf")
