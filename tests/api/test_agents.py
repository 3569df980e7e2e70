"""Tool calls, thinking and grammars from end to end, through each dialect's own client."""

import json
import re
from typing import NamedTuple

import anthropic
import ollama
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.clients import anthropic_client, openai_client
from support.replies import tool
from support.server import AGENT_TEMPLATE, events, user

NOTE = {"properties": {"text": {"type": "string"}, "n": {"type": "integer"}}, "required": ["n"]}
SHORT = {"properties": {"n": {"enum": [7, 8]}}, "required": ["n"]}
WRITTEN = ("note", {"n": 2, "text": "x}y <é>"})
HELLO = [user("Hello")]


class Answer(NamedTuple):
    thinking: str
    text: str
    calls: list


def by_ollama(server, model, tools=(), choice="auto", grammar=None, parallel=True):
    """Its client drops the fields and keywords that it does not know, so it only reads here."""
    body = {"tools": tools, "tool_choice": choice, "format": grammar}
    body["parallel_tool_calls"] = parallel
    lines = server.lines("/api/chat", model=model, messages=HELLO, **body)
    messages = [ollama.ChatResponse(**line).message for line in lines]
    return Answer(
        "".join(m.thinking or "" for m in messages),
        "".join(m.content for m in messages),
        [(c.function.name, c.function.arguments) for m in messages for c in m.tool_calls or ()],
    )


def by_chat(server, model, tools=(), choice="auto", grammar=None, parallel=True):
    state, body = ChatCompletionStreamState(), {"tools": tools, "response_format": grammar}
    for chunk in openai_client(server.url).chat.completions.create(
        model=model,
        messages=HELLO,
        tool_choice=choice,
        parallel_tool_calls=parallel,
        stream=True,
        extra_body=body,
    ):
        state.handle_chunk(chunk)
    message = state.current_completion_snapshot.choices[0].message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    return Answer(getattr(message, "reasoning", ""), message.content, calls)


def by_responses(server, model, tools=(), choice="auto", grammar=None, parallel=True):
    with openai_client(server.url).responses.stream(
        model=model,
        input=HELLO,
        tools=[flat(each) for each in tools],
        tool_choice=choice if isinstance(choice, str) else flat(choice),
        parallel_tool_calls=parallel,
        text={"format": grammar},
    ) as stream:
        reply = list(stream)[-1].response
    return Answer(
        "".join(item.summary[0].text for item in reply.output if item.type == "reasoning"),
        reply.output_text,
        [(c.name, json.loads(c.arguments)) for c in reply.output if c.type == "function_call"],
    )


def flat(each):
    return {"type": "function", **each["function"]}


def by_anthropic(
    server, model, tools=(), choice="auto", grammar=None, parallel=True, max_tokens=200
):
    functions = (each["function"] for each in tools)
    with anthropic_client(server.url).messages.stream(
        model=model,
        messages=HELLO,
        max_tokens=max_tokens,
        tools=[
            {"name": f["name"], "input_schema": f["parameters"], "strict": f.get("strict", False)}
            for f in functions
        ],
        tool_choice=(
            {"type": choice.replace("required", "any")}
            if isinstance(choice, str)
            else {"type": "tool", "name": choice["function"]["name"]}
        )
        | {"disable_parallel_tool_use": not parallel},
        extra_body={"output_config": {"format": grammar}},
    ) as stream:
        blocks = stream.get_final_message().content
    return Answer(
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        "".join(block.text for block in blocks if block.type == "text"),
        [(block.name, block.input) for block in blocks if block.type == "tool_use"],
    )


