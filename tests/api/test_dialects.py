"""The OpenAI and Anthropic routes, through their makers' clients."""

import asyncio
import json

import anthropic
import openai
import pytest

from wherry.api import endpoint
from wherry.api.anthropic.messages import DIALECT
from wherry.api.context import ServerState
from wherry.api.observability.trace import HttpTrace
from wherry.api.observability.tracer import Tracer
from wherry.service.service import Service

from support.clients import anthropic_client, openai_client
from support.server import AGENT_TEMPLATE, events, user
from support.stores import store_at

PLACE = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Lima"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PLACE}}
    for name in ("rain", "tide")
]
CALLS = (
    '<call>{"name": "rain", "arguments": {"city": "Oslo"}}</call>',
    '<call>{"name": "tide", "arguments": {}}</call>',
)
HELLO = [user("Hello")]


@pytest.fixture(scope="module")
def gpt(server):
    return openai_client(server.url)


@pytest.fixture(scope="module")
def claude(server):
    return anthropic_client(server.url)


@pytest.fixture(scope="module")
def caller(server):
    return server.scripted(
        "<think>", "hm", "</think>", "One", " moment.", *CALLS, template=AGENT_TEMPLATE
    )


def test_n_gives_different_replies_that_a_seed_repeats(gpt, smol):
    request = {"model": smol, "messages": [user("Invent a boat's name. " * 5)], "n": 3, "seed": 1}
    request |= {"temperature": 1.5, "max_completion_tokens": 5, "max_tokens": 50, "user": "ann"}
    reply = gpt.chat.completions.create(**request)
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(texts)) == 3 and reply.usage.completion_tokens == 15
    streamed = [""] * 3
    *chunks, last = gpt.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    for (choice,) in (chunk.choices for chunk in chunks):
        streamed[choice.index] += choice.delta.content
    assert streamed == texts
    assert last.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 1


def test_logit_bias(server, gpt, smol):
    (token,) = server.ok("/api/tokenize", model=smol, text=" fish")["tokens"]
    reply = gpt.chat.completions.create(
        model=smol, messages=HELLO, logit_bias={token: 100}, max_tokens=2
    )
    assert reply.choices[0].message.content == " fish fish"
    with pytest.raises(openai.BadRequestError, match="not a token"):
        gpt.chat.completions.create(model=smol, messages=HELLO, logit_bias={10**6: 1})


def test_the_models_own_temperature_holds(gpt, smol):
    reply = gpt.chat.completions.create(model=smol, messages=[user("Invent a word.")], n=3)
    assert len({choice.message.content for choice in reply.choices}) == 1


def test_two_streamed_calls(gpt, caller):
    choices = [
        c.choices[0]
        for c in gpt.chat.completions.create(model=caller, messages=HELLO, tools=TOOLS, stream=True)
    ]
    calls = [call for choice in choices for call in choice.delta.tool_calls or []]
    assert [(call.index, call.function.name) for call in calls] == [(0, "rain"), (1, "tide")]
    assert calls[0].id != calls[1].id and choices[-1].finish_reason == "tool_calls"


def test_tool_choice_is_enforced(server, gpt, claude, smol, caller):
    request = {
        "model": server.create(smol, template=AGENT_TEMPLATE),
        "messages": HELLO,
        "max_tokens": 60,
    }
    for choice, names in (("required", ("rain", "tide")), (TOOLS[1], ("tide",))):
        (call,) = (
            gpt.chat.completions.create(**request, tools=TOOLS, tool_choice=choice)
            .choices[0]
            .message.tool_calls
        )
        assert call.function.name in names and json.loads(call.function.arguments)["city"] in (
            "Oslo",
            "Lima",
        )
    tools = [{"name": "rain", "input_schema": PLACE}]
    assert (
        claude.messages.create(**request, tools=tools, tool_choice={"type": "any"}).stop_reason
        == "tool_use"
    )
    reply = gpt.chat.completions.create(
        model=caller, messages=HELLO, tools=TOOLS, tool_choice="none", max_tokens=20
    )
    assert not reply.choices[0].message.tool_calls
    assert "<call>" not in reply.choices[0].message.content


