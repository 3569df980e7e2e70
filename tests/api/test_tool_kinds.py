"""The kinds of tools, items and blocks that Codex, Claude Code and the SDKs send."""

import json

import pytest
from anthropic import types as anthropic_types
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import CompactedResponse, Response, ResponseStreamEvent

from support.clients import anthropic_client, valid
from support.mangling import variants
from support.replies import tool
from support.server import AGENT_TEMPLATE, events, user

HELLO = [user("Hello")]
EMPTY = {"type": "object", "properties": {}}
PICTURE = "data:image/png;base64,AAAA"


def caller(server, name, arguments, **fields):
    call = json.dumps({"name": name, "arguments": arguments})
    return server.scripted("<call>", call, "</call>", template=AGENT_TEMPLATE, **fields)


@pytest.fixture(scope="module")
def talker(server):
    return server.scripted("<think>", "hm", "</think>", "Hi.", template=AGENT_TEMPLATE)


def shown(server, path, **body):
    """The prompt that a request gives the model, and its reply."""
    reply = server.http.post(path, json=body, headers={"X-Wherry-Trace": "prompt"})
    assert reply.status_code == 200, reply.text
    trace = server.http.get(f"/api/traces/{reply.headers['Request-Id']}").json()
    return trace["prompt"]["text"], reply.json()


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": EMPTY, **fields}


SPACE = {
    "type": "namespace",
    "name": "mcp__sea",
    "description": "Tides.",
    "tools": [function("ebb")],
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": EMPTY}
PATCH = {"type": "create_file", "path": "a", "diff": "+b"}
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "go"'}


@pytest.mark.parametrize(
    ("offered", "name", "arguments", "item"),
    [
        (
            SPACE,
            "mcp__sea__ebb",
            {},
            {"type": "function_call", "name": "ebb", "namespace": "mcp__sea"},
        ),
        (SPACE, "ebb", {}, {"type": "function_call", "name": "ebb", "namespace": "mcp__sea"}),
        (SPACE, "Flood", {}, {"type": "function_call", "name": "Flood"}),
        (
            {"type": "custom", "name": "p", "format": LARK},
            "p",
            {"input": "go\n" * 40},
            {"type": "custom_tool_call", "input": "go\n" * 40},
        ),
        (
            SEARCH,
            "tool_search",
            {"query": "q"},
            {"type": "tool_search_call", "arguments": {"query": "q"}},
        ),
        (
            {"type": "shell"},
            "shell",
            {"commands": ["ls"]},
            {"type": "shell_call", "action": {"commands": ["ls"]}},
        ),
        (
            {"type": "shell"},
            "shell",
            {"commands": "ls"},
            {"type": "function_call", "name": "shell"},
        ),
        ({"type": "local_shell"}, "local_shell", {"command": ["ls"]}, {"type": "local_shell_call"}),
        (
            {"type": "apply_patch"},
            "apply_patch",
            PATCH,
            {"type": "apply_patch_call", "operation": PATCH},
        ),
    ],
)
def test_a_call_comes_back_as_its_tools_kind_and_is_taken_back(
    server, offered, name, arguments, item
):
    body = {"model": caller(server, name, arguments), "tools": [offered]}
    sent = events(server.post("/v1/responses", **body, input=HELLO, stream=True))
    (call,) = sent[-1]["response"]["output"]
    assert item.items() <= call.items()
    valid(ResponseStreamEvent, sent)
    result = {
        "type": f"{call['type'].removesuffix('_call')}_call_output",
        "call_id": call["call_id"],
        "output": "done",
    }
    prompt, reply = shown(server, "/v1/responses", **body, input=[*HELLO, call, result])
    assert "<|im_start|>tool done" in prompt and "warnings" not in reply
    assert all(json.dumps(value, separators=(",", ":")) in prompt for value in arguments.values())


def test_a_deferred_tool_is_offered_once_it_is_found(server, talker):
    tools = [SEARCH, function("late", defer_loading=True), {"type": "web_search"}]
    prompt, reply = shown(server, "/v1/responses", model=talker, tools=tools, input=HELLO)
    assert '"late"' not in prompt and "web_search" in reply["warnings"][0]
    search = {"type": "tool_search_call", "call_id": "c", "arguments": {}}
    found = {"type": "tool_search_output", "call_id": "c", "tools": [tools[1], SPACE]}
    update = {"type": "configuration_update", "tools": {"remove": [{"type": "tool_search"}]}}
    prompt, _ = shown(
        server, "/v1/responses", model=talker, tools=tools, input=[*HELLO, search, found, update]
    )
    offers = prompt.split("<|im_start|>")[0]
    assert (
        all(word in offers for word in ('"late"', "mcp__sea__ebb", "Tides."))
        and "search" not in offers
    )


def test_claude_codes_search_for_tools_and_anthropics_own_tools(server, talker):
    tools = [
        {"name": n, "input_schema": EMPTY, "defer_loading": n != "find"}
        for n in ("find", "late", "never")
    ]
    tools += [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "mcp_toolset", "mcp_server_name": "s"},
    ]
    use = {"type": "tool_use", "id": "c", "name": "find", "input": {}}
    result = {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": [{"type": "tool_reference", "tool_name": "late"}],
    }
    messages = [*HELLO, {"role": "assistant", "content": [use]}, user([result])]
    prompt, _ = shown(
        server, "/v1/messages", model=talker, max_tokens=9, tools=tools, messages=messages
    )
    assert '"late"' in prompt and '"restart"' in prompt and "never" not in prompt


