"""An imported tokenizer gives the ids that the checkpoint's own does."""

import inspect
import json
from pydoc_data.topics import topics

import gguf
import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

from wherry.errors import ModelFileError, WherryError
from wherry.protocol.options import Options
from wherry.runner.model_files import ModelFiles
from wherry.runner.model_spec import ModelSpec
from wherry.store.checkpoint import Checkpoint
from wherry.store.vocabulary_import import tokenizer_keys
from wherry.text.tokenizer import Tokenizer
from wherry.weights.gguf_file import open_gguf
from wherry.weights.metadata import Metadata

from support.checkpoints import converted, random_checkpoint
from support.ggufs import random_llama
from support.stepping import engine_config

LLAMA3 = inspect.signature(TikTokenConverter).parameters["pattern"].default
CORPUS = (topics["specialnames"] + topics["formatstrings"]).splitlines()
TEXTS = [*topics["assignment"].split("\n\n"), "  Naïve 東京 🦊, it'S 1234567\t\r\n\n x"]


def imported(folder, architecture="llama", **config):
    (folder / "config.json").write_text(json.dumps({"bos_token_id": 1} | config))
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
    (theirs := spaced(normalizer=normalizers.Replace(" ", "▁"))).save(
        str(tmp_path / "tokenizer.json")
    )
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


MARKED = ["<e> a", "a<e>b <tag> c", " x<tag>\n y", "cafe\u0301  ﬁn     z", "<s>Hi"]


def spaced(pre_tokenizer=None, normalizer=None):
    theirs = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    theirs.normalizer = normalizers.Replace(" ", "▁")
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["<e>", "<s>"])
    theirs.train_from_iterator(CORPUS, trainer)
    document = json.loads(theirs.to_str())
    document["model"]["vocab"] |= {f"<0x{byte:02X}>": 900 + byte for byte in range(256)}
    theirs = tokenizers.Tokenizer.from_str(json.dumps(document))
    theirs.pre_tokenizer, theirs.normalizer = pre_tokenizer, normalizer
    return theirs


def with_steps(theirs, **steps):
    for name, step in steps.items():
        setattr(theirs, name, step)
    return theirs


def with_tag(theirs, **flags):
    theirs.add_tokens([tokenizers.AddedToken("<tag>", normalized=False, **flags)])
    return theirs


def framed(layout):
    processor = processors.TemplateProcessing(layout, special_tokens=[("<e>", 0), ("<s>", 1)])
    return with_steps(byte_level(QWEN), post_processor=processor)


HONOURED = {
    "NFC": lambda: with_steps(byte_level(QWEN), normalizer=normalizers.NFC()),
    "NFKC": lambda: with_steps(byte_level(QWEN), normalizer=normalizers.NFKC()),
    "whole words": lambda: byte_level(QWEN, ignore_merges=True),
    "rstrip": lambda: with_tag(byte_level(QWEN), rstrip=True),
    "lstrip": lambda: with_tag(byte_level(QWEN), lstrip=True),
    "its own end token": lambda: framed("$A <s>"),
    "its own start token": lambda: framed("<e> $A"),
    **{
        f"{scheme}, split {split}": lambda s=scheme, p=split: with_tag(
            spaced(pre_tokenizers.Metaspace(prepend_scheme=s, split=p))
        )
        for scheme, split in (("first", False), ("always", True), ("never", False))
    },
}


@pytest.mark.parametrize("case", HONOURED)
def test_what_changes_tokens_is_honoured(case, tmp_path):
    (theirs := HONOURED[case]()).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<e>"}')
    ours, _ = imported(tmp_path)
    for text in TEXTS[:5] + MARKED:
        assert ours.opening + ours.encode(text) + ours.closing == theirs.encode(text).ids, text


@pytest.mark.parametrize("model_type", ["llama", "phi3", "mistral"])
@pytest.mark.parametrize("legacy", [False, True])
def test_llamas_class_spaces_a_text_as_in_transformers(model_type, legacy, tmp_path):
    steps = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    spaced(normalizer=steps).save(str(tmp_path / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": "<e>", "unk_token": "<e>", "legacy": legacy}
    settings = json.dumps(names | {"tokenizer_class": "LlamaTokenizer"})
    (tmp_path / "tokenizer_config.json").write_text(settings)
    ours, _ = imported(tmp_path, model_type=model_type)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [ours.encode(t) for t in MARKED] == theirs(MARKED, add_special_tokens=False).input_ids


REFUSED = {
    "step Strip": lambda: spaced(normalizer=normalizers.Strip()),
    "step Replace": lambda: with_steps(byte_level(QWEN), normalizer=normalizers.Replace("a", "b")),
    "dropout": lambda: byte_level(QWEN, dropout=0.1),
    "add_prefix_space": lambda: with_steps(
        byte_level(QWEN), pre_tokenizer=pre_tokenizers.ByteLevel()
    ),
    "single_word": lambda: with_tag(byte_level(QWEN), single_word=True),
    "several tokens": lambda: framed("<s> <e> $A"),
}


@pytest.mark.parametrize("clue", REFUSED)
def test_or_else_it_is_refused_by_name(clue, tmp_path):
    REFUSED[clue]().save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(ModelFileError, match=clue):
        imported(tmp_path)


def test_gemmas_added_runs_of_spaces_are_spaces(tmp_path):
    theirs = spaced(normalizer=normalizers.Replace(" ", "▁"))
    theirs.add_tokens([tokenizers.AddedToken("▁" * 4, normalized=False)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    (ours, keys), run = imported(tmp_path, "gemma3"), theirs.token_to_id("▁" * 4)
    assert keys["tokenizer.ggml.tokens"][run] == ours.decode([run]) == "    "
    assert ours.encode_document("if:\n    x").count(run) == 1


def test_a_checkpoints_sampling_values_become_its_defaults(tmp_path):
    random_checkpoint(tmp_path, "llama")
    values = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05, "suppress_tokens": [3]}
    (tmp_path / "generation_config.json").write_text(json.dumps(values))
    path = converted(tmp_path, tmp_path / "m.gguf")
    fields = gguf.GGUFReader(path).fields
    assert fields[gguf.Keys.General.SAMPLING_TOP_K].contents() == 20
    assert fields["tokenizer.ggml.suppress_tokens"].contents() == [3]
    spec = ModelSpec(ModelFiles.of("m", [path]), engine_config(), parameters={"top_k": 0})
    options, warnings = spec.options({"min_p": 0.5})
    assert options == Options(temperature=0.6, top_k=0, repeat_penalty=1.05, min_p=0.5)
    assert not warnings


def test_a_model_that_the_first_converter_may_have_got_wrong_says_so(tmp_path):
    marks = {"general.file_type": 7, "general.quantization_version": 2}
    for name, keys, is_outdated in (
        ("embedder", {"pooling_type": 1} | marks, True),
        ("Ollama's", marks | {"pooling_type": 1}, False),
        ("llama-quantize's", {"pooling_type": 1} | dict(reversed(marks.items())), False),
        ("unharmed", marks, False),
        ("another's", {"pooling_type": 1, "general.name": "x"} | marks, False),
    ):
        path = random_llama(tmp_path / name, width=64, **keys)
        _, warnings = ModelSpec(ModelFiles.of("m", [path]), engine_config()).options({})
        assert any("pull or create it again" in warning for warning in warnings) == is_outdated