def test_a_prompt_that_is_too_long_is_refused_not_cut(server, gpt, claude):
    model, messages = server.scripted("a", parameters={"num_ctx": 64}), [user("x" * 99), user("y")]
    with pytest.raises(openai.BadRequestError) as caught:
        gpt.chat.completions.create(model=model, messages=messages, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError):
        gpt.responses.create(model=model, input=messages)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(model=model, messages=messages, max_tokens=1)
    assert claude.messages.count_tokens(model=model, messages=messages).input_tokens > 100
    assert gpt.chat.completions.create(
        model=model, messages=messages, extra_body={"options": {"num_ctx": 256}}
    ).usage


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_take_several_prompts_with_echo_or_logprobs(server, gpt):
    model = server.scripted("a", "bc")
    reply = gpt.completions.create(model=model, prompt=["1", "2"], n=2, echo=True)
    assert [choice.text for choice in reply.choices] == ["1abc", "1abc", "2abc", "2abc"]
    logprobs = gpt.completions.create(model=model, prompt="1", logprobs=2).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["a", "bc"], [0, 1])


def test_a_model_with_a_slash_and_the_developer_role(server, gpt):
    name = server.scripted("a", name="crew/boat:v1")
    assert gpt.models.retrieve(name).owned_by == "crew"
    body = {
        "model": name,
        "messages": [{"role": "developer", "content": "x"}],
        "_debug_render_only": True,
    }
    assert (
        "system\nx" in server.ok("/v1/chat/completions", **body)["_debug_info"]["rendered_template"]
    )


def test_responses_stream_adds_up_to_the_whole(server, gpt, caller):
    request = {
        "model": caller,
        "input": "Hi",
        "tools": [{"type": "function", **t["function"]} for t in TOOLS],
    }
    with gpt.responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    for reply in (streamed, gpt.responses.create(**request)):
        assert [item.type for item in reply.output] == [
            "reasoning",
            "message",
            *["function_call"] * 2,
        ]
        assert (reply.output[0].summary[0].text, reply.output_text) == ("hm", "One moment.")
        assert reply.usage.output_tokens_details.reasoning_tokens == 2
    assert reply.usage.input_tokens_details.cached_tokens == (reply.usage.input_tokens - 1) & -16
    last = events(server.post("/v1/responses", **request, max_output_tokens=4, stream=True))[-1]
    assert (last["type"], last["response"]["status"]) == ("response.incomplete", "incomplete")
    assert "stores no" in server.refusal("/v1/responses", **request, previous_response_id="resp_1")


def test_anthropic_blocks_and_stop_reasons(claude, caller):
    request = {"model": caller, "messages": HELLO, "max_tokens": 99}
    request["tools"] = [{"name": name, "input_schema": PLACE} for name in ("rain", "tide")]
    with claude.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for reply in (streamed, claude.messages.create(**request)):
        assert [block.type for block in reply.content] == [
            "thinking",
            "text",
            "tool_use",
            "tool_use",
        ]
        assert (reply.content[2].input, reply.stop_reason) == ({"city": "Oslo"}, "tool_use")
    stopped = claude.messages.create(**request, stop_sequences=["mom"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "mom")
    counted = claude.messages.count_tokens(model=caller, messages=HELLO, tools=request["tools"])
    assert counted.input_tokens == reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_a_billing_nonce_does_not_defeat_the_cache(claude, caller):
    for nonce in "12":
        system = [
            {"type": "text", "text": text}
            for text in (f"x-anthropic-billing-header: {nonce}", "Be brief.")
        ]
        usage = claude.messages.create(
            model=caller, system=system, messages=HELLO, max_tokens=1
        ).usage
    assert usage.input_tokens < 16 <= usage.cache_read_input_tokens


def test_pings_arrive_while_a_long_call_is_held_back(monkeypatch, tmp_path):
    monkeypatch.setattr(endpoint, "HEARTBEAT_SECONDS", 0.001)
    sent = []

    async def handler(_):
        async def lines():
            yield {"type": "message_start"}
            while sum(b"event: ping" in body for body in sent) < 3:
                await asyncio.sleep(0.001)
            yield {"type": "message_stop"}

        return endpoint.Stream(lines(), lambda: {"type": "ping"})

    async def send(message):
        sent.append(message.get("body", b""))

    server = ServerState(Service(store_at(tmp_path), None, None), None, Tracer(False))
    app = endpoint.Endpoint(handler, DIALECT, server)
    scope = {"type": "http", "method": "GET", "trace": HttpTrace("GET", "/", frozenset())}
    asyncio.run(asyncio.wait_for(app(scope, None, send), 60))
    assert b"message_stop" in b"".join(sent)
