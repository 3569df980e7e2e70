"""Formats that are found by probing a template: read, enforced and written, by round trip."""

import json
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings

from wherry.protocol.messages import Message, ToolCall
from wherry.text.jinja_template import JinjaSource, JinjaTemplate
from wherry.text.omissions import with_all_shown
from wherry.text.reply import known
from wherry.text.reply.parser import ReplyFormat
from wherry.text.reply.writing import calls_text
from wherry.text.template import Conversation

from support import replies
from support.grammars import SCHEMAS, TRIP, asking, check, model_in
from support.replies import CALLS, TOOLS, by_transformers, call, cuts, read, tool
from support.shared import SHARED, needs_shared

MORE = "../more-chat-templates/"
ALL = [
    *sorted(path.stem for path in replies.FOLDER.glob("*.jinja")),
    *sorted(MORE + path.stem for path in (SHARED / "data/more-chat-templates").glob("*.jinja")),
]
CHATBOT, LLAMA = "<|CHATBOT_TOKEN|>", "assistant<|end_header_id|>\n\n"
DEEPSEEK = ("<｜Assistant｜></think>", "<｜end▁of▁sentence｜>")
# The texts between which each writes a reply, for the formats that only a probe finds.
BOUNDS = {
    "Apriel-1.6-15b-Thinker-fixed": ("<|begin_assistant|>\n", "\0"),
    "unsloth-Apriel-1.5": ("<|assistant|>\n", "\n<|end|>"),
    "Cohere2MoE": (CHATBOT, "<|END_OF_TURN_TOKEN|>"),
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": (
        f"{CHATBOT}<|START_THINKING|><|END_THINKING|>",
        "<|END_OF_TURN_TOKEN|>",
    ),
    "CohereForAI-c4ai-command-r-plus-tool_use": (CHATBOT, "\n<|START_OF_TURN_TOKEN|>"),
    "GLM-4.6": ("<|assistant|>\n<think></think>", "\0"),
    "GLM-4.7-Flash": ("<|assistant|></think>", "\0"),
    "GigaChat3-10B-A1.8B": ("?<|message_sep|>\n\nassistant<|role_sep|>\n", "<|message_sep|>\n\n\0"),
    "deepseek-ai-DeepSeek-V3.2": DEEPSEEK,
    "deepseek-ai-DeepSeek-V4": DEEPSEEK,
    "fireworks-ai-llama-3-firefunction-v2": (LLAMA, "<|eot_id|>"),
    "meetkai-functionary-medium-v3.2": (LLAMA + ">>>", "<|eot_id|>"),
    "moonshotai-Kimi-K2": ("assistant<|im_middle|>", "<|im_end|>"),
}
# Formats that no vendor has, so that nothing written could know them.
INVENTED = {
    "python": (
        "<do>{% for c in calls %}{{ c.name }}({% for k, v in c.arguments.items() %}{{ k }}="
        "{{ [v] | string | trim('[]') if v is string else v }}{{ ', ' if not loop.last }}"
        "{% endfor %}){{ '; ' if not loop.last }}{% endfor %}</do>"
    ),
    "tags": (
        "{% for c in calls %}<run tool={{ c.name }}>{% for k, v in c.arguments.items() %}"
        "<arg {{ k }}>{{ v if v is string else v | tojson }}</arg>{% endfor %}</run>{% endfor %}"
    ),
    "ids": (
        "<all>{% for c in calls %}<id>{{ ids[loop.index0] }}<name>{{ c.name }}<with>"
        "{{ c.arguments | tojson }}<over>{% endfor %}</all>"
    ),
}
NAMES = [*INVENTED, *(pytest.param(name, marks=needs_shared) for name in BOUNDS)]


def source(name):
    if name not in INVENTED:
        return replies.source(MORE + name)
    return (
        "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
        "{% set ids = m.tool_calls | map(attribute='id') | list %}"
        f"{INVENTED[name]}{{% endif %}}<eot>{{% endfor %}}"
    )


@cache
def format_of(name):
    features = JinjaTemplate(JinjaSource(source(name), "<s>", "</s>")).features
    return ReplyFormat(channels=features.channels, calls=features.calls, tools=TOOLS)


def written(name, calls):
    """What transformers renders for these calls."""
    encode = json.dumps if "functionary" in name else dict
    made = [call(each, encode(arguments), f"id{n}") for n, (each, arguments) in enumerate(calls)]
    chat = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": made},
    ]
    tools = [tool("say", {"type": "object", "properties": {}})]
    text = by_transformers(None, chat, tools, False, source(name), functions="", datetime="")
    opening, closing = BOUNDS.get(name, ("<assistant>", "<eot>"))
    return (text + "\0").split(opening, 1)[1].split(closing)[0]


