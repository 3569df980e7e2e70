"""How hard and how long a model thinks, and what may end its thinking."""

import pytest

from support.replies import tool
from support.server import AGENT_TEMPLATE, user

HELLO = [user("Hello")]
LEVELS = AGENT_TEMPLATE.replace(
    "{{ range .Tools }}", "think={{ .Think }},{{ .ThinkLevel }}.{{ range .Tools }}"
)
CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"


@pytest.fixture(scope="module")
def thinker(server):
    return server.scripted(
        "<think>", "a\n", "b", "c", "</think>", "\n\n", "one\n", "two", template=LEVELS
    )


def effort(level, kind="adaptive"):
    return {"output_config": {"effort": level}, "thinking": {"type": kind}}


@pytest.mark.parametrize(
    ("path", "fields", "wanted"),
    [
        ("/api/chat", {"think": "low"}, "true,low"),
        (CHAT, {"reasoning_effort": "low"}, "true,low"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, "false,"),
        ("/v1/responses", {"reasoning": {"effort": "high"}}, "true,high"),
        ("/v1/responses", {"reasoning": {"effort": "none"}}, "false,"),
        (MESSAGES, effort("xhigh"), "true,high"),
        (MESSAGES, effort("low", "enabled"), "true,"),
        (MESSAGES, effort("low", "disabled"), "false,"),
    ],
)
def test_the_effort_reaches_the_template(server, thinker, path, fields, wanted):
    body = {"model": thinker, "messages": HELLO, "input": "x", "max_tokens": 1, "stream": False}
    reply = server.http.post(path, json=body | fields, headers={"X-Wherry-Trace": "prompt"})
    trace = server.http.get(f"/api/traces/{reply.headers['X-Request-Id']}").json()
    assert trace["prompt"]["text"].startswith(f"think={wanted}.")


@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (2, "a\nb"), (9, "a\nbc")])
def test_a_budget_closes_the_thinking_and_the_answer_follows(server, thinker, budget, thought):
    body, wanted = {"model": thinker, "messages": HELLO}, (thought, "one\ntwo")
    message = server.chat(**body, options={"thinking_budget": budget})["message"]
    assert (message.get("thinking", ""), message["content"]) == wanted
    message = server.ok(CHAT, **body, thinking_token_budget=budget)["choices"][0]["message"]
    assert (message.get("reasoning", ""), message["content"]) == wanted
    thinking = {"type": "enabled", "budget_tokens": budget}
    *thoughts, answer = server.ok(MESSAGES, **body, max_tokens=99, thinking=thinking)["content"]
    assert ("".join(block["thinking"] for block in thoughts), answer["text"]) == wanted
    message = server.chat(**body, options={"thinking_budget": budget}, format={"regex": "one"})[
        "message"
    ]
    assert (message.get("thinking", ""), message["content"]) == (thought, "one")


@pytest.mark.parametrize("tools", [[], [tool("f", {})]])
def test_a_budget_ends_a_model_that_would_think_for_ever(server, tools):
    script = ("<|channel|>analysis<|message|>", "x", b"\xc3", b"\xa9", "y")
    model = server.scripted(*script, loops=True, template="{{ .Prompt }}", parser="harmony")
    options = {"thinking_budget": 2, "num_predict": 120}
    message = server.chat(model, HELLO, tools=tools, options=options)["message"]
    assert message["thinking"] == "xé" and "xéy" in message["content"]


def test_a_clients_stop_string_cuts_the_answer_alone_and_the_models_cuts_anything(server, thinker):
    reply = server.generate(thinker, options={"stop": ["\n"]}, logprobs=True)
    assert (reply["thinking"], reply["response"], reply["done_reason"]) == ("a\nbc", "one", "stop")
    assert reply["logprobs"][-1]["token"] == "one\n"
    stopping = server.create(thinker, parameters={"stop": ["c"]})
    for stop in ([], "", ["two"]):
        reply = server.generate(stopping, options={"stop": stop})
        assert (reply["thinking"], reply["response"]) == ("a\nb", "")
    replaced = server.generate(
        server.create(thinker, parameters={"stop": ["tw"]}), options={"stop": ["x"]}
    )
    assert replaced["response"] == "one\ntwo"


def test_a_template_that_always_opens_a_thought_has_it_closed_when_asked_not_to_think(server):
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}<think>\n\n"
    model = server.scripted("a", keys={"tokenizer.chat_template": template})
    assert server.render(model, HELLO, think=False) == "Hello<think>\n\n</think>\n\n"
    assert server.render(model, HELLO) == "Hello<think>\n"
