import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from wherry.text import tokenizer as tokenizing
from wherry.text.tokenizer import Tokenizer
from wherry.text.vocabulary import byte_alphabet
from wherry.weights.gguf_file import open_gguf
from wherry.weights.metadata import Metadata

from support.shared import SHARED, needs_shared


@needs_shared
@pytest.mark.parametrize(
    "path", sorted(SHARED.glob("data/vocab/*.gguf")), ids=lambda path: path.stem
)
@pytest.mark.parametrize("slice_characters", [1, tokenizing.SLICE_CHARACTERS])
def test_public_vocabularies(path, slice_characters, monkeypatch):
    monkeypatch.setattr(tokenizing, "SLICE_CHARACTERS", slice_characters)
    tokenizer = Tokenizer(open_gguf(path).metadata)
    texts = (
        path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    )
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        tokens = tokenizer.encode(text)
        assert tokens == list(map(int, line.split())), text
        if tokenizer.vocabulary.model != "bert":
            assert tokenizer.decode(tokens) == text


@pytest.fixture(scope="module", params=["smol", "minilm"])
def pair(request):
    ours = Tokenizer(open_gguf(request.getfixturevalue(f"{request.param}_gguf")).metadata)
    folder = request.getfixturevalue(f"{request.param}_folder")
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs.no_padding()
    theirs.no_truncation()
    return ours, theirs


@given(st.text() | st.text(" \n\t'sdTa1.é"))
def test_any_text_gets_the_ids_that_the_models_own_tokenizer_gives(pair, text):
    ours, theirs = pair
    # SmolLM2's own tokenizer drops the bytes that it has no token for, and ours writes escapes.
    text = "".join(character for character in text if not ours._lacks(character))
    assert ours.encode(text) == theirs.encode(text, add_special_tokens=False).ids
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizing, "SLICE_CHARACTERS", 1)
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False).ids


def made(model, tokens, kinds, name="", **keys):
    keys |= {"model": model, "tokens": tokens, "token_type": kinds}
    values = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Tokenizer(Metadata(values | {"general.name": name}, "test"))


def test_bytes_and_runs_of_spaces_read_alike_however_a_file_types_and_spells_them():
    for run in ("▁▁", "  "):
        tokens = ["<unk>", "<0xC3>", "<0xA9>", "▁", "a", run]
        ours = made("llama", tokens, [2, 1, 1, 1, 1, 4], add_space_prefix=False)
        assert ours.encode("é   a") == ours.encode_document("é   a") == [1, 2, 5, 3, 4]
        assert ours.decode([1, 2, 5, 4]) == "é  a"


def test_llama_3_is_known_by_its_tokens_where_its_file_does_not_say():
    tokens = [*byte_alphabet(), "12", "123", *(f"t{n}" for n in range(258, 128010))]
    keys = {"merges": ["1 2"], "bos_token_id": 128000}
    assert not made("gpt2", tokens, [1] * len(tokens), **keys).opening
    tokens[128006], tokens[128009] = "<|start_header_id|>", "<|eot_id|>"
    for pre in ({}, {"pre": "default"}):
        ours = made("gpt2", tokens, [1] * len(tokens), **keys, **pre)
        assert ours.with_start(ours.encode("12312")) == [128000, 257, 256]


def test_an_infill_ends_at_the_tokens_that_are_named_or_else_spelt_so():
    tokens = ["a", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<next>"]
    assert made("llama", tokens, [1, 4, 4, 3, 3]).vocabulary.end_tokens == {1, 2, 3}
    named = made("llama", tokens, [1, 4, 4, 3, 3], fim_sep_token_id=4)
    assert named.vocabulary.end_tokens == {1, 2, 4}
