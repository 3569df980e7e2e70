"""What a grammar allows must parse and fit, by pydantic. And it must allow what models write."""

import re
from dataclasses import replace

import pytest

from wherry.errors import BadOutputError, RequestError
from wherry.protocol.conversation import read_format
from wherry.protocol.messages import Delta, Message, Request, ToolCall
from wherry.text.constraints import validation
from wherry.text.go.template import GoTemplate
from wherry.text.reply import known
from wherry.text.reply.parser import ReplyFormat
from wherry.text.template import Conversation

from support import replies
from support.grammars import SCHEMAS, TRIP, Model, Stop, Trip, asking, check, model_in
from support.replies import read, source, written_reply
from support.server import AGENT_TEMPLATE
from support.shared import SHARED, needs_shared

GO_MISTRAL = (
    '{{ .Tools }}{{ if .ToolCalls }}[TOOL_CALLS] [{{ range .ToolCalls }}{"name": '
    '"{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}]<|im_end|>{{ end }}'
)
GO_HERMES = AGENT_TEMPLATE.replace("call>", "tool_call>")
NAMES = (
    "HERMES",
    "QWEN_XML",
    "LLAMA",
    "MISTRAL",
    "MISTRAL_LIST",
    "MISTRAL_WITH_IDS",
    "GRANITE",
    "DEEPSEEK_R1",
    "GLM",
    "KIMI",
    "LFM2",
    "OLMO",
)
FORMATS = {
    **{name: ReplyFormat(known.THINK, calls=getattr(known, name)) for name in NAMES},
    "GEMMA": ReplyFormat(known.GEMMA_THINK, False, known.GEMMA_CHANNELS, known.GEMMA),
    "HARMONY": ReplyFormat(known.HARMONY_THINK, False, known.HARMONY_CHANNELS, known.HARMONY),
    "GO": ReplyFormat(known.THINK, calls=GoTemplate(GO_HERMES).features.calls),
    "GO_LIST": ReplyFormat(known.THINK, calls=GoTemplate(GO_MISTRAL).features.calls),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_in(tmp_path_factory.mktemp("grammars"))


def thought(reply_format):
    return "Hm".join(reply_format.thinking) + reply_format.channels.gap


@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_fits_its_schema_with_thinking_or_without(model, name):
    reply_format = replace(FORMATS[name], tools=SCHEMAS)
    for seed in range(12):
        wish = thought(reply_format) if seed % 2 else "Hello"
        thinking, text, calls = read(
            reply_format, model.reply(asking(must_call=True), reply_format, wish, seed)
        )
        assert (thinking, text) == ("Hm" if seed % 2 else "", "")
        check(calls)


@pytest.mark.parametrize("name", FORMATS)
def test_with_strict_tools_text_is_free_but_a_call_that_starts_must_fit(model, name):
    reply_format, request = replace(FORMATS[name], tools=SCHEMAS), asking(strict=True)
    prose = reply_format.channels.answer_opening + "Any {text} <at> all: é"
    for start in ("", thought(reply_format)):
        assert model.text(request, reply_format, start + prose) == start + prose
        for seed, head in enumerate(reply_format.calls.heads * 2):
            before = " " if head.only_first or reply_format.channels.gap else "So. "
            is_spelt = seed >= len(reply_format.calls.heads) and not (start and head.only_first)
            wish = start + before + head.trigger + "nonsense"
            check(read(reply_format, model.reply(request, reply_format, wish, seed, is_spelt))[2])


@pytest.mark.parametrize("name", FORMATS)
def test_with_a_choice_of_none_no_call_can_start(model, name):
    reply_format = FORMATS[name]
    for head in reply_format.calls.heads:
        text = model.text(asking(callable_tools=()), reply_format, head.trigger + "go")
        assert not text.startswith(head.trigger)


@pytest.mark.parametrize("name", FORMATS)
def test_a_schema_holds_with_thinking_or_without_and_leaves_room_for_calls(model, name):
    request, plain = Request(schema=SCHEMAS["go"]), replace(FORMATS[name], calls=None)
    for reply_format, wish, wanted in (
        (plain, thought(plain), "Hm"),
        (plain, "Hello", ""),
        (replace(plain, is_thinking=True), "Hm" + plain.thinking.closing, "Hm"),
        (replace(plain, thinking=None), thought(plain), ""),
    ):
        thinking, text, _ = read(reply_format, model.reply(request, reply_format, wish))
        assert thinking == wanted and Trip.model_validate_json(text)
    reply_format = replace(FORMATS[name], tools=SCHEMAS)
    request, head = asking(schema={"type": "object"}), reply_format.calls.heads[0]
    wish = head.trigger + head.before_name + "go" + head.after_name
    if not head.only_first:
        check(read(reply_format, model.reply(request, reply_format, wish))[2])
    wish = reply_format.channels.answer_opening + '{"name": "Bo"}'
    assert read(reply_format, model.reply(request, reply_format, wish))[1] == '{"name": "Bo"}'


@pytest.mark.parametrize("tags", [known.THINK, known.HARMONY_THINK, known.MISTRAL_THINK])
def test_a_model_that_would_end_its_turn_while_thinking_still_answers(model, tags):
    request = Request(schema=SCHEMAS["go_on"])
    for reply_format, wish in (
        (ReplyFormat(tags), tags.opening + "Hm"),
        (ReplyFormat(tags, True), "Hm"),
    ):
        thinking, text, _ = read(reply_format, model.reply(request, reply_format, wish))
        assert thinking == "Hm" and Stop.model_validate_json(text)


@pytest.mark.parametrize("name", ["HERMES", "QWEN_XML", "GEMMA"])
def test_a_call_has_only_the_arguments_that_its_tool_lists(model, name):
    schemas = {"now": {"type": "object", "properties": {}}}
    reply_format, head = replace(FORMATS[name], tools=schemas), FORMATS[name].calls.heads[0]
    wish = head.trigger + head.before_name + "now" + head.after_name + '{"zone": 1}'
    pieces = model.reply(asking(schemas, must_call=True), reply_format, wish)
    assert read(reply_format, pieces)[2][0] == ("now", {})


@pytest.mark.parametrize("name", ["GO", "HERMES"])
def test_each_call_may_have_its_own_wrapper_and_a_line_break_may_follow(model, name):
    reply_format = replace(FORMATS[name], tools=SCHEMAS)
    (head,), syntax = reply_format.calls.heads, reply_format.calls
    parts = (head.trigger, head.before_name, "go_on", head.after_name, '{"at": 5}')
    wish = "".join([*parts, syntax.closing, syntax.ending, "\n"]) * 2
    pieces = model.reply(asking(strict=True), reply_format, wish)
    assert b"".join(pieces).decode() == wish
    assert read(reply_format, pieces) == ("", "", [("go_on", {"at": 5})] * 2)


@needs_shared
@pytest.mark.parametrize("name", sorted(replies.REPLY_BOUNDS.keys() - {replies.NEMO}))
def test_a_call_as_the_vendors_template_writes_it_is_allowed(model, name):
    syntax, (tags, channels) = known.calls_in(source(name)), known.thinking_in(source(name))
    calls = [("go", TRIP), ("go_on", {"at": 5})][: 1 if syntax.separator is None else 2]
    wish, reply_format = (
        written_reply(name, calls, "Hm"),
        ReplyFormat(tags, False, channels, syntax, SCHEMAS),
    )
    assert model.text(asking(strict=True), reply_format, wish) == wish
    single = replace(reply_format, one_call=True)
    assert read(single, model.reply(asking(strict=True), single, wish))[2] == calls[:1]


@pytest.mark.parametrize(
    "calls",
    [
        '{{ range .ToolCalls }}{{ "<f>" }}{"name":{{ json .Function.Name }},"arguments":'
        "{{ .Function.Arguments }}}{{ end }}",
        "{{ if .ToolCalls }}<f>{{ json .ToolCalls }}</f>{{ end }}",
        "{{ range .ToolCalls }}<tool_call>\n<function={{ .Function.Name }}>\n"
        "{{ range $k, $v := .Function.Arguments }}<parameter={{ $k }}>\n{{ $v }}\n</parameter>\n"
        "{{ end }}</function>\n</tool_call>{{ end }}",
    ],
    ids=["quoted", "listed", "xml"],
)
def test_a_go_templates_own_calls_are_read_and_a_forced_one_begins_alike(model, calls):
    template = GoTemplate("{{ $_ := .Tools }}{{ range .Messages }}" + calls + "{{ end }}")
    message = Message("assistant", tool_calls=(ToolCall("", "go_on", {"at": 5}),))
    written = template.render(Conversation((message,)))
    reply_format = ReplyFormat(calls=template.features.calls, tools=SCHEMAS, one_call=True)
    assert read(reply_format, [written.encode()]) == ("", "", [("go_on", {"at": 5})])
    pieces = model.reply(asking(must_call=True), reply_format)
    assert b"".join(pieces).decode()[:3] == written[:3]
    check(read(reply_format, pieces)[2])


@needs_shared
def test_text_that_the_tokenizer_would_change_can_still_be_forced():
    model = Model(SHARED / "data/vocab/ggml-vocab-llama-spm.gguf")
    assert model.text(Request(schema=read_format({"regex": "a▁b c"})), ReplyFormat()) == "a▁b c"


def test_a_model_that_wants_to_talk_after_a_forced_call_makes_no_other(model):
    reply_format = replace(FORMATS["HERMES"], tools=SCHEMAS)
    wish = '<tool_call>\n{"name": "go_on", "arguments": {"at": 5}}\n</tool_call>'
    for seed in range(8):
        assert model.text(asking(must_call=True), reply_format, wish + "So.", seed) == wish


SUMS = 'start: sum\nsum: N | "(" sum "+" N ")"\nN: /[1-9]/'


@pytest.mark.parametrize(
    ("format", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]+\.\n?"}, r"[0-9]{3}/[a-c]+\.\n?"),
        ({"regex": "^(yes|no)$"}, "yes|no"),
        ({"lark": SUMS}, r"\(*[1-9](\+[1-9]\))*"),
        ({"lark": 'start: "a" N\nN: /[1-9]/\n%ignore "_"'}, "_*a_*[1-9]_*"),
        ({"type": "grammar", "syntax": "lark", "definition": 'root ::= "x" [0-3]'}, "x[0-3]"),
        ({"lark": 'start: "a ::= b"'}, "a ::= b"),
    ],
)
def test_regex_and_lark_grammars(model, format, pattern):
    request = Request(schema=read_format(format))
    for seed, reply_format in enumerate([ReplyFormat(), FORMATS["HARMONY"], FORMATS["GEMMA"]] * 2):
        wish = thought(reply_format) if reply_format.thinking else ""
        assert re.fullmatch(
            pattern, read(reply_format, model.reply(request, reply_format, wish, seed))[1]
        )