DIALECTS = (by_ollama, by_chat, by_responses, by_anthropic)
in_each_dialect = pytest.mark.parametrize("ask", DIALECTS)
# Each is a reply that thinks "hm", says "On it." and makes the call WRITTEN.
SCRIPTS = {
    "qwen3-thinking": (
        *("hm", "</think>", "\n\nOn it.\n", "<tool_call>"),
        *('\n{"name": "note", "arguments": {"n": 2, "te', 'xt": "x}y <é>"}}\n', "</tool_call>"),
    ),
    "qwen3.5": (
        *("hm\n", "</think>", "\n\nOn it.\n\n", "<tool_call>", "\n<function=note>\n<parameter=n"),
        *(">\n2\n</parameter>\n<parameter=text>\nx}y <é>\n</para", "meter>\n</function>\n"),
        "</tool_call>",
    ),
    "gemma4": (
        *("<|channel>", "thought\nhm", "<channel|>", "On it.", "<|tool_call>"),
        *("call:note{n:2,text:", '<|"|>', 'x}y <é><|"|>}', "<tool_call|>", "<|tool_response>", "!"),
    ),
    "glm-4.7": (
        *("hm", "</think>", "On it.", "<tool_call>", "note<arg_key>n</arg_key><arg_value>2</arg_"),
        *("value><arg_key>text</arg_key><arg_value>x}y <é></arg_value>", "</tool_call>"),
    ),
    "lfm2-thinking": (
        *("<think>", "hm", "</think>", "On it.<|tool_call_start|>[note(n=2, te"),
        "xt='x}y <é>')]<|tool_call_end|>",
    ),
    "nemotron-3-nano": (
        *("hm\n", "</think>", "\nOn it.\n", "<tool_call>", "\n<function=note>\n<parameter=n>\n2\n"),
        *("</parameter>\n<parameter=text>\nx}y <é>\n</parameter>\n</function>\n", "</tool_call>"),
    ),
    "harmony": (
        *("<|channel|>", "analysis", "<|message|>", "hm", "<|end|>", "<|start|>"),
        "assistant<|channel|>commentary<|message|>On it.<|end|><|start|>assistant",
        "<|channel|>commentary to=functions.note ",
        *("<|constrain|>", 'json<|message|>{"n":2,"text":"x}y <é>"}', "<|call|>", "!"),
    ),
}


@pytest.mark.parametrize("parser", SCRIPTS)
def test_a_model_with_only_a_placeholder_thinks_and_calls_in_its_format(server, parser):
    model = server.scripted(*SCRIPTS[parser], template="{{ .Prompt }}", parser=parser)
    assert {"tools", "thinking"} <= set(server.ok("/api/show", model=model)["capabilities"])
    assert "Does note." in server.render(model, HELLO, tools=[tool("note", NOTE)])
    for ask in DIALECTS:
        assert ask(server, model, [tool("note", NOTE)]) == ("hm", "On it.", [WRITTEN])


@pytest.mark.parametrize(
    ("renderer", "parser", "script", "wanted"),
    [
        (
            *("olmo3.1", "olmo3"),
            ['On it.<function_calls>note(n=2, text="x}y <é>")</function_calls>'],
            ("", "On it.", [WRITTEN]),
        ),
        ("olmo3-32b-think", "olmo3-think", ["hm", "</think>", "Yes."], ("hm", "Yes.", [])),
        (
            *("deepseek3.1", "deepseek3"),
            [
                *(
                    "hm",
                    "</think>",
                    "On it.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>note<｜tool▁sep｜>",
                ),
                '{"n":2,"text":"x}y <é>"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
            ],
            ("hm", "On it.", [WRITTEN]),
        ),
    ],
)
def test_a_renderer_and_a_parser_of_two_names(server, renderer, parser, script, wanted):
    model = server.scripted(*script, template="{{ .Prompt }}", renderer=renderer, parser=parser)
    assert by_ollama(server, model, [tool("note", NOTE)] * len(wanted[2])) == wanted


def test_a_renderer_replaces_the_placeholder_and_an_unknown_one_is_refused(server):
    base = server.scripted("a", template="{{ .Prompt }}", keys={"tokenizer.chat_template": None})
    model = server.create(base, renderer="gemma4", parser="gemma4")
    assert server.render(model, [user("q")], think=False) == (
        "<bos><|turn>user\nq<turn|>\n<|turn>model\n"
    )
    for field in ("renderer", "parser"):
        model = server.create(base, **{field: "novel"})
        message = server.refusal("/api/chat", model=model, messages=HELLO)
        assert f"{field.upper()} 'novel'" in message and "qwen3-coder" in message
        assert server.generate(model, raw=True)["response"] == "a"


XML_JINJA = (
    "{% if tools %}{{ tools | tojson }} <tool_call><function=f><parameter=p>{% endif %}"
    "{% for m in messages %}{{ m.content }}{% endfor %}<|im_start|>"
)


