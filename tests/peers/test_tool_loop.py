"""A real model picks a tool, is given its result and answers, through the makers' clients."""

import json

import pytest

from support.clients import anthropic_client, openai_client
from support.server import Server, user

# SmolLM2 was trained on lists of calls, but its own template has no place for tools.
MODELFILE = '''
PARAMETER temperature 0
PARAMETER repeat_penalty 1
PARAMETER num_predict 80
TEMPLATE """<|im_start|>system
You can call these functions:
<tools>{{ json .Tools }}</tools>
To call them, reply only with:
<tool_call>[{"name": "function_name", "arguments": {"argument": "value"}}]</tool_call><|im_end|>
{{ range .Messages }}{{ if eq .Role "tool" }}<|im_start|>user
The function returned: {{ .Content }}
Now answer my question in plain words.
{{- else }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if .ToolCalls }}<tool_call>[{{ range $i, $_ := .ToolCalls }}
{{- if $i }}, {{ end }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{- end }}]</tool_call>{{ end }}{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
'''
PLACE = {"type": "object", "properties": {"place": {"type": "string"}}, "required": ["place"]}
DESCRIPTIONS = {
    "high_tide": "Gives the time of the next high tide at a place.",
    "wind_speed": "Gives the wind speed at a place.",
}
FUNCTIONS = [{"name": n, "description": d, "parameters": PLACE} for n, d in DESCRIPTIONS.items()]
FACTS = {("high_tide", "Bergen"): "17:42", ("wind_speed", "Cork"): "23 knots"}
QUESTIONS = [
    ("When is the next high tide in Bergen?", "17:42"),
    ("What is the wind speed in Cork?", "23"),
]
MOST_TURNS = 3


@pytest.fixture(scope="module")
def url(tmp_path_factory, built):
    weights = built("HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q8_0")
    with Server(folder := tmp_path_factory.mktemp("loop")) as server:
        (folder / "Modelfile").write_text(f"FROM {weights}{MODELFILE}")
        assert server.cli("create", "smol", cwd=folder).returncode == 0
        server.create("smol", "xml", renderer="qwen3-coder")
        yield server.url


@pytest.fixture
def gpt(url):
    return openai_client(url)


@pytest.mark.parametrize(("question", "fact"), QUESTIONS)
def test_chat_completions(gpt, question, fact):
    messages, tools = [user(question)], [{"type": "function", "function": f} for f in FUNCTIONS]
    for _ in range(MOST_TURNS):
        reply = gpt.chat.completions.create(
            model="smol", messages=messages, tools=tools, user="ann"
        )
        messages.append(message := reply.choices[0].message)
        if reply.choices[0].finish_reason != "tool_calls":
            break
        read = reply.usage.prompt_tokens
        for call in message.tool_calls:
            result = FACTS[call.function.name, json.loads(call.function.arguments)["place"]]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert fact in message.content and reply.usage.prompt_tokens_details.cached_tokens >= read


@pytest.mark.parametrize(("question", "fact"), QUESTIONS)
def test_responses_with_strict_tools(gpt, question, fact):
    items, tools = [user(question)], [{"type": "function", "strict": True} | f for f in FUNCTIONS]
    for _ in range(MOST_TURNS):
        reply = gpt.responses.create(model="smol", input=items, tools=tools)
        items += reply.output
        if not (calls := [item for item in reply.output if item.type == "function_call"]):
            break
        for call in calls:
            result = FACTS[call.name, json.loads(call.arguments)["place"]]
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
    assert fact in reply.output_text


@pytest.mark.parametrize(("question", "fact"), QUESTIONS)
def test_anthropics_messages_streamed(url, question, fact):
    claude = anthropic_client(url)
    tools = [{"name": n, "description": d, "input_schema": PLACE} for n, d in DESCRIPTIONS.items()]
    messages = [user(question)]
    for _ in range(MOST_TURNS):
        with claude.messages.stream(
            model="smol", messages=messages, tools=tools, max_tokens=80
        ) as stream:
            reply = stream.get_final_message()
        if reply.stop_reason != "tool_use":
            break
        results = [
            {"type": "tool_result", "tool_use_id": b.id, "content": FACTS[b.name, b.input["place"]]}
            for b in reply.content
            if b.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, user(results)]
    assert reply.stop_reason == "end_turn" and fact in reply.content[0].text


@pytest.mark.parametrize("model", ["smol", "xml"])
def test_a_greeting_gets_the_call_that_is_named_and_a_question_none(gpt, model):
    tools = [{"type": "function", "function": f} for f in FUNCTIONS]

    def ask(text, choice):
        request = {"model": model, "messages": [user(text)], "tools": tools, "tool_choice": choice}
        return gpt.chat.completions.create(**request).choices[0].message

    (call,) = ask("Hello!", {"type": "function", "function": {"name": "wind_speed"}}).tool_calls
    assert (call.function.name, list(json.loads(call.function.arguments))) == (
        "wind_speed",
        ["place"],
    )
    refused = ask(QUESTIONS[0][0], "none")
    assert refused.content and not refused.tool_calls