@pytest.mark.parametrize(
    ("format", "clue"),
    [
        ({"regex": "(a"}, "grammar.*unclosed group"),
        ({"lark": "start: missing"}, "grammar.*missing"),
        ({"lark": "root ::= ("}, "grammar"),
        ({"type": "boat"}, "JSON schema.*boat"),
    ],
)
def test_a_format_that_is_wrong_is_refused_in_one_line(model, format, clue):
    with pytest.raises(RequestError, match=clue) as caught:
        model.grammars.for_request(Request(schema=read_format(format)), ReplyFormat())
    assert "\n" not in str(caught.value)


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
WORD = {"type": "string", "maxLength": 2}
NEEDS_N = {"properties": {"n": DIGIT}, "required": ["n"], "additionalProperties": False}
# Each with arguments that fit, and ones that only a check of the finished value can refuse.
BEYOND_GRAMMARS = {
    "uniqueItems": (
        {"a": {"type": "array", "items": DIGIT, "maxItems": 3, "uniqueItems": True}},
        *({"a": [1, 2]}, {"a": [1, 1]}),
    ),
    "not": ({"a": DIGIT | {"not": {"const": 1}}}, {"a": 2}, {"a": 1}),
    "lookahead": ({"a": WORD | {"pattern": r"^(?!x)\p{L}"}}, {"a": "é"}, {"a": "x"}),
    "oneOf": ({"a": {"oneOf": [DIGIT, DIGIT | {"minimum": 5}]}}, {"a": 1}, {"a": 7}),
}


