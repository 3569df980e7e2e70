"""Sound requests, with one value at a time swapped for an odd one or left out."""

import copy
import os
import random

import pytest

from support.server import AGENT_TEMPLATE, Server, user

CASES_PER_ROUTE = int(os.environ.get("MANGLED_REQUESTS", 120))
ABSENT = object()
ODD = [
    *(ABSENT, None, True, 0, -1, -2, 0.5, 2**31, 2**63, -(2**64), 1e308, 1e-320),
    *("", " ", "\0", "../x", "{{", "é" * 300, [], [None], [[]], [""], [-1], [2**40], [{}]),
    *({}, {"": None}, {"type": []}, {"$ref": "#"}, {"type": "x"}),
]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SAMPLING = {"temperature": 1, "top_p": 0.9, "seed": 1, "stop": ["z"], "frequency_penalty": 0.1}
OPTIONS = SAMPLING | {
    **dict.fromkeys(("num_keep", "top_k", "repeat_last_n", "draft_num_predict", "num_batch"), 4),
    **dict.fromkeys(("min_p", "typical_p", "repeat_penalty", "presence_penalty"), 0.9),
    "num_ctx": 2048,
}


def history(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        user("hi"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "c"},
    ]


BODIES = {
    "/api/generate": {
        "prompt": "hi",
        "system": "s",
        "context": [1],
        "template": "{{ .Prompt }}",
        "options": OPTIONS,
        "logprobs": True,
        "top_logprobs": 2,
        "stream": False,
    },
    "/api/chat": {"messages": history({"n": 1}), "tools": TOOLS, "think": True, "format": SCHEMA},
    "/api/embed": {"input": ["a"], "truncate": True, "dimensions": 8, "options": {"num_ctx": 64}},
    "/api/tokenize": {"text": "hi"},
    "/api/detokenize": {"tokens": [1, 2]},
    "/api/show": {"verbose": True},
    "/api/plan": {"num_ctx": 512, "parallel": 2, "vram": [10**9]},
    "/v1/completions": {"prompt": ["hi"], "n": 2, "logprobs": 1, "logit_bias": {"1": 1}} | SAMPLING,
    "/v1/chat/completions": {
        "messages": history('{"n": 1}'),
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "stream": True,
        "stream_options": {"include_usage": True},
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [{"type": "function", "strict": True} | FUNCTION],
        "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": {
        "max_tokens": 5,
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            user("hi"),
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"n": 1}}],
            },
            user([{"type": "tool_result", "tool_use_id": "c", "content": "1"}]),
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 2},
    },
}


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (key,)
            yield from ((key, *rest) for rest in places(value[key]))


def mangled(body, place, value):
    holder = body = copy.deepcopy(body)
    for key in place[:-1]:
        holder = holder[key]
    if value is ABSENT:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value
    return body


@pytest.fixture(scope="module")
def target(tmp_path_factory, minilm_gguf):
    with Server(tmp_path_factory.mktemp("mangled")) as server:
        server.scripted("a", name="m", template=AGENT_TEMPLATE, parameters={"num_predict": 5})
        server.create(minilm_gguf, name="embedder")
        yield server


@pytest.mark.parametrize("path", BODIES)
def test_no_request_gives_a_500(target, path):
    body = {"model": "embedder" if path == "/api/embed" else "m"} | BODIES[path]
    assert (sound := target.post(path, **body)).status_code == 200, sound.text
    cases = [(place, value) for place in places(body) for value in ODD]
    random.Random(path).shuffle(cases)
    failures = []
    for place, value in cases[:CASES_PER_ROUTE]:
        logged = len(target.log)
        reply = target.post(path, **mangled(body, place, value))
        if reply.status_code == 500 or "Traceback" in target.log[logged:]:
            failures.append(f"{place} = {value!r:.30}: {reply.text[-200:]}")
    assert not failures, "\n".join(failures)
