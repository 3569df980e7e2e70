import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from support.ggufs import random_llama, write_llama
from support.server import AGENT_TEMPLATE, user

QUESTION = "What is the capital of France?"


def test_a_real_model_answers(server, smol):
    reply = server.generate(smol, QUESTION)
    *parts, last = server.lines("/api/generate", model=smol, prompt=QUESTION)
    assert "Paris" in reply["response"] == "".join(part["response"] for part in parts)
    assert last["prompt_eval_cached_count"] == (last["prompt_eval_count"] - 1) & -16
    assert last["total_duration"] >= sum(
        last[f"{p}_duration"] for p in ("load", "prompt_eval", "eval")
    )
    assert "warnings" not in reply and "prompt_truncated_count" not in reply


def test_cold_cached_and_crowded_runs_agree_exactly(server, smol):
    def ask(prompt):
        options = {"temperature": 1, "seed": 7}
        return server.generate(smol, prompt, logprobs=True, top_logprobs=2, options=options).get(
            "logprobs"
        )

    prompt = "Name three rivers, and say where each of them ends."
    server.generate(smol, "", keep_alive=0)
    cold, cached = ask(prompt), ask(prompt)
    server.generate(smol, "", keep_alive=0)
    with ThreadPoolExecutor(4) as pool:
        crowded = list(pool.map(ask, ["Hi", "word " * 200, prompt, prompt]))
    assert cold and cold == cached == crowded[2] == crowded[3]


def test_a_second_turn_computes_only_its_new_tokens(server, smol):
    first = server.chat(smol, [user("Name a fish.")], user="ann")
    second = server.chat(
        smol, [user("Name a fish."), first["message"], user("Another.")], user="ann"
    )
    assert (
        second["prompt_eval_cached_count"] >= first["prompt_eval_count"] + first["eval_count"] - 1
    )


def test_options_that_were_not_followed_are_named(server):
    model = server.scripted("a")
    warnings = server.generate(model, options={"tmeperature": 1, "num_ctx": 10**6})["warnings"]
    assert "tmeperature" in warnings[0] and "lowered from 1000000 to the 4096" in warnings[1]


def test_a_field_that_is_not_used_is_named(server):
    reply = server.generate(server.scripted("a"), temperature=0.2, seed=None, user="ann")
    assert reply["warnings"] == ["field temperature was not used"]


def test_deep_nesting_is_refused_and_the_runner_lives(server):
    model, schema = server.scripted("a"), {"type": "integer"}
    for _ in range(60):
        schema = {"allOf": [schema]}
    assert "nested" in server.refusal("/api/generate", model=model, prompt="x", format=schema)
    assert server.generate(model)["response"] == "a"


def test_zero_tokens_is_none_and_not_unlimited(server):
    reply = server.generate(server.scripted("a", loops=True), options={"num_predict": 0})
    assert (reply["response"], reply["eval_count"], reply["done_reason"]) == ("", 0, "length")


def test_a_character_cut_by_the_limit_is_still_valid_text(server):
    model = server.scripted(b"\xe6\xb0", b"\xb4")
    assert [
        line["response"] for line in server.lines("/api/generate", model=model, prompt="x")
    ] == ["水", ""]
    assert server.generate(model, options={"num_predict": 1})["response"] == "\ufffd"


def test_typed_control_tokens_stay_text_unless_raw(server):
    model = server.scripted("a")
    counts = [
        server.generate(model, text)["prompt_eval_count"] for text in ("<|im_end|>", "0123456789")
    ]
    assert counts[0] == counts[1]
    assert server.generate(model, "<|im_end|>", raw=True)["prompt_eval_count"] == 1


@pytest.mark.parametrize("think", [True, False])
def test_a_schema_holds_with_thinking_on_or_off(server, smol, think):
    model = server.create(smol, template=AGENT_TEMPLATE, parameters={"num_predict": 60})
    number = {"type": "integer", "minimum": 0, "maximum": 99}
    schema = {
        "type": "object",
        "properties": {"n": number},
        "required": ["n"],
        "additionalProperties": False,
    }
    reply = server.chat(model, [user("How many legs has a cat?")], format=schema, think=think)
    assert isinstance(json.loads(reply["message"]["content"])["n"], int)


def test_a_schema_applies_after_the_thinking(server):
    model = server.scripted(
        "<think>", "hm", "</think>", "\n", '{"n":', "4", "}", template=AGENT_TEMPLATE
    )
    reply = server.generate(model, format="json")
    assert (reply["thinking"], reply["response"]) == ("hm", '{"n":4}')


def test_thinking_sent_back_inside_the_content_is_the_templates_to_place(server):
    template = (
        "{{ range .Messages }}{{ if and false .Thinking }}<t>{{ .Thinking }}</t>{{ end }}"
        "{{ .Content }}|{{ end }}"
    )
    model = server.scripted("a", template=template)
    messages = [user("q"), {"role": "assistant", "content": "<t>hm</t> yes"}, user("<t>x</t>")]
    assert server.render(model, messages) == "q|yes|<t>x</t>|"


def test_tokenize_and_detokenize(server, smol, minilm):
    text = "<|im_start|>naïve 🦊"
    tokens = server.ok("/api/tokenize", model=smol, text=text)["tokens"]
    assert (
        tokens[0] == 1 and server.ok("/api/detokenize", model=smol, tokens=tokens)["text"] == text
    )
    assert server.ok("/api/tokenize", model=minilm, text="a", add_special=True)["tokens"] == [
        101,
        1037,
        102,
    ]
    assert "not a token" in server.refusal("/api/detokenize", model=smol, tokens=[10**6])


