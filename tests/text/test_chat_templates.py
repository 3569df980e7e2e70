"""The vendors' templates against transformers, and our own templates against the vendors'."""

import re

import jinja2
import pytest

from wherry.errors import RequestError
from wherry.protocol.conversation import read_messages
from wherry.text.builtin.names import PARSERS
from wherry.text.formats import build_template, choose_template
from wherry.text.jinja_template import JinjaSource
from wherry.text.omissions import with_all_shown
from wherry.text.reply import known
from wherry.text.template import Conversation

from support import replies
from support.ggufs import CHATML
from support.replies import by_transformers, call, tool, vendor
from support.server import user
from support.shared import SHARED, needs_shared

NAMES = sorted(path.stem for path in replies.FOLDER.glob("*.jinja"))
MORE = "../more-chat-templates/"
FIELDS = {
    "city": {"type": "string", "description": "Où <ça> & 'quoi'?"},
    "days": {"type": "integer", "description": "How many"},
    "Unit": {"type": "string", "enum": ["C", "F"]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "wet": {"type": "boolean"},
}
TOOLS = [
    tool("rain", {"type": "object", "properties": FIELDS, "required": ["city"]}),
    tool("now", {"type": "object", "properties": {}}),
]
ARGUMENTS = {"city": 'Tromsø "N"\n', "days": 2, "tags": ["a", "b"], "wet": True}
SYSTEM = {"role": "system", "content": "Be brief."}


def template_of(*given):
    return build_template(choose_template(*given))


def answer(content="", thinking="", *calls):
    optional = {"thinking": thinking, "reasoning_content": thinking, "tool_calls": list(calls)}
    return {"role": "assistant", "content": content} | {k: v for k, v in optional.items() if v}


def result(text, name="rain", id="abcdefghi"):
    return {"role": "tool", "content": text, "name": name, "tool_call_id": id}


LOOP = [user("Rain?"), answer("", "I ask.", call("rain", ARGUMENTS)), result('{"mm": 3}')]
TOGETHER = [
    user("Rain?"),
    answer("", "", call("rain", ARGUMENTS), call("now", {}, "jklmnopqr")),
    result("wet"),
    result("noon", "now", "jklmnopqr"),
]
CHATS = {
    "one": ([user(" Hi ")], []),
    "talk": ([SYSTEM, user("Hi"), answer("Hello.", "A greeting."), user("Bye")], []),
    "tools": ([SYSTEM, user("Rain?")], TOOLS),
    "result": (LOOP, TOOLS),
    "later": ([SYSTEM, *LOOP, answer("Yes.", "It is wet."), user("Thanks")], TOOLS),
    "together": (TOGETHER, TOOLS),
}


def conversation(messages, tools=(), think=None):
    return Conversation(read_messages(messages), tuple(tools), think)


def less_instructions(prompt):
    """Without the sentences that a template adds of its own, which ours word differently."""
    prompt = re.sub(r"(?s)(You are Qwen[^\n]*\n\n)?# Tools\n\n(?!##).*?(?=<tools>\n)", "", prompt)
    prompt = re.sub(
        r"(?s)(?<=\n</tools>).*?(?=(\n\nBe brief\.)?<\|(im_end|system|user)\|>)", "", prompt
    )
    return re.sub(r"You are .*(?=\nKnowledge)|(?<=commentary, final\.)[^<]*", "", prompt)


def texts_of(messages):
    return [m["content"].strip() for m in messages if '"' not in m["content"]]


@needs_shared
@pytest.mark.parametrize("name", NAMES)
def test_a_vendors_template_renders_as_in_transformers(name):
    compared = 0
    for label, (messages, tools) in CHATS.items():
        if (name, label) == (replies.GPT_OSS, "together"):
            continue  # There, transformers loses the second call.
        for think in (None, True, False, "high"):
            variables = (
                {} if think is None else dict.fromkeys(["enable_thinking", "thinking"], bool(think))
            )
            variables |= {"reasoning_effort": think} if think == "high" else {}
            try:
                wanted = by_transformers(name, messages, tools or None, **variables)
            except (jinja2.TemplateError, TypeError):
                continue
            assert vendor(name).render(conversation(messages, tools, think)) == wanted, label
            compared += 1
    assert compared >= 4


@needs_shared
@pytest.mark.parametrize("name", NAMES)
def test_what_a_template_would_refuse_or_drop_still_reaches_the_model(name):
    later = {"role": "system", "content": "Now in French."}
    messages = [SYSTEM, user("Hi"), answer("Hello."), later, user("Bye"), user("For now")]
    text = vendor(name).render(conversation(messages))
    assert all(part in text for part in texts_of(messages))
    if vendor(name).features.calls and name != replies.GRANITE:
        # As Ollama's clients send them: with no ids, and no names for the results.
        calls = [{"function": {"name": "now", "arguments": {"at": f"zone{n}"}}} for n in (1, 2)]
        results = [{"role": "tool", "content": f"hour{n}"} for n in (1, 2)]
        bare = [{"type": "function", "function": {"name": "now"}}]
        text = vendor(name).render(
            conversation([user("?"), answer("a", "b", *calls), *results], bare)
        )
        assert all(part in text for part in ("zone1", "zone2", "hour1", "hour2"))


@needs_shared
def test_a_tool_loop_is_reshaped_only_for_the_templates_that_skip_part_of_it():
    given = conversation([SYSTEM, *LOOP], TOOLS)
    assert {name for name in NAMES if with_all_shown(vendor(name), given) != given} == {
        *("HuggingFaceTB-SmolLM3-3B", "microsoft-Phi-3.5-mini-instruct", "google-gemma-2-2b-it"),
        *(replies.GRANITE, replies.NEMO),
    }


@needs_shared
def test_the_format_is_chosen_from_the_template():
    features = {name: vendor(name).features for name in NAMES}
    assert {name: each.calls for name, each in features.items() if each.calls} == {
        **dict.fromkeys([replies.HERMES, replies.QWEN25, replies.QWEN3], known.HERMES),
        **dict.fromkeys([replies.CODER, replies.QWEN35], known.QWEN_XML),
        **dict.fromkeys([replies.LLAMA31, replies.LLAMA32], known.LLAMA),
        replies.NEMO: known.MISTRAL_LIST,
        replies.GRANITE: known.GRANITE,
        replies.GEMMA4: known.GEMMA,
        replies.GPT_OSS: known.HARMONY,
    }
    assert {name for name, each in features.items() if each.thinking} == {
        *(replies.QWEN3, replies.QWEN35, replies.R1, replies.GRANITE, replies.GEMMA4),
        *(replies.GPT_OSS, "HuggingFaceTB-SmolLM3-3B"),
    }


@needs_shared
@pytest.mark.parametrize(
    ("renderer", "parser", "name", "thinks", "opening"),
    [
        ("qwen3-coder", "", replies.CODER, [None], ""),
        ("qwen3.5", "", replies.QWEN35, [True, False], ""),
        ("qwen3-vl-thinking", "", replies.QWEN3, [False], ""),
        ("qwen3-vl-thinking", "", replies.QWEN3, [True], "<think>\n"),
        ("gemma4-large", "", replies.GEMMA4, [True, False], ""),
        ("", "harmony", replies.GPT_OSS, [True, "low"], ""),
        ("glm-4.7", "", f"{MORE}GLM-4.7-Flash", [True, False], ""),
        ("nemotron-3-nano", "", f"{MORE}NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", [True, False], ""),
    ],
)
def test_our_own_template_writes_what_the_vendors_does(renderer, parser, name, thinks, opening):
    ours = template_of(None, None, renderer, parser)
    for label, (messages, tools) in CHATS.items():
        for think in thinks:
            given = conversation(messages, tools, think)
            wanted = vendor(name, "<bos>").render(given) + opening
            assert less_instructions(ours.render(given)) == less_instructions(wanted), label


@needs_shared
@pytest.mark.parametrize(
    ("renderer", "name"),
    [
        ("qwen3-coder", replies.CODER),
        ("qwen3.5", replies.QWEN35),
        ("qwen3-vl-instruct", replies.QWEN3),
    ],
)
def test_our_instructions_hold_the_vendors_markup(renderer, name):
    given = conversation(*CHATS["tools"], think=True)
    ours, theirs = template_of(None, None, renderer).render(given), vendor(name).render(given)
    assert re.findall("<[^<>]+>", ours) == re.findall("<[^<>]+>", theirs)


@needs_shared
def test_gemma_4_is_shown_just_the_keywords_that_its_vendor_shows():
    inner = {"type": "object", "properties": FIELDS, "required": ["city"], "title": "T"}
    fields = {
        "n": {"type": "integer", "enum": [1], "minimum": 0, "default": 1, "nullable": True},
        "either": {"anyOf": [{"type": "string"}], "description": "Or"},
        "inner": inner,
        "rows": {"type": "array", "minItems": 1, "items": inner | {"default": {"b": 1, "A": [2]}}},
    }
    schema = {"type": "object", "properties": fields, "$schema": "s", "additionalProperties": False}
    given = conversation([user("?")], [tool("f", schema)], True)
    wanted = vendor(replies.GEMMA4, "<bos>").render(given)
    assert template_of(None, None, "gemma4-large").render(given) == wanted


@needs_shared
@pytest.mark.parametrize(
    ("parser", "path"),
    [
        *(("qwen3-coder", replies.CODER), ("qwen3.5", replies.QWEN35), ("qwen3", replies.QWEN25)),
        *(("gemma4", replies.GEMMA4), ("harmony", replies.GPT_OSS)),
        ("ministral", f"{MORE}mistralai-Ministral-3-14B-Reasoning-2512"),
        *(("glm-4.7", f"{MORE}GLM-4.7-Flash"), ("lfm2", f"{MORE}LFM2-8B-A1B")),
    ],
)
def test_a_vendors_template_that_was_fetched_replaces_ours(parser, path):
    text, given = replies.source(path), conversation(*CHATS["result"], think=True)
    source = JinjaSource(text, *PARSERS[parser].vendor[1:])
    assert template_of(None, None, "", parser, text).render(given) == template_of(
        None, source
    ).render(given)


@needs_shared
def test_mistral_small_3_2_gets_ids_of_its_own_length():
    text = (
        SHARED / "data/more-chat-templates/Mistral-Small-3.2-24B-Instruct-2506.jinja"
    ).read_text()
    template = template_of(None, JinjaSource(text))
    loop = [user("?"), answer("", "", call("now", {}, "call_1")), result("noon", "now", "call_1")]
    assert template.features.calls == known.MISTRAL_WITH_IDS
    assert re.search(r"now\[CALL_ID]\w{9}\[ARGS]", template.render(conversation(loop, TOOLS)))


@needs_shared
def test_the_qwen_that_does_not_think_writes_what_qwen_2_5_does():
    for messages, tools in CHATS.values():
        given = conversation(messages if messages[0] is SYSTEM else [SYSTEM, *messages], tools)
        ours = template_of(None, None, "qwen3-vl-instruct")
        assert less_instructions(ours.render(given)) == less_instructions(
            vendor(replies.QWEN25).render(given)
        )


@needs_shared
def test_beside_a_renderer_a_template_of_the_same_format_in_the_file_is_used():
    given = conversation([user("Rain?")], TOOLS)
    for name, is_used in ((replies.CODER, True), (replies.QWEN35, False), (replies.QWEN3, False)):
        template = template_of(None, JinjaSource(replies.source(name)), *["qwen3-coder"] * 2)
        assert (template.render(given) == vendor(name).render(given)) == is_used


@needs_shared
@pytest.mark.parametrize(
    ("renderer", "name", "start"),
    [
        ("lfm2", "LFM2-8B-A1B", "<|startoftext|>"),
        ("deepseek3.1", "deepseek-ai-DeepSeek-V3.1", "<｜begin▁of▁sentence｜>"),
    ],
)
def test_ours_agrees_with_a_vendors_that_shows_only_calls_or_only_tools(renderer, name, start):
    ours, theirs = template_of(None, None, renderer), vendor(MORE + name, start)
    for label, (messages, tools) in CHATS.items():
        given = conversation(messages, tools if renderer == "lfm2" else (), think=False)
        wanted = theirs.render(with_all_shown(theirs, given)).replace("<think></think>", "</think>")
        assert re.sub("<think>.*?</think>", "", ours.render(given)) == wanted, label


def test_qwen_3_8_is_told_how_hard_to_think_and_keeps_its_thinking():
    ours = template_of(None, None, "qwen3.8")
    theirs = JinjaSource("{{ {'low': 'low', 'xhigh': 'xhigh'}[reasoning_effort] }}")
    for think, word in (("low", "low"), ("high", "xhigh"), ("max", "xhigh")):
        given = conversation(CHATS["talk"][0], think=think)
        assert f"effort: {word}" in ours.render(given) and "A greeting." in ours.render(given)
        assert template_of(None, theirs).render(given) == word
    assert "effort" not in ours.render(conversation([user("Hi")], think=False))


def test_a_parser_brings_its_prompt_only_where_the_model_has_none_that_fits():
    given, chatml = conversation([user("q"), answer("Well,")]), JinjaSource(CHATML)
    for go, jinja in (("{{ .Prompt }}", None), (None, None), (None, chatml)):
        assert template_of(go, jinja, "", "ministral").render(given) == "<s>[INST]q[/INST]Well,"
    own = template_of("Q: {{ .Prompt }} A: ", None, "", "ministral")
    assert (own.render(given), own.features.calls) == ("Q: q A: Well,", known.MISTRAL)
    placeholder = template_of("{{ .Prompt }}", chatml, "", "deepseek3")
    assert placeholder.render(given).startswith("<|im_start|>user")
    with pytest.raises(RequestError, match="no template"):
        template_of("{{ .Prompt }}", None, "", "deepseek3")
