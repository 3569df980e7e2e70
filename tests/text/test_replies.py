"""The one parser of replies, in every format, with the stream cut at every byte."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wherry.protocol.messages import join_deltas
from wherry.text.go.template import GoTemplate
from wherry.text.reply import known
from wherry.text.reply.parser import ReplyFormat, ReplyParser

from support import replies
from support.replies import CALLS, TOOLS, cuts, read, source, written_reply
from support.shared import needs_shared


def expecting(calls, **fields):
    return ReplyFormat(calls=calls, tools=TOOLS, **fields)


def go(calls):
    return expecting(
        GoTemplate("{{ .Tools }}{{ if .ToolCalls }}" + calls + "{{ end }}").features.calls
    )


EACH, END = "{{ range .ToolCalls }}", "{{ end }}"
GO_CALL = '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
HERMES, XML, LLAMA = map(expecting, (known.HERMES, known.QWEN_XML, known.LLAMA))
GEMMA = expecting(known.GEMMA, channels=known.GEMMA_CHANNELS)
HARMONY = expecting(known.HARMONY, channels=known.HARMONY_CHANNELS)
GO_LIST = go(f"[TOOL_CALLS] [{EACH}{GO_CALL}{END}]</s>")
GO_NAMED = go(EACH + "<f>{{ .Function.Name }}[ARGS]{{ .Function.Arguments }}" + END)
FORMATS = {
    **{
        name: expecting(getattr(known, name))
        for name in ("MISTRAL", "GRANITE", "DEEPSEEK", "GLM", "KIMI", "LFM2")
    },
    "HERMES": HERMES,
    "XML": XML,
    "LLAMA": LLAMA,
    "GEMMA": expecting(known.GEMMA),
    "HARMONY": expecting(known.HARMONY),
    "GO_LIST": GO_LIST,
    "GO_NAMED": GO_NAMED,
}

CALL = '{"name": "say", "arguments": {"text": "x}y\\\\\\"é\\ud83e\\udd8a"}}'
SAID, ONE = ("say", {"text": 'x}y\\"é🦊'}), ("say", {"n": 1})
PRINT, FIND = ("python", {"code": "print(1)"}), ("code.find", {})
WITH_IDS = [
    GO_LIST,
    expecting(known.MISTRAL_WITH_IDS),
    go(
        EACH
        + "[TOOL_CALLS]{{ .Function.Name }}[CALL_ID]{{ .ID }}[ARGS]{{ .Function.Arguments }}"
        + END
    ),
]


def xml(*parts):
    return "\n".join(["<tool_call>", "<function=say>", *parts, "</function>", "</tool_call>"])


@pytest.mark.parametrize(
    ("reply_format", "output", "text", "calls"),
    [
        (HERMES, f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n", "Sure.", [SAID]),
        (HERMES, f"<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>", "", [SAID] * 2),
        (HERMES, f"<tool_call>{CALL}</tool_call> [1] Done.", "[1] Done.", [SAID]),
        (HERMES, f"<tool_call>[{CALL},\n{CALL}]</tool_call>", "", [SAID] * 2),
        (HERMES, f"<tool_call>{CALL[:-1]}\n</tool_call>", "", [SAID]),
        (HERMES, f"a <tool_call> b <tool_call>{CALL}", "a <tool_call> b", [SAID]),
        (HERMES, '<tool_call>{"name": "say_more"}</tool_call>', "", [("say_more", {})]),
        (HERMES, '<tool_call>{"name": "say", "arguments": "{\\"n\\": 1}"}', "", [ONE]),
        (HERMES, '<tool_call>{"arguments": {"n": 1,}, "name": "say"}', "", [ONE]),
        (HERMES, '<tool_call>{"function": {"name": "say", "arguments": {"n": 1}}}', "", [ONE]),
        (HERMES, '<tool_call>{"say": {"text": "a\nb"}}', "", [("say", {"text": "a\nb"})]),
        (HERMES, '<tool_call>{"name": "other", "arguments": {}}</tool_call>', "", [("other", {})]),
        (HERMES, '<tool_call>{"name": "Bob", "age": 3}</tool_call>', None, []),
        (HERMES, '<tool_call> other {"n": 1}', None, []),
        (HERMES, '<tool_call>{"name": "say", "arguments": {"n": 1.0}}', "", [ONE]),
        (HERMES, '<tool_call>{"name": "say", "arguments": {"text": "' + "cut " * 20, None, []),
        (HERMES, '<tool_call>{"name": "say", "arguments": {"n": 12', None, []),
        (HERMES, '<tool_call>{"name": "say", "arguments": {"text": "\\ud83e!"}}', None, []),
        (HERMES, '<tool_call>{"name": "say", "arguments": {"x": 1e999}}', None, []),
        (HERMES, " a <tool b \n", None, []),
        (LLAMA, ' {"name": "say", "parameters": {"n": 1}}; {"say": {"n": 1}}', "", [ONE] * 2),
        (LLAMA, '<|python_tag|>{"type": "f", "name": "say", "parameters": {"n": 1}}', "", [ONE]),
        (LLAMA, '{"answer": 42} and more', None, []),
        (LLAMA, f"for example {CALL}", None, []),
        (FORMATS["MISTRAL"], '[TOOL_CALLS]say[ARGS]{"n": 1}' * 2, "", [ONE] * 2),
        (FORMATS["GRANITE"], f"<|tool_call|>[{CALL}, {CALL}]", "", [SAID] * 2),
        (GO_LIST, f"[TOOL_CALLS][{CALL} {CALL}]", "", [SAID] * 2),
        (GO_NAMED, '<f>say[ARGS]{"n": 1}', "", [ONE]),
        (go(EACH + "{{ json .Function }}" + END), CALL, "", [SAID]),
        (go(f"```json\n{EACH}{GO_CALL}{END}\n```"), f"```json\n{CALL}\n```", "", [SAID]),
        (
            XML,
            xml("<parameter=text>", "a<b && c", "<parameter=n>", "7"),
            "",
            [("say", {"text": "a<b && c", "n": 7})],
        ),
        (
            XML,
            "Let me see.\n" + xml("<parameter=n>1</parameter>").removeprefix("<tool_call>"),
            "Let me see.",
            [ONE],
        ),
        (
            XML,
            xml("<parameter=text>", "</parameter>", "</parameter>", "<parameter=n>", "many"),
            "",
            [("say", {"text": "</parameter>", "n": "many"})],
        ),
        (
            XML,
            xml("<parameter=text>", "\n1 <parameter=q> </function> \n", "</parameter>"),
            "",
            [("say", {"text": "\n1 <parameter=q> </function> \n"})],
        ),
        (XML, "<tool_call>\n<function=say>\n<parameter=text>\n" + "cut " * 20, None, []),
        (XML, xml().replace("say", "sayings"), "", [("sayings", {})]),
        (XML, "<tool_call> is </tool_call>", None, []),
        (GEMMA, "<|tool_call>call:Say{n:1}<tool_call|>", "", [("Say", {"n": 1})]),
        (LLAMA, '{"name": "other", "parameters": {}}', None, []),
        (LLAMA, '<|python_tag|>{"name": "other", "parameters": {}}', "", [("other", {})]),
        (LLAMA, "<|python_tag|>print(1)", "print(1)", []),
        (go(EACH + GO_CALL + END), f"<|python_tag|>{CALL}", "", [SAID]),
        *(
            (each, '[TOOL_CALLS]say[CALL_ID]a1B2c3D4e[ARGS]{"n": 1}' * 2, "", [ONE] * 2)
            for each in WITH_IDS
        ),
        (GEMMA, '<|tool_call>call:say{"n": 1}<tool_call|>', "", [ONE]),
        (GEMMA, "<|tool_call>call:say{text:bare}<tool_call|>", None, []),
        (HARMONY, '<|channel|>commentary to=functions.say json<|message|>{"n":1}', "", [ONE]),
        (
            HARMONY,
            "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant<|channel|>commentary"
            ' to=functions.say <|constrain|>json<|message|>{"n":1}',
            "On it.",
            [ONE],
        ),
        (HARMONY, "<|channel|>analysis to=python code<|message|>print(1)", "", [PRINT]),
        (HARMONY, " to=python<|channel|>analysis<|message|>print(1)", "", [PRINT]),
        (HARMONY, "<|channel|>analysis to=code.find <|constrain|>json<|message|>{}", "", [FIND]),
        (HARMONY, "<|channel|>commentary to=functions.code.find<|message|>{}", "", [FIND]),
        (HARMONY, "<|channel|>final<|message|>mail to=me {}", "mail to=me {}", []),
    ],
)
def test_calls(reply_format, output, text, calls):
    """A text of None means that all of the output comes back as text."""
    for pieces in cuts(output):
        assert read(reply_format, pieces) == ("", output if text is None else text, calls)


THINKS = ReplyFormat(known.THINK)


@pytest.mark.parametrize(
    ("reply_format", "output", "thinking", "answer"),
    [
        (THINKS, "\n<think>\n a < b\n</think>\n\nc </think>", "a < b", "c </think>"),
        (ReplyFormat(known.THINK, is_thinking=True), "a</think> b", "a", "b"),
        (THINKS, "<think>never closed </thi", "never closed </thi", ""),
        (THINKS, "say <think>x</think>", "", "say <think>x</think>"),
        (THINKS, " <thin", "", " <thin"),
        (ReplyFormat(known.MISTRAL_THINK), "[THINK]a[/THINK]b", "a", "b"),
        (GEMMA, "<|channel>thought\n<channel|>b", "", "b"),
        (
            ReplyFormat(known.THINK, channels=known.GRANITE_CHANNELS),
            "<think>a</think><response>b</response>",
            "a",
            "b",
        ),
        (
            HARMONY,
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b",
            "a",
            "b",
        ),
    ],
)
def test_thinking(reply_format, output, thinking, answer):
    for pieces in cuts(output):
        assert read(reply_format, pieces) == (thinking, answer, [])


QUOTE = xml("<parameter=n>", "1", "</parameter>")


@pytest.mark.parametrize(
    ("output", "wanted"),
    [
        (f"<think>Hm.\n{QUOTE}\n", ("Hm.", "", [ONE])),
        (f"<think>{QUOTE} No.\n{QUOTE}\n{QUOTE}", (f"{QUOTE} No.", "", [ONE] * 2)),
        (f"<think>Like {QUOTE}</think>Yes.", (f"Like {QUOTE}", "Yes.", [])),
        (f"<think>Like {QUOTE} or so", (f"Like {QUOTE} or so", "", [])),
        (
            "<think><function=say><parameter=text></think>a",
            ("<function=say><parameter=text>", "a", []),
        ),
    ],
)
def test_a_call_in_thinking_counts_only_if_the_reply_ends_with_it(output, wanted):
    reply_format = expecting(known.QWEN_XML, thinking=known.THINK)
    for pieces in cuts(output):
        assert read(reply_format, pieces) == wanted
    cut_off = join_deltas(ReplyParser(reply_format).feed(output, is_last=True, is_cut=True))
    assert not cut_off.tool_calls


@pytest.mark.parametrize(
    ("reply_format", "output"),
    [
        (
            known.QWEN_XML,
            "<function=f><parameter=n>5.0</parameter><parameter=x>2.0</parameter>"
            '<parameter=all>[{"n": 1e1}]</parameter></function>',
        ),
        (known.GEMMA, "<|tool_call>call:f{n:5.0,x:2.0,all:[{n:1e1}]}<tool_call|>"),
    ],
)
def test_a_whole_number_gets_the_type_that_its_schema_asks_for(reply_format, output):
    fields = {"n": {"type": ["integer", "null"]}, "x": {"type": "number"}}
    schema = {"properties": fields | {"all": {"type": "array", "items": {"$ref": "#"}}}}
    ((_, arguments),) = read(
        ReplyFormat(calls=reply_format, tools={"f": schema}), [output.encode()]
    )[2]
    assert repr(arguments) == "{'n': 5, 'x': 2.0, 'all': [{'n': 10}]}"


@needs_shared
@pytest.mark.parametrize("name", replies.REPLY_BOUNDS)
@settings(max_examples=5)
@given(CALLS, st.sampled_from(["", "Hm, {a} < b."]))
def test_calls_come_back_as_the_vendors_template_wrote_them(name, calls, thinking):
    syntax, (tags, channels) = known.calls_in(source(name)), known.thinking_in(source(name))
    calls = calls[:1] if syntax.separator is None else calls
    output = written_reply(name, calls, thinking)
    reply_format = expecting(syntax, thinking=tags, channels=channels)
    for pieces in cuts(output):
        assert read(reply_format, pieces) == (thinking if thinking in output else "", "", calls)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=15)
@given(st.data())
def test_any_output_is_read_alike_however_it_is_cut_and_none_is_lost(name, data):
    syntax = FORMATS[name].calls
    starts = [h.trigger + h.before_name + "say" + h.after_name for h in syntax.heads]
    words = [*sorted(syntax.leading_words), syntax.closing, *'{}[]":,\\ \n1é', "{}", "x" * 70]
    words += ['{"text": "', "<parameter=text>", "</parameter>", "</function>", '<|"|>', "{n:"]
    words += ["<arg_key>text</arg_key><arg_value>", "</arg_value>", "(n=", ")", "'"]
    parts = st.sampled_from(starts) | st.sampled_from(words)
    output = "".join(data.draw(st.lists(parts, max_size=7)))
    _, text, calls = whole = read(FORMATS[name], [output.encode()])
    assert calls or text.replace("<|python_tag|>", "") == output.replace("<|python_tag|>", "")
    assert all(read(FORMATS[name], pieces) == whole for pieces in cuts(output))


def test_a_call_that_breaks_after_part_was_sent_is_not_closed():
    output = '<tool_call>{"name": "say", "arguments": {"n": 1, "more": {"a": ["' + "rm " * 30
    parser = ReplyParser(HERMES)
    whole = join_deltas(parser.feed(output) + parser.feed("", is_last=True))
    assert "".join(piece.text for piece in whole.call_pieces).endswith('["' + "rm " * 30)
    assert (whole.text, whole.tool_calls, whole.call_pieces[-1].state) == (output, (), "broken")


DEEP = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    ("reply_format", "output", "calls"),
    [
        (HERMES, '<tool_call>{"name": "say", "arguments": {"more": ' + DEEP + "}}", []),
        (HERMES, '<tool_call>{"name": "say", "arguments": "' + DEEP + '"}', []),
        (XML, xml("<parameter=more>", DEEP, "</parameter>"), [("say", {"more": DEEP})]),
    ],
    ids=["json", "quoted", "xml"],
)
def test_deep_nesting_is_text(reply_format, output, calls):
    assert read(reply_format, [output.encode()]) == ("", "" if calls else output, calls)


@pytest.mark.parametrize("unit", ["a", " ", "<tool_call>", "\\n", "</parameter> "])
@pytest.mark.parametrize(
    ("reply_format", "start"),
    [
        (HERMES, ""),
        (HERMES, '<tool_call>{"name": "say", "arguments": {"text": "'),
        (XML, "<function=say><parameter=text>"),
    ],
)
def test_what_was_read_is_not_read_again(reply_format, start, unit):
    parser = ReplyParser(reply_format)
    for text in [start, *[unit] * 200]:
        parser.feed(text)
    assert len(parser._cursor._text) < 40