def test_every_block_that_holds_text_reaches_the_model(server, talker):
    def text(words):
        return {"type": "text", "text": words}

    asked = [
        {
            "type": "document",
            "title": "w1",
            "source": {"type": "text", "media_type": "text/plain", "data": "w2"},
        },
        {"type": "document", "source": {"type": "content", "content": [text("w3")]}},
        {"type": "search_result", "title": "w4", "source": "w5", "content": [text("w6")]},
    ]
    hit = {"type": "web_search_result", "title": "w8", "url": "u", "encrypted_content": "secret"}
    answered = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "w7"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [hit]},
        text("w9"),
    ]
    messages = [
        *(
            user("secret"),
            {"role": "assistant", "content": [{"type": "compaction", "content": "w0"}]},
        ),
        *(user(asked), {"role": "assistant", "content": answered}),
        {"role": "system", "content": "secret", "clear_at": "next_user_message"},
        *HELLO,
    ]
    prompt, _ = shown(server, "/v1/messages", model=talker, max_tokens=9, messages=messages)
    places = [prompt.index(f"w{n}") for n in range(10)]
    assert places == sorted(places) and "secret" not in prompt


def loops(arguments, picture):
    """By route: a conversation with a call and its result, which may be a picture."""
    call = {"id": "c", "type": "function", "function": {"name": "see", "arguments": arguments}}
    calling, result = (
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c"},
    )
    use = {"type": "tool_use", "id": "c", "name": "see", "input": arguments}
    block = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "image"}] * picture}
    output = {
        "type": "function_call_output",
        "call_id": "c",
        "output": [{"type": "input_image"}] * picture,
    }
    return {
        "/api/chat": {"messages": [*HELLO, calling, result | {"images": ["AAAA"] * picture}]},
        "/v1/chat/completions": {
            "messages": [*HELLO, calling, result | {"content": [{"type": "image_url"}] * picture}]
        },
        "/v1/responses": {
            "input": [*HELLO, {"type": "function_call", "call_id": "c", **call["function"]}, output]
        },
        "/v1/messages": {
            "messages": [*HELLO, {"role": "assistant", "content": [use]}, user([block])],
            "max_tokens": 9,
        },
    }