@pytest.fixture(scope="module", params=["jinja", "go"])
def careless(request, server):
    """It greets, and then writes a call that does not fit SHORT."""
    if request.param == "go":
        script = ("Hi.", "<call>", '{"name": "b", "arguments": {"n": 1}}</call>')
        return server.scripted(*script, template=AGENT_TEMPLATE, parameters={"num_predict": 150})
    script = ("Hi.", "<tool_call>", "<function=b><parameter=n>1</parameter></function>")
    keys = {"tokenizer.chat_template": XML_JINJA}
    return server.scripted(*script, keys=keys, parameters={"num_predict": 150})


@in_each_dialect
def test_tool_choice_and_strict_are_enforced(server, careless, ask):
    tools = [tool(name, SHORT) for name in "ab"]
    assert ask(server, careless, tools) == ("", "Hi.", [("b", {"n": 1})])
    named = ask(server, careless, tools, {"type": "function", "function": {"name": "b"}})
    assert (named.text, [name for name, _ in named.calls]) == ("", ["b"])
    required = ask(server, careless, tools, "required", parallel=False)
    assert (required.text, len(required.calls)) == ("", 1)
    unwanted = ask(server, careless, tools, "none")
    assert not unwanted.calls and "call>" not in unwanted.text
    tools[1]["function"]["strict"] = True
    strict = ask(server, careless, tools, parallel=False)
    assert strict.text == "Hi."
    for answer in (named, required, strict):
        assert answer.calls and all(arguments["n"] in (7, 8) for _, arguments in answer.calls)


@pytest.fixture(scope="module")
def thinker(server):
    """It ends its turn before it ends its thought."""
    return server.scripted("hm", "</thin", renderer="qwen3.5", parameters={"num_predict": 40})


@in_each_dialect
def test_grammars_hold_after_thinking(server, thinker, ask):
    for syntax, definition in (("regex", r"\d-[ab]"), ("lark", 'start: /[0-9]/ "-" ("a" | "b")')):
        grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
        answer = ask(server, thinker, grammar=grammar)
        assert answer.thinking == "hm</thin" and re.fullmatch("[0-9]-[ab]", answer.text)


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"choice": ['a "b"', "c/d"]}, 'a "b"|c/d'),
        ({"regex": "[x-z]"}, "[x-z]"),
        ({"json": json.dumps(SHORT | {"type": "object"})}, r'\{"n": ?[78].*'),
    ],
)
def test_vllms_spelling_of_a_format(server, thinker, outputs, pattern):
    body = {"model": thinker, "messages": HELLO, "reasoning_effort": "none"}
    reply = server.ok("/v1/chat/completions", **body, structured_outputs=outputs)
    assert re.fullmatch(pattern, reply["choices"][0]["message"]["content"], re.DOTALL)


@pytest.mark.parametrize(
    ("path", "fields", "clue"),
    [
        ("/api/chat", {"format": {"regex": "(a"}}, "unclosed group"),
        ("/api/chat", {"format": {"lark": 5}}, "a text as its definition"),
        ("/api/chat", {"tool_choice": "required"}, "not in tools"),
        ("/v1/chat/completions", {"tool_choice": "always"}, "tool_choice cannot be"),
        ("/v1/chat/completions", {"tool_choice": tool("other", {})}, "not in tools"),
        ("/v1/chat/completions", {"response_format": {"type": "xml"}}, "cannot be 'xml'"),
        (
            "/v1/chat/completions",
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
            "more than one format",
        ),
        ("/v1/messages", {"output_config": {"format": {"type": "json_schema"}}}, "lacks"),
        ("/v1/messages", {"output_config": {"format": {"type": "grammar"}}}, "regex or lark"),
    ],
)
def test_a_demand_that_cannot_be_met_is_refused(server, thinker, path, fields, clue):
    assert clue in server.refusal(path, model=thinker, messages=HELLO, max_tokens=9, **fields)


def test_a_tools_schema_reaches_the_prompt_whole(server, careless):
    keywords = {"anyOf": [{"const": "fish"}, {"minimum": 3}]}
    schema = {"properties": {"n": keywords}, "additionalProperties": False}
    prompt = server.render(careless, HELLO, tools=[tool("a", schema)])
    assert all(word in prompt for word in ("anyOf", "const", "minimum", "additionalProperties"))