@pytest.mark.parametrize("name", ["HERMES", "QWEN_XML", "GEMMA"])
@pytest.mark.parametrize("keyword", BEYOND_GRAMMARS)
def test_all_that_can_be_is_enforced_and_the_rest_is_checked(model, name, keyword):
    more, good, bad = BEYOND_GRAMMARS[keyword]
    schema = {"properties": {"n": DIGIT} | more, "required": ["n"], "type": "object"}
    request = asking({"odd": schema}, must_call=True)
    reply_format = replace(FORMATS[name], tools={"odd": schema}, one_call=True)
    for seed in range(3):
        ((_, arguments),) = read(reply_format, model.reply(request, reply_format, "", seed))[2]
        assert arguments["n"] in range(10) and arguments.keys() <= {"n", "a"}
    _, check = model.grammars.for_request(request, reply_format)
    check.see(Delta(tool_calls=(ToolCall("", "odd", {"n": 1} | good),)))
    with pytest.raises(BadOutputError, match=r"odd does not fit its schema at \$.a"):
        check.see(Delta(tool_calls=(ToolCall("", "odd", {"n": 1} | bad),)))


@pytest.mark.parametrize("name", ["HERMES", "QWEN_XML", "GEMMA"])
@pytest.mark.parametrize("keyword", ["oneOf", "allOf"])
def test_arguments_that_a_schema_spreads_over_its_parts_are_still_required(model, name, keyword):
    schema = {"type": "object", keyword: [NEEDS_N, {"$ref": "#/$defs/n"}], "$defs": {"n": NEEDS_N}}
    reply_format = replace(FORMATS[name], tools={"odd": schema}, one_call=True)
    ((_, arguments),) = read(
        reply_format, model.reply(asking(reply_format.tools, must_call=True), reply_format)
    )[2]
    assert arguments["n"] in range(10)