@pytest.mark.parametrize("path", loops("", False))
def test_neither_a_screenshot_nor_a_cut_off_call_ends_a_run(server, talker, path):
    prompt, reply = shown(server, path, model=talker, stream=False, **loops("{}", True)[path])
    assert "an image, which you cannot see" in prompt and "(image)" in reply["warnings"][0]
    for model in (talker, *(server.create(talker, renderer=r) for r in ("qwen3.5", "gemma4"))):
        prompt, _ = shown(
            server, path, model=model, stream=False, **loops('{"path": "a', False)[path]
        )
        assert '{"path": "a' in prompt


def test_a_picture_from_another_agent_is_named_in_a_warning(server, talker):
    item = {"type": "agent_message", "author": "scout", "content": [{"type": "input_image"}]}
    prompt, reply = shown(server, "/v1/responses", model=talker, stream=False, input=[item])
    assert "From scout" in prompt and "(image)" in reply["warnings"][0]


def test_chat_takes_custom_tools_and_the_older_functions(server):
    body = {"model": caller(server, "p", {"input": "go"}), "messages": HELLO}
    tools = [{"type": "custom", "custom": {"name": "p"}}]
    (reply,) = valid(ChatCompletion, [server.ok("/v1/chat/completions", **body, tools=tools)])
    assert reply.choices[0].message.tool_calls[0].custom.input == "go"
    again = [*HELLO, reply.choices[0].message.to_dict(), {"role": "tool", "content": "ok"}]
    assert (
        '{"input":"go"}' in shown(server, "/v1/chat/completions", **body | {"messages": again})[0]
    )
    (choice,) = server.ok("/v1/chat/completions", **body, functions=[{"name": "p"}])["choices"]
    assert (choice["finish_reason"], choice["message"]["function_call"]["name"]) == (
        "function_call",
        "p",
    )


def test_no_mangled_tool_item_or_block_gives_a_500(server, talker):
    text, search = {"type": "text", "text": "a"}, {"type": "tool_search_output", "tools": [SPACE]}
    payload = {"type": "ollama_compaction", "version": 1, "summary": "s", "retained": HELLO}
    items = [
        *(search, {"type": "compaction", "encrypted_content": json.dumps(payload)}),
        {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "a"}]},
        {"type": "configuration_update", "tools": {"remove": [function("ebb")]}},
    ]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "p"}]}
    blocks = [
        {"type": "document", "source": {"type": "content", "content": [text]}},
        {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "f"}]},
        {"type": "tool_addition", "tool": {"definition": {"name": "f", "input_schema": {}}}},
    ]
    custom = {"name": "p", "format": {"grammar": {"definition": "d"}}}
    calling = {"role": "assistant", "tool_calls": [{"custom": {"name": "p", "input": "i"}}]}
    for path, body in {
        "/v1/responses": {
            "input": items,
            "tools": [{"type": "custom", **custom}],
            "tool_choice": choice,
        },
        "/v1/messages": {"messages": [user(blocks)], "max_tokens": 1},
        "/v1/chat/completions": {
            "messages": [calling],
            "tools": [{"type": "custom", "custom": custom}],
        },
    }.items():
        server.ok(path, model=talker, **body)
        for label, case in variants(body, path):
            response = server.post(path, model=talker, **case)
            assert response.status_code < 500, (label, response.text)


def test_what_agents_send_in_every_turn_gets_no_warning(server, talker):
    usual = {
        "model": talker,
        "include": ["x"],
        "prompt_cache_key": "k",
        "client_metadata": {"a": 1},
    }
    usual |= {"metadata": {"user_id": "u"}, "service_tier": "auto"}
    reasoning = {"effort": "xhigh", "summary": "auto"}
    assert "warnings" not in server.ok("/v1/responses", **usual, input="x", reasoning=reasoning)
    usual |= {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    usual |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}
    assert "warnings" not in server.ok("/v1/messages", **usual, messages=HELLO, max_tokens=9)
    reply = server.ok("/v1/responses", model=talker, input="x", reasoning={"effort": "novel"})
    assert "'novel'" in reply["warnings"][0]