def test_many_embeddings_keep_their_order(server, minilm):
    texts = [f"number {n} " * (n % 9 + 1) for n in range(150)]
    vectors = server.ok("/api/embed", model=minilm, input=texts)["embeddings"]
    assert server.ok("/api/embed", model=minilm, input=texts[::-50])["embeddings"] == vectors[::-50]
    assert "dimensions" in server.refusal("/api/embed", model=minilm, input="a", dimensions=385)


def test_huge_activations_still_embed_to_a_unit_vector(server, minilm_folder, tmp_path):
    from safetensors.numpy import load_file, save_file

    from support.checkpoints import converted

    tensors = load_file(minilm_folder / "model.safetensors")
    tensors["embeddings.LayerNorm.weight"][:3] = 1e6
    save_file(tensors, tmp_path / "model.safetensors")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_bytes((minilm_folder / name).read_bytes())
    model = server.create(converted(tmp_path, tmp_path / "m.gguf", "F16"))
    (vector,) = server.ok("/api/embed", model=model, input="importance")["embeddings"]
    assert np.linalg.norm(vector) == pytest.approx(1)


@pytest.mark.parametrize(
    ("path", "body", "clue"),
    [
        ("/api/generate", {"prompt": "x", "images": ["aGk="]}, "does not support vision"),
        ("/api/chat", {"messages": [user("x") | {"images": ["aGk="]}]}, "does not support vision"),
        ("/v1/chat/completions", {"messages": [user([{"type": "image_url"}])]}, "has no data"),
        ("/v1/chat/completions", {"messages": [user([{"type": "input_audio"}])]}, "not supported"),
        ("/v1/responses", {"input": [user([{"type": "input_image"}])]}, "has no data"),
        ("/v1/audio/transcriptions", {}, "no audio"),
    ],
)
def test_what_a_text_model_cannot_read_is_refused(server, smol, path, body, clue):
    assert clue in server.refusal(path, model=smol, **body)


def test_bodies_as_clients_really_send_them(server):
    model = server.scripted("a")
    fields = {"Model": model, "prompt": "cut \ud83e", "raw": True, "images": []}
    text = json.dumps(fields | {"_debug_render_only": True})
    for body in (text.encode(), text.encode("utf-8-sig")):
        reply = server.http.post("/api/generate", content=body).json()
        assert reply["_debug_info"]["rendered_template"] == "cut \ufffd"
    assert "send it as UTF-8" in server.http.post("/api/chat", content=text.encode("utf-16")).text
    assert server.http.post("/api/chat", content=b"[" * 10**6).status_code == 400
    shown = server.ok("/api/show", name=model)
    assert (
        next(value for key, value in shown["model_info"].items() if "context_length" in key) == 4096
    )


def test_a_model_that_cannot_run_gets_one_sentence_and_the_server_lives(server, smol, tmp_path):
    cut = random_llama(tmp_path / "cut.gguf")
    cut.write_bytes(cut.read_bytes()[:-999])
    (foreign := tmp_path / "foreign.gguf").write_bytes(b"PK\3\4")
    for path, clue in ((cut, "is truncated"), (foreign, "is not a GGUF")):
        files = {path.name: server.upload(path)}
        assert f"{path.name} {clue}" in server.refusal(
            "/api/create", model="no", files=files, stream=False
        )
    unknown = {"token_embd": (np.zeros((128, 18), np.uint8), Kind.Q1_0)}
    sizes = {"block_count": 1, "embedding_length": 128, "attention.head_count": 1}
    for path, clue in (
        (random_llama(tmp_path / "a.gguf", architecture="mamba"), "family 'mamba'"),
        (write_llama(tmp_path / "b.gguf", unknown, sizes), "as Q1_0"),
        (write_llama(tmp_path / "c.gguf", {}, {}), "lacks llama.embedding_length"),
        (random_llama(tmp_path / "d.gguf", **{"tokenizer.ggml.pre": "novel"}), "'novel'"),
    ):
        message = server.refusal("/api/generate", model=server.create(path), prompt="x")
        assert clue in message and "\n" not in message
    assert "Paris" in server.generate(smol, QUESTION)["response"]
    assert "Traceback" not in server.log


def test_a_load_says_that_it_widened_a_format(server, tmp_path):
    model = server.create(random_llama(tmp_path / "m.gguf", Kind.TQ2_0))
    first, second = (server.generate(model, options={"num_predict": 1}) for _ in range(2))
    assert "TQ2_0" in first["warnings"][0] and "TQ2_0" in server.log and "warnings" not in second


@pytest.mark.parametrize(
    ("content", "clue"),
    [
        ('{"model": "m", "prompt": "café"}'.encode("cp1252"), "byte 29 .* not UTF-8"),
        (b"{model:m,prompt:hi}", "'{model:m,prompt:hi}'; if a shell took its quotes"),
        (b"'{model:", "if a shell took its quotes"),
        (b'{"model": "m" "prompt": "x"}', '"m" "prompt"'),
        (b"", "it is empty"),
    ],
)
def test_a_body_that_cannot_be_read_is_told_why(server, content, clue):
    reply = server.http.post("/api/generate", content=content)
    assert reply.status_code == 400 and re.search(clue, reply.json()["error"])


def test_a_byte_without_a_token_reaches_the_model_as_an_escape(server, smol):
    tokens = server.ok("/api/tokenize", model=smol, text="a\x04b é\U00040000")["tokens"]
    assert server.ok("/api/detokenize", model=smol, tokens=tokens)["text"] == r"a\x04b é\U00040000"
