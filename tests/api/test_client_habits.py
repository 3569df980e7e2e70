"""What other clients send, and wait for, though Ollama's own never does."""

import json
import re
import sys

import anthropic
import pytest
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from support.clients import anthropic_client, valid
from support.ggufs import random_llama
from support.replies import tool
from support.server import AGENT_TEMPLATE, Server, events, user

HELLO = [user("Hello")]
JINJA = (
    "jinja{% if tools %}{{ tools | tojson }}<tool_call>{% endif %}"
    "{% for m in messages %}{{ m | tojson }}{% endfor %}<|im_start|>"
)


def capitalised(value, key=""):
    if isinstance(value, list):
        return list(map(capitalised, value))
    if not isinstance(value, dict):
        return value
    is_data = key in ("properties", "arguments")
    return {k if is_data else k.title(): capitalised(v, k) for k, v in value.items()}


def test_capitalised_keys_are_read_at_every_depth_but_in_data(server):
    model, schema = (
        server.scripted("a", template=AGENT_TEMPLATE),
        {"properties": {"Name": {"type": "string"}}},
    )
    call = {"function": {"name": "f", "arguments": {"Name": "x"}}}
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "y"},
    ]
    body = {
        "model": model,
        "messages": messages,
        "tools": [tool("f", schema)],
        "_debug_render_only": True,
    }
    for path in ("/api/chat", "/v1/chat/completions"):
        wanted = server.ok(path, **body)["_debug_info"]
        assert server.ok(path, **capitalised(body))["_debug_info"] == wanted
        assert '{"Name":"x"}' in wanted["rendered_template"]


def test_settings_out_of_range_are_fitted_with_a_warning(server):
    reply = server.generate(
        server.scripted("a"), options={"top_k": 40.5, "top_p": 1.5, "min_p": -1}
    )
    assert [warning.split("and ")[-1] for warning in reply["warnings"]] == [
        f"{n} was used" for n in (40, 1, 0)
    ]


def test_vllms_sampling_fields_work(server, tmp_path):
    body = {"model": server.create(random_llama(tmp_path / "m.gguf", width=64)), "messages": HELLO}

    def text(**fields):
        reply = server.ok("/v1/chat/completions", **body, max_tokens=20, seed=1, **fields)
        assert "warnings" not in reply
        return reply["choices"][0]["message"]["content"]

    assert text() != text(temperature=0) == text(top_k=1) == text(min_p=1)


def test_a_suppressed_token_is_never_written(server):
    model = server.scripted("a", "b", "c", keys={"tokenizer.ggml.suppress_tokens": [1, 10**6]})
    assert "b" not in server.generate(model, options={"num_predict": 4})["response"]


def test_an_overflow_is_told_in_the_words_that_clients_look_for(server):
    model = server.scripted("a", loops=True, parameters={"num_ctx": 64})
    message = server.refusal("/v1/chat/completions", model=model, messages=[user("x" * 99)])
    assert "this model's maximum context length is 64 tokens" in message
    assert re.search(r"prompt is too long\D*\d+ tokens > 64", message)
    for most, reason in ((99, "model_context_window_exceeded"), (2, "max_tokens")):
        reply = server.ok("/v1/messages", model=model, messages=HELLO, max_tokens=most)
        assert reply["stop_reason"] == reason


def test_the_sdks_do_not_try_again_what_cannot_fit(tmp_path):
    with Server(tmp_path, WHERRY_MEMORY="1000") as server:
        client = anthropic_client(server.url).with_options(max_retries=2)
        with pytest.raises(anthropic.APIStatusError) as refusal:
            client.messages.create(model=server.scripted("a"), messages=HELLO, max_tokens=1)
    assert refusal.value.status_code == 507 and refusal.value.request_id
    assert refusal.value.request.headers["x-stainless-retry-count"] == "0"


def test_every_stream_has_heartbeats_while_its_prompt_is_read(tmp_path, smol_gguf):
    quick = "import wherry.api.endpoint as e, runpy; e.HEARTBEAT_SECONDS = 0.01; "
    quick += "runpy.run_module('wherry', run_name='__main__')"
    with Server(tmp_path, [sys.executable, "-c", quick]) as server:
        model = server.create(smol_gguf, parameters={"num_predict": 1, "temperature": 0})

        def ask(path, **body):
            text = f"{path} {'word ' * 300} Say yes."
            body |= {"prompt": text, "input": text, "messages": [user(text)], "max_tokens": 1}
            return server.post(path, model=model, stream=True, **body)

        first, second, *_ = valid(ChatCompletionChunk, events(ask("/v1/chat/completions")))
        assert first.choices[0].delta.role and second.choices[0].delta.content == ""
        sent = valid(ResponseStreamEvent, events(ask("/v1/responses")))
        assert [e.sequence_number for e in sent] == list(range(len(sent)))
        assert [e.type for e in sent].count("response.in_progress") > 1
        assert events(ask("/v1/messages"))[1] == {"type": "ping"}
        assert json.loads(ask("/api/chat").text.splitlines()[0])["message"]["content"] == ""
        first = ask("/api/generate").text.splitlines()[0]
        assert first.startswith(" ") and json.loads(first)["model"]
        assert ask("/v1/chat/completions", options={"num_ctx": 64}).status_code == 400


def test_the_files_template_serves_the_tools_that_a_go_template_has_no_place_for(server):
    keys, tools = {"tokenizer.chat_template": JINJA}, [tool("f", {})]
    plain = server.scripted("a", keys=keys, template="go {{ .Prompt }}")
    assert "tools" in server.ok("/api/show", model=plain)["capabilities"]
    assert server.render(plain, HELLO) == "go Hello"
    assert server.render(plain, HELLO, tools=tools).startswith("jinja[")
    assert server.render(plain, [*HELLO, {"role": "tool", "content": "y"}]).startswith("jinja{")
    assert server.render(
        server.create(plain, template=AGENT_TEMPLATE), HELLO, tools=tools
    ).startswith("tool ")


def test_declared_capabilities_are_kept_and_served(server, tmp_path):
    call = '{"name": "f", "arguments": {}}'
    base = server.scripted("<think>", "hm", "</think>", "<tool_call>", call, capabilities=["tools"])
    (tmp_path / "Modelfile").write_text(
        f"FROM {base}\nCAPABILITY thinking\ncapability tools\nCAPABILITY vision"
    )
    done = server.cli("create", "declared", cwd=tmp_path)
    assert not done.returncode and b"vision is stored" in done.stderr
    shown = server.ok("/api/show", model="declared")
    assert re.findall("CAPABILITY (.*)", shown["modelfile"]) == ["tools", "thinking", "vision"]
    assert shown["capabilities"] == ["completion", "tools", "thinking"]
    message = server.chat("declared", HELLO, tools=[tool("f", {})])["message"]
    assert (message["thinking"], message["tool_calls"][0]["function"]["name"]) == ("hm", "f")
    assert "Does f." in server.render("declared", HELLO, tools=[tool("f", {})])
    assert "no capability" in server.refusal(
        "/api/create", model="x", capabilities=["fly"], **{"from": base}
    )