def test_replies_and_events_are_of_the_sdks_types(server):
    call = json.dumps({"name": "f", "arguments": {}})
    model = server.scripted(
        "<think>", "hm", "</think>", "Hi.", "<call>", call, template=AGENT_TEMPLATE
    )
    flat, chat = function("f", strict=False), {"messages": HELLO, "tools": [tool("f", EMPTY)]}
    ours = {"messages": HELLO, "max_tokens": 99, "tools": [{"name": "f", "input_schema": EMPTY}]}
    for path, body, whole, piece in (
        ("/v1/chat/completions", chat, ChatCompletion, ChatCompletionChunk),
        ("/v1/responses", {"input": "x", "tools": [flat]}, Response, ResponseStreamEvent),
        ("/v1/messages", ours, anthropic_types.Message, anthropic_types.RawMessageStreamEvent),
    ):
        valid(whole, [server.ok(path, model=model, **body)])
        assert len(valid(piece, events(server.post(path, model=model, stream=True, **body)))) > 3
    valid(ChatCompletion, [server.ok("/v1/chat/completions", model=model, **chat, top_logprobs=2)])
    valid(Completion, [server.ok("/v1/completions", model=model, prompt="x")])
    models = server.http.get("/v1/models").json()["data"]
    assert valid(Model, models) and valid(anthropic_types.ModelInfo, models)
    assert len(list(anthropic_client(server.url).models.list())) == len(models)
    broken = server.scripted(
        '<call>{"name": "f", "arguments": {"a": "' + "x" * 99, template=AGENT_TEMPLATE
    )
    sent = events(server.post("/v1/responses", model=broken, input="x", tools=[flat], stream=True))
    assert [e.sequence_number for e in valid(ResponseStreamEvent, sent)] == list(range(len(sent)))
    assert sent[-1]["type"] == "error"


def turn(id, output=None):
    call = {"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"}
    return [call] + [{"type": "function_call_output", "call_id": id, "output": output}] * bool(
        output
    )


def test_a_compaction_holds_the_summary_and_the_calls_in_progress(server):
    model = caller(server, "create_summary", {"summary": "So far."})
    history = [
        user("The task."),
        *turn("a", "old"),
        {"role": "assistant", "content": "Next."},
        *turn("b", "fresh"),
    ]
    reply = server.ok("/v1/responses/compact", model=model, input=history)
    (item,) = valid(CompactedResponse, [reply])[0].output
    payload = json.loads(item.encrypted_content)
    assert (payload["type"], payload["version"], payload["summary"]) == (
        "ollama_compaction",
        1,
        "So far.",
    )
    assert [m["content"] for m in payload["retained"]] == ["", "fresh"] and "warnings" not in reply
    older = reply["output"][0] | {"encrypted_content": json.dumps(payload | {"summary": "stale"})}
    prompt, _ = shown(server, "/v1/responses", model=model, input=[older, *reply["output"], *HELLO])
    assert prompt.index("tool So far.") < prompt.index("tool fresh") and "stale" not in prompt
    body = {"model": model, "input": [*history, {"type": "compaction_trigger"}], "stream": True}
    last = valid(ResponseStreamEvent, events(server.post("/v1/responses", **body)))[-1]
    assert last.response.output[0].encrypted_content == item.encrypted_content


def test_a_model_that_makes_no_call_is_taken_at_its_text_however_long_the_history(server):
    model = server.scripted("In short.", parameters={"num_ctx": 600})
    history = [{"role": role, "content": "word " * 20} for role in ("user", "assistant") * 6]
    reply = server.ok("/v1/responses/compact", model=model, input=history)
    assert json.loads(reply["output"][0]["encrypted_content"])["summary"] == "In short."
    assert reply["usage"]["input_tokens"] > 1200 and len(reply["warnings"]) == 1
    assert "nothing to compact" in server.refusal("/v1/responses/compact", model=model)