LINES = [f"line {n} " * 160 for n in range(16)]


@pytest.fixture(scope="module")
def writer(server):
    opening = '<call>{"name": "note", "arguments": {"n": 1, "text": "'
    return server.scripted(opening, *LINES, '"}}</call>', template=AGENT_TEMPLATE)


def test_a_long_argument_streams_as_it_is_written(server, writer):
    body = {"model": writer, "messages": HELLO, "stream": True, "max_tokens": 99}
    sent = events(
        server.post("/v1/messages", **body, tools=[{"name": "note", "input_schema": NOTE}])
    )
    pieces = [e["delta"]["partial_json"] for e in sent if e["type"] == "content_block_delta"]
    assert len(pieces) > len(LINES)
    for ask in DIALECTS:
        answer = ask(server, writer, [tool("note", NOTE)])
        assert answer.calls == [("note", {"n": 1, "text": "".join(LINES)})]


@pytest.mark.parametrize("stops_itself", [False, True])
def test_a_call_that_breaks_off_can_never_be_run(server, writer, stops_itself):
    opening = '<call>{"name": "note", "arguments": {"n": 1, "text": "'
    model = server.create(writer, parameters={"num_predict": 3})
    if stops_itself:
        model = server.scripted(opening, *LINES[:2], template=AGENT_TEMPLATE)
    tools, text = [tool("note", NOTE)], opening + "".join(LINES[:2])
    assert by_ollama(server, model, tools) == ("", text, [])
    body = {"model": model, "messages": HELLO, "tools": tools}
    (whole,) = server.ok("/v1/chat/completions", **body)["choices"]
    assert whole["message"]["content"] == text and "tool_calls" not in whole["message"]
    *chunks, last = events(server.post("/v1/chat/completions", **body, stream=True))
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"]["tool_calls"]]
    assert "".join(call["function"]["arguments"] for call in calls).endswith(LINES[1])
    assert "broke off" in last["error"]["message"]
    body = {"model": model, "stream": True}
    sent = events(server.post("/v1/responses", **body, input=HELLO, tools=[flat(*tools)]))
    assert sent[-1]["type"] == "error" and not any("done" in event["type"] for event in sent)
    with pytest.raises(openai.APIError, match="broke off"):
        by_chat(server, model, tools)
    with pytest.raises(anthropic.APIError, match="broke off"):
        by_anthropic(server, model, tools, max_tokens=200 if stops_itself else 3)


def unique_ones(count):
    """Only one of them is unique, which no grammar can tell."""
    tags = {"items": {"const": 1}, "minItems": count, "maxItems": count, "uniqueItems": True}
    return {
        "type": "object",
        "properties": {"tags": {"type": "array"} | tags},
        "required": ["tags"],
    }


def test_a_forced_call_that_fails_its_whole_schema_is_an_error(server):
    model = server.scripted("Hi.", template=AGENT_TEMPLATE, parameters={"num_predict": 200})
    for ask in DIALECTS:
        answer = ask(server, model, [tool("tag", unique_ones(1))], "required", parallel=False)
        assert answer.calls == [("tag", {"tags": [1]})]
    # The longer one has been sent in part by then.
    for tools in ([tool("tag", unique_ones(count))] for count in (2, 40)):
        body = {"model": model, "messages": HELLO, "tools": tools, "tool_choice": "required"}
        assert "$.tags" in server.refusal("/api/chat", 422, **body, stream=False)
        with pytest.raises(openai.APIError, match="non-unique"):
            by_chat(server, model, tools, "required")
        with pytest.raises(anthropic.APIError, match="non-unique"):
            by_anthropic(server, model, tools, "required")


def test_a_format_is_checked_against_its_whole_schema_too(server):
    model, closed = server.scripted("Hi."), {"additionalProperties": False}
    reply = server.generate(model, format=unique_ones(1) | closed)
    assert json.loads(reply["response"]) == {"tags": [1]}
    lines = server.lines("/api/generate", model=model, prompt="x", format=unique_ones(2) | closed)
    assert "non-unique" in lines[-1]["error"]


def test_a_schema_may_have_many_optional_properties(server):
    schema = {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(2000)}}
    model = server.scripted('{"p', '1999": 1}')
    assert json.loads(server.generate(model, format=schema)["response"]) == {"p1999": 1}
