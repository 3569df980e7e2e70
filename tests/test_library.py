import pytest

import wherry

from support.checkpoints import random_checkpoint
from support.ggufs import scripted_llama
from support.requests import ENDLESS

GREEDY = {"temperature": 0, "num_predict": 10}


@pytest.fixture(scope="module")
def model(smol_gguf):
    with wherry.load(smol_gguf) as loaded:
        yield loaded


def test_generate_and_chat_agree(model):
    question = "What is the capital of France?"
    stream = model.generate(question, options=GREEDY)
    pieces, reply = list(stream), stream.result()
    assert "Paris" in "".join(pieces) == reply.text and len(pieces) == reply.output_tokens - 1
    again = model.chat(
        [{"role": "user", "content": question}], options=GREEDY | {"odd": 1}
    ).result()
    assert (again.text, again.cached_tokens) == (reply.text, reply.prompt_tokens - 1)
    assert "odd" in again.warnings[0]


def test_streams_started_together_give_what_each_gives_alone(model):
    prompts = ["Count to five.", "Name a tree.", "Say hello."]
    together = [model.generate(prompt, options=GREEDY) for prompt in prompts]
    assert [s.result().text for s in together] == [
        model.generate(p, options=GREEDY).result().text for p in prompts
    ]


def test_a_bad_request_raises_where_it_is_made(model):
    with pytest.raises(wherry.WherryError, match="schema"):
        model.generate("x", format={"type": "nonsense"})
    with pytest.raises(wherry.WherryError, match="does not support embeddings"):
        model.embed(["x"])


def test_cancel_and_close(tmp_path, monkeypatch):
    monkeypatch.setenv("WHERRY_NUM_PARALLEL", "1")
    model = wherry.load(str(scripted_llama(tmp_path / "m.gguf", ["a"], loops=True)))
    model.generate("x", **ENDLESS).cancel()
    model.generate("dropped", **ENDLESS)
    assert model.generate("x", options=GREEDY).result().text == "a" * 10
    running = model.generate("x", **ENDLESS)
    model.close()
    for late in (running.result, lambda: model.generate("x")):
        with pytest.raises(wherry.WherryError, match="closed"):
            late()


def test_a_folder_is_converted_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WHERRY_MODELS", str(tmp_path / "store"))
    random_checkpoint(tmp_path / "boat", "llama")
    blobs = []
    for _ in range(2):
        with wherry.load(tmp_path / "boat") as model:
            assert model.generate("x", options={"num_predict": 1}).result().output_tokens == 1
        blobs.append(
            {path: path.stat().st_mtime_ns for path in (tmp_path / "store/blobs").iterdir()}
        )
    assert blobs[0] == blobs[1] and len(blobs[0]) == 2


def test_callers_with_different_salts_share_no_cache(model):
    streams = (model.generate("Hi", options=GREEDY, cache_salt=salt) for salt in "aba")
    assert [bool(stream.result().cached_tokens) for stream in streams] == [False, False, True]
