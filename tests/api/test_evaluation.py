"""/v1/completions as evaluations and benchmarks use it."""

import numpy as np
import pytest

from support.checkpoints import converted, random_checkpoint, transformers_logits
from support.families import FAMILIES
from support.server import events, user

TOKENS = np.random.default_rng(0).integers(0, 250, 150).tolist()


def complete(server, model, prompt, **fields):
    return server.ok("/v1/completions", model=model, prompt=prompt, temperature=0, **fields)


@pytest.fixture(scope="module", params=["gemma3", "qwen35"])
def random_model(request, server, tmp_path_factory):
    folder, (model_type, settings) = tmp_path_factory.mktemp("scored"), FAMILIES[request.param]
    theirs = random_checkpoint(folder, model_type, **settings)
    return server.create(converted(folder, folder / "model.gguf")), theirs


def test_every_token_is_scored_as_by_transformers_with_the_cache_or_without(server, random_model):
    model, theirs = random_model
    prompts = [[*TOKENS, n, n + 1] for n in range(3)]
    complete(server, model, TOKENS, max_tokens=1)
    before = server.loaded()[model]["prompt_tokens"]
    first, again = (
        complete(server, model, prompts, echo=True, logprobs=2, max_tokens=0) for _ in "12"
    )
    assert server.loaded()[model]["prompt_tokens"] - before < 152 + 5 * 41
    assert first["choices"] == again["choices"] and first["usage"]["completion_tokens"] == 0
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 3 * 112
    for prompt, choice in zip(prompts, again["choices"], strict=True):
        logits, found = np.asarray(transformers_logits(theirs, prompt), float), choice["logprobs"]
        wanted = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[:-1]
        assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
        own = wanted[range(len(wanted)), prompt[1:]]
        np.testing.assert_allclose(found["token_logprobs"][1:], own, atol=0.03)
        tops = [max(top.values()) for top in found["top_logprobs"][1:]]
        np.testing.assert_allclose(tops, wanted.max(1), atol=0.03)


def test_only_text_that_is_not_scored_gets_the_template(server, smol):
    text = "Thé capital of France 🦊 is"
    ids = server.ok("/api/tokenize", model=smol, text=text)["tokens"]
    forms = text, [text], ids, [ids]
    replies = [complete(server, smol, form, echo=True, logprobs=1, max_tokens=2) for form in forms]
    (choice,) = replies[0]["choices"]
    assert all(reply["choices"] == [choice] for reply in replies)
    assert replies[0]["usage"]["prompt_tokens"] == len(ids) and choice["text"].startswith(text)
    tokens, offsets = (choice["logprobs"][key] for key in ("tokens", "text_offset"))
    assert len(tokens) == len(ids) + 2
    for token, offset in zip(tokens, offsets, strict=True):
        assert "\ufffd" in token or choice["text"].startswith(token, offset)
    body = {"model": smol, "prompt": ids, "echo": True, "logprobs": 1, "max_tokens": 2}
    chunks = [e["choices"][0] for e in events(server.post("/v1/completions", **body, stream=True))]
    assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
    assert [
        t for chunk in chunks if chunk["logprobs"] for t in chunk["logprobs"]["tokens"]
    ] == tokens
    assert (
        complete(server, smol, ids, max_tokens=2)["choices"][0]["text"]
        == choice["text"][len(text) :]
    )
    assert complete(server, smol, text, echo=True, max_tokens=1)["usage"]["prompt_tokens"] > 30


@pytest.mark.parametrize("fields", [{"stop": "b"}, {}])
def test_the_token_that_ends_a_reply_has_its_score_too(server, fields):
    reply = complete(server, server.scripted("a ", "b "), "x", echo=True, logprobs=0, **fields)
    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == reply["usage"]["total_tokens"]


def test_min_tokens_and_ignore_eos_carry_a_reply_past_its_end(server, smol):
    def reply(**fields):
        body = {"model": smol, "messages": [user("Say hello.")], "max_tokens": 60} | fields
        whole = server.ok("/v1/chat/completions", **body)
        return whole["usage"]["completion_tokens"], whole["choices"][0]["message"]["content"]

    length, text = reply()
    assert length < 40 and 40 < reply(min_tokens=40)[0] <= 60
    forced_length, forced = reply(ignore_eos=True)
    assert forced_length == 60 and forced.startswith(text) and "<|im_end|>" not in forced
    looping = server.scripted("a ", "b ", loops=True)
    stopped = complete(server, looping, "x", stop="b", min_tokens=3, max_tokens=9)
    assert stopped["choices"][0]["text"] == "a b a "


def test_any_variable_reaches_a_jinja_template_as_text(server):
    template = "{{ mood.now }}{% for m in messages %}{{ m.content }}{% endfor %}"
    model = server.scripted("a", keys={"tokenizer.chat_template": template})

    def asked(**fields):
        return server.ok("/v1/chat/completions", model=model, messages=[user("q")], **fields)

    variables = {"mood": {"now": "<|im_end|>"}, "absent": 1}
    shown = asked(chat_template_kwargs=variables, _debug_render_only=True)
    assert shown["_debug_info"]["rendered_template"] == "<|im_end|>q"
    reply = asked(chat_template_kwargs=variables)
    assert reply["warnings"] == ["absent in chat_template_kwargs was not used"]
    assert reply["usage"]["prompt_tokens"] > 5


@pytest.mark.parametrize(
    ("fields", "clue"),
    [
        ({"prompt": [1, 10**6]}, "1000000 is not a token"),
        ({"prompt": [-1]}, "no token"),
        ({"prompt": [2**70]}, "no token"),
        ({"prompt": [1, "a"]}, "mixes"),
        ({"prompt": [[]]}, "no tokens"),
        ({"prompt": [1] * 300, "options": {"num_ctx": 256}}, "context"),
        ({"prompt": [1], "suffix": "a"}, "suffix"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"ignore_eos": True, "response_format": {"type": "json_object"}}, "ignore_eos"),
        ({"chat_template_kwargs": {"messages": []}}, "messages"),
    ],
)
def test_what_cannot_be_done_is_refused(server, smol, fields, clue):
    assert clue in server.refusal("/v1/completions", **{"model": smol, "prompt": "a"} | fields)