def most(name, calls):
    return calls[:1] if format_of(name).calls.separator is None else calls


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_in(tmp_path_factory.mktemp("derived"))


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=4)
@given(CALLS)
def test_calls_come_back_as_the_template_wrote_them(name, calls):
    output = written(name, calls := most(name, calls))
    for pieces in (next(cuts(output)), [output.encode()]):
        assert read(format_of(name), pieces) == ("", "", calls)


@pytest.mark.parametrize("name", NAMES)
def test_a_grammar_allows_the_templates_calls_and_forces_ones_that_fit(model, name):
    reply_format = replace(format_of(name), tools=SCHEMAS)
    trip = {key: value for key, value in TRIP.items() if key not in ("stop", "tags")}
    # This one indents its JSON, which a grammar does not.
    if "command-r-plus" not in name:
        wish = written(name, most(name, [("go", trip), ("go_on", {"at": 5})]))
        assert model.text(asking(strict=True), reply_format, wish) == wish
    prose = reply_format.channels.answer_opening + "Any {text} <at> all: go(é)"
    assert model.text(asking(strict=True), reply_format, prose) == prose
    assert read(reply_format, [prose.encode()]) == ("", "Any {text} <at> all: go(é)", [])
    for seed in range(4):
        _, text, calls = read(
            reply_format, model.reply(asking(must_call=True), reply_format, "", seed)
        )
        assert not text
        check(calls)


@pytest.mark.parametrize("name", NAMES)
def test_calls_that_we_write_are_read_back(name):
    calls = most(name, [("say", {"text": "a 'b'\n", "on": True}), ("say_more", {})] * 2)
    output = calls_text(format_of(name).calls, [ToolCall("", *each) for each in calls])
    assert read(format_of(name), [output.encode()]) == ("", "", calls)


@needs_shared
def test_every_template_that_offers_tools_has_a_format_and_shows_a_tool_loop():
    offered = (tool("zqtool", {"type": "object", "properties": {}}),)
    made = Message("assistant", tool_calls=(ToolCall("abcdefghi", "zqtool", {"a": "zqvalue"}),))
    loop = (Message("user", "?"), made, Message("tool", "zqresult"))
    offering = 0
    for name in ALL:
        template = replies.vendor(name)
        if "Miro" in name:  # It takes MCP's servers for tools, and fails in transformers too.
            continue
        lists_tools = "zqtool" in template.render(Conversation(loop[:1], offered))
        assert bool(template.features.calls) == lists_tools, name
        if lists_tools:
            text = template.render(with_all_shown(template, Conversation(loop, offered)))
            assert "zqvalue" in text and "zqresult" in text, name
            offering += 1
    assert offering == 39


@needs_shared
def test_only_templates_that_render_no_call_need_a_written_description(monkeypatch):
    usual = {name: replies.vendor(name).features.calls for name in ALL}
    monkeypatch.setattr(known, "calls_in", lambda _: None)
    derived = {n: JinjaTemplate(JinjaSource(replies.source(n))).features.calls for n in ALL}
    assert {name.removeprefix(MORE) for name in ALL if usual[name] and not derived[name]} == {
        *(replies.GRANITE, "Kimi-K2-Instruct", "LFM2-8B-A1B", "LFM2.5-Instruct", "MiroThinker")
    }


@pytest.mark.parametrize(
    ("syntax", "output", "text", "calls"),
    [
        (
            known.LFM2,
            r"<|tool_call_start|>[say(text='it\'s \xe9', on=True),sayings()]"
            "<|tool_call_end|>f(n=1)",
            "f(n=1)",
            [("say", {"text": "it's é", "on": True}), ("sayings", {})],
        ),
        (known.LFM2, "<|tool_call_start|>[say('a')]<|tool_call_end|>", None, []),
        (known.OLMO, "say(n=1)", None, []),
        (
            known.OLMO,
            'So.<function_calls>say(n=1)\nother(more={"a": None})</function_calls>say(n=2)',
            "So.say(n=2)",
            [("say", {"n": 1}), ("other", {"more": {"a": None}})],
        ),
        (
            known.GLM,
            "<tool_call>say\n<arg_key>text</arg_key>\n<arg_value>1 </arg_value> 2\n</arg_value>\n"
            "</tool_call>",
            "",
            [("say", {"text": "1 </arg_value> 2\n"})],
        ),
        (
            known.KIMI,
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.a:b:12"
            "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
            "",
            [("a:b", {})],
        ),
    ],
)
def test_what_models_write_and_no_template_shows(syntax, output, text, calls):
    for pieces in cuts(output):
        found = read(ReplyFormat(calls=syntax, tools=TOOLS), pieces)
        assert found == ("", output if text is None else text, calls)
