import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from wherry.text import tokenizer as tokenizing
from wherry.text.tokenizer import Tokenizer
from wherry.weights.gguf_file import open_gguf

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
