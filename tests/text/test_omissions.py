"""The model sees every message, or the request is refused."""

import random

import pytest

from wherry.errors import RequestError
from wherry.protocol.messages import Message, ToolCall
from wherry.text.go.template import GoTemplate
from wherry.text.omissions import with_all_shown
from wherry.text.template import Conversation

from support import replies
from support.server import user
from support.shared import SHARED, needs_shared

ONLY_TURNS = (
    '{{ range .Messages }}{{ if eq .Role "user" }}U:{{ .Content }}|'
    '{{ else if eq .Role "assistant" }}A:{{ .Content }}|{{ end }}{{ end }}'
)
# As Ollama's templates for Qwen do, it writes a message's text or its calls, but not both.
EITHER = (
    "{{ $_ := .Tools }}{{ range .Messages }}{{ .Role }}:{{ if .Content }}{{ .Content }}"
    '{{ else if .ToolCalls }}<c>{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", '
    '"arguments": {{ .Function.Arguments }}}{{ end }}</c>{{ end }}|{{ end }}'
)
Q, CALL = Message("user", "q"), ToolCall("", "f", {"k": 1})
WRITTEN = '{"name": "f", "arguments": {"k": 1}}'


def shown(template, *messages):
    return template.render(with_all_shown(template, Conversation(messages)))


@pytest.mark.parametrize(
    ("source", "messages", "prompt"),
    [
        (ONLY_TURNS, [Message("system", "s"), Q], "U:s\n\nq|"),
        (ONLY_TURNS, [Message("critic", "c"), Q], "U:critic: c\n\nq|"),
        (
            ONLY_TURNS,
            [Q, Message("assistant", tool_calls=(CALL,)), Message("tool", "r")],
            f"U:q|A:{WRITTEN}|U:Result of f:\nr|",
        ),
        (
            EITHER,
            [Q, Message("assistant", "So.", tool_calls=(CALL,)), Message("tool", "r")],
            f"user:q|assistant:So.\n<c>{WRITTEN}</c>|tool:r|",
        ),
        ("Q: {{ .Prompt }} A: ", [Message("system", "s"), Q], "Q: s\n\nq A: "),
        ("{{ .Prompt }}", [Q], "q"),
        ("{{ .Prompt }}", [Message("system", "s"), Q], "s\n\nq"),
        (
            "{{ .Prompt }}",
            [Q, Message("assistant", "a"), Q],
            "User: q\n\nAssistant: a\n\nUser: q\n\nAssistant:",
        ),
    ],
)
def test_what_has_no_place_goes_to_the_nearest_turn(source, messages, prompt):
    assert shown(GoTemplate(source), *messages) == prompt


def test_what_no_turn_can_hold_is_refused():
    with pytest.raises(RequestError, match="no place for a system message"):
        shown(GoTemplate("{{ len .Messages }}"), Message("system", "s"), Q)


def test_an_infill_and_a_requests_own_template_need_no_place_for_the_models_system(server):
    infill = "{{ if .Suffix }}<P>{{ .Prompt }}<S>{{ .Suffix }}{{ else }}Q: {{ .Prompt }}{{ end }}"
    model = server.scripted("a", template=infill, system="Stored.")
    assert server.render(model, [user("q")]) == "Q: Stored.\n\nq"
    for fields, prompt in (
        ({"suffix": "s"}, "<P>q<S>s"),
        ({"template": "{{ .Prompt }}!"}, "q!"),
        ({"template": "{{ .Prompt }}!", "system": "Given."}, "Given.\n\nq!"),
    ):
        tokens = server.generate(model, "q", **fields)["context"]
        assert server.ok("/api/detokenize", model=model, tokens=tokens)["text"] == prompt + "a"
    message = server.refusal("/api/generate", model=model, prompt="q", suffix="s", system="Given.")
    assert "no place for a system message" in message


def random_chat(chance):
    texts = (f"text{n}." for n in range(999))
    messages = [Message("system", next(texts))] * chance.randrange(2)
    for turn in range(chance.randint(1, 3)):
        messages += [Message("assistant", next(texts))] * bool(turn)
        if role := chance.choice(["system", "critic", "", "", ""]):
            messages.append(Message(role, next(texts)))
        messages.append(Message("user", next(texts)))
        for _ in range(chance.randrange(3)):
            calls = tuple(
                ToolCall("", "f", {"k": next(texts)}) for _ in range(chance.randint(1, 2))
            )
            messages.append(Message("assistant", chance.choice(["", next(texts)]), "", calls))
            messages += [Message("tool", next(texts)) for _ in calls]
    return messages


TEMPLATES = [*replies.FOLDER.glob("*.jinja"), *SHARED.glob("data/go-templates/*.gotmpl")]


@needs_shared
@pytest.mark.parametrize("path", sorted(TEMPLATES), ids=lambda path: path.stem)
def test_no_real_template_loses_any_part_of_any_chat(path):
    is_jinja = path.suffix == ".jinja"
    template = replies.vendor(path.stem) if is_jinja else GoTemplate(path.read_text())
    for seed in range(20):
        messages = random_chat(random.Random(seed))
        prompt, texts = shown(template, *messages), [m.content for m in messages]
        texts += [call.arguments["k"] for m in messages for call in m.tool_calls]
        assert [text for text in texts if text not in prompt] == [], seed
