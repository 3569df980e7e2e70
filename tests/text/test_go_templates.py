import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wherry.errors import RequestError
from wherry.protocol.messages import Message, ToolCall
from wherry.text.go.template import GoTemplate
from wherry.text.template import Conversation

from support.shared import SHARED, needs_shared

SYSTEM = Message("system", "You are a helpful assistant.")
TURNS = (
    Message("user", "Hello, how are you?"),
    Message("assistant", "I'm doing great. How can I help you today?"),
    Message("user", "I'd like to show off how chat templating works!"),
)
PUBLIC_CASES = {
    "user": TURNS[:1],
    "user-assistant-user": TURNS,
    "system-user-assistant-user": (SYSTEM, *TURNS),
}


@needs_shared
@pytest.mark.parametrize(
    "path", sorted(SHARED.glob("data/go-templates/*.gotmpl")), ids=lambda path: path.stem
)
def test_public_templates(path):
    template = GoTemplate(path.read_bytes().decode())
    for case, messages in PUBLIC_CASES.items():
        wanted = (path.parent / "testdata" / path.name / case).read_bytes().decode()
        assert template.render(Conversation(messages)) == wanted


def render(source, *messages, **fields):
    return GoTemplate(source).render(Conversation(messages or (Message("user", "é<"),), **fields))


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("a {{- /* x */ -}} b", "ab"),
        ('{{ len .Prompt }} {{ -3 }} {{ `a\\n` }} {{ "a\\tb" }}', "3 -3 a\\n a\tb"),
        ('{{ or "" 0 "c" }}{{ and 1 0 (index .Prompt 99) }}{{ not "" }}', "c0true"),
        ("{{ eq 2 1 2 }} {{ lt 1 2 }} {{ ge 1 2 }}", "true true false"),
        ("{{ if .System }}a{{ else if .Prompt }}b{{ else }}c{{ end }}", "b"),
        ("{{ with .System }}{{ . }}{{ else }}none{{ end }}", "none"),
        ("{{ $x := 1 }}{{ if true }}{{ $x = 2 }}{{ $x := 3 }}{{ end }}{{ $x }}", "2"),
        ('{{ printf "%*d|%*s|%.*f|%.*s" 3 7 -2 "a" 1 2.26 2 "abc" }}', "  7|a |2.3|ab"),
        ('{{ .Prompt | printf "%s|%q" "a" }}', 'a|"é<"'),
        ('{{ printf "%s=%03d %v" "a" 7 true }}{{ print 1 2 "x" }}', "a=007 true1 2x"),
        ("{{ json .Prompt }}", '"é\\u003c"'),
        (
            "{{ range .Messages }}{{continue}}x{{ else }}y{{ end }}{{ (index .Messages 0).Role }}",
            "user",
        ),
    ],
)
def test_language(source, wanted):
    assert render(source) == wanted


def test_a_tools_whole_schema_reaches_the_template():
    city = {"anyOf": [{"const": "Oslo"}, {"$ref": "#/$defs/c"}], "default": "Oslo"}
    schema = {"type": "object", "properties": {"city": city}, "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "f", "description": "d", "parameters": schema}}
    text = render("{{ range .Messages }}{{ end }}{{ range .Tools }}{{ . }}{{ end }}", tools=(tool,))
    assert all(
        word in text for word in ("anyOf", "const", "$ref", "default", "additionalProperties")
    )


def test_features_are_learnt_from_the_template():
    source = (
        "{{ .Tools }}{{ range .Messages }}{{ if .Thinking }} <t>\n{{ .Thinking }}</t> {{ end }}"
        '{{ if .ToolCalls }}[CALLS] [{{ range .ToolCalls }}{"name": {{ .Function.Name }}}{{ end }}]'
        "{{ end }}{{ end }}"
    )
    features = GoTemplate(source).features
    assert features.thinking == ("<t>", "</t>")
    assert features.calls.heads == (("[CALLS]", ' [{"name": "', '", "arguments": '),)
    assert not features.passes_through and GoTemplate("{{ .Prompt }}").features.passes_through
    call = Message("assistant", tool_calls=(ToolCall("1", "f", {}),))
    assert render(source, call).endswith('[CALLS] [{"name": f}]')


def test_an_older_template_loses_no_tool_result():
    messages = (Message("user", "a"), Message("assistant", "b"), Message("tool", "c"))
    assert render("<{{ .Prompt }}|{{ .Response }}>", *messages) == "<a|b><c|"


@pytest.mark.parametrize(
    "source",
    [
        "{{ if }}",
        "{{ range .Messages }}",
        "{{ nosuch 1 }}",
        "{{ $undefined }}",
        "{{ index .Messages 9 }}",
        "{{ " + "(" * 5000 + " }}",
        "{{ range 1000000000 }}{{ end }}",
        '{{ $x := "ab" }}{{ range 99 }}{{ $x = print $x $x }}{{ end }}',
        '{{ printf "%999999999d" 1 }}',
        '{{ printf "%*d" 999999999 1 }}',
    ],
)
def test_bad_or_endless_templates_are_refused(source):
    with pytest.raises(RequestError, match="template"):
        render(source)


WORDS = [
    *("{{", "}}", "{{-", "-}}", " ", "(", ")", "|", ":=", "=", ",", '"a"', "`", "1", "-2", "$"),
    *("$x", ".", "if", "else", "end", "range", "with", "break", "len", "slice", "index", "eq"),
    *("lt", "json", "nil", "printf", "toTypeScriptType", ".Messages", ".Role", ".Tools"),
    *(".Prompt", "/*", "*/"),
]


@settings(max_examples=600)
@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=6), max_size=4))
def test_any_template_renders_or_is_refused(actions):
    try:
        assert isinstance(
            render("".join("{{ " + " ".join(words) + " }}" for words in actions)), str
        )
    except RequestError as error:
        assert "template" in str(error)