def test_a_tools_schema_that_is_not_valid_is_refused_by_name(model):
    schemas = {"fine": NEEDS_N, "odd": {"properties": {"a": {"type": "boat"}}}}
    with pytest.raises(RequestError, match=r"tool odd cannot be enforced.*boat"):
        model.grammars.for_request(
            asking(schemas, must_call=True), replace(FORMATS["HERMES"], tools=schemas)
        )


@pytest.mark.parametrize(
    "schema",
    [{"pattern": "^(?=(a|aa)+$)"}, {"not": {"$ref": "#"}}, {"not": {"$ref": "file:///absent"}}],
)
def test_a_check_that_cannot_end_is_an_error(schema, monkeypatch):
    monkeypatch.setattr(validation, "_CHECK_SECONDS", 0.1)
    check = validation.ReplyCheck({}, schema)
    check.see(Delta(f'"{"a" * 80}!"'))
    with pytest.raises(BadOutputError, match="could not be checked"):
        check.finish()


POINT = {"type": "object", "properties": {"x": {"const": 1}}, "required": ["x"]}
NAMED = {"properties": {"y": {"const": 2}}, "required": ["y"]}


@pytest.mark.parametrize(
    ("schema", "fitting", "is_open"),
    [
        (POINT, '{"x": 1}', False),
        ({"type": "array", "items": {"anyOf": [POINT]}, "maxItems": 1}, '[{"x": 1}]', False),
        ({"$ref": "#/$defs/p", "$defs": {"p": POINT}}, '{"x": 1}', False),
        (
            {"allOf": [{"$ref": "#/$defs/p"}, NAMED], "$defs": {"p": POINT}},
            '{"x": 1, "y": 2}',
            False,
        ),
        (POINT | {"anyOf": [NAMED]}, '{"x": 1, "y": 2}', False),
        (POINT | {"additionalProperties": True}, '{"x": 1}', True),
        ({"type": "object", "properties": {}}, '{"x": 1}', True),
    ],
)
def test_a_constrained_model_writes_only_the_keys_that_are_listed(model, schema, fitting, is_open):
    request, invented = Request(schema=schema), fitting.replace("}", ', "z": 3}')
    assert model.text(request, ReplyFormat(), fitting) == fitting
    assert ('"z"' in model.text(request, ReplyFormat(), invented)) == is_open


def test_a_tools_nested_object_has_only_its_listed_keys_too(model):
    tools = {"f": {"properties": {"at": POINT}, "required": ["at"]}}
    wish = '<tool_call>\n{"name": "f", "arguments": {"at": {"x": 1, "z": 3}}}\n</tool_call>'
    reply_format = ReplyFormat(calls=known.HERMES, tools=tools, one_call=True)
    pieces = model.reply(asking(tools, must_call=True), reply_format, wish)
    assert read(reply_format, pieces)[2] == [("f", {"at": {"x": 1}})]


def test_a_long_chain_of_merged_objects_is_refused(model):
    links = {
        f"d{n}": {"$ref": f"#/$defs/d{n + 1}", "properties": {f"p{n}": {}}} for n in range(5000)
    }
    with pytest.raises(RequestError, match="merges too many"):
        model.text(Request(schema={"$defs": links}), ReplyFormat())
