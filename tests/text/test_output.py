import pytest
from hypothesis import given
from hypothesis import strategies as st

from wherry.messages import Logprob, join_deltas
from wherry.text.output import OutputStream
from wherry.text.thinking import ThinkingSplitter, ThinkingTags
from wherry.text.tool_calls import CallSyntax, ToolCallParser

TAGS = ThinkingTags("<think>", "</think>")
HERMES = CallSyntax("<tool_call>", ("</tool_call>",))


def emit(stream, pieces):
    deltas = []
    for piece in pieces:
        data = piece if isinstance(piece, bytes) else piece.encode()
        deltas.append(stream.feed(data, Logprob(data, -1.0)))
        if stream.stop_string:
            break
    return [*deltas, stream.finish()]


def cuts(text):
    data = text.encode()
    yield [bytes([byte]) for byte in data]
    yield from ([data[:at], data[at:]] for at in range(len(data)))


@pytest.mark.parametrize(
    ("stops", "pieces", "texts"),
    [
        ([], [b"\xe6\xb0", b"\xb4"], ["", "水", ""]),
        ([], [b"a", b"\xe6\xb0"], ["a", "", "\ufffd"]),
        ([], [b" \xd1", b"\x8f"], [" ", "я", ""]),
        (["45"], ["123", "456"], ["123", "", ""]),
        (["END!"], ["E", "ND", "!"], ["", "", "", ""]),
        (["END!"], ["E", "ND", "?"], ["", "", "END?", ""]),
        (["END!"], ["an E"], ["an ", "E"]),
        (["\n"], ["ok", ".\n"], ["ok", ".", ""]),
        (["z", "y"], ["x y z"], ["x ", ""]),
    ],
)
def test_what_each_token_releases(stops, pieces, texts):
    assert [delta.text for delta in emit(OutputStream(stops), pieces)] == texts


def test_both_halves_of_a_character_keep_their_logprobs():
    whole = join_deltas(emit(OutputStream([]), [b" \xd1", b"\x8f"]))
    assert b"".join(entry.piece for entry in whole.logprobs).decode() == whole.text == " я"


@given(
    st.lists(st.binary(max_size=4) | st.text("abé", max_size=3).map(str.encode)),
    st.text("abé", min_size=1, max_size=4),
)
def test_the_stream_is_the_text_before_the_stop_string(pieces, stop):
    wanted = b"".join(pieces).decode(errors="replace").split(stop)[0]
    assert join_deltas(emit(OutputStream([stop]), pieces)).text == wanted


@pytest.mark.parametrize(
    ("output", "is_open", "thinking", "answer"),
    [
        ("\n<think>\n a < b</think>\n\nc </think>", False, "a < b", "c </think>"),
        ("a</think> b", True, "a", "b"),
        ("<think>never closed </thi", False, "never closed </thi", ""),
        ("say <think>x</think>", False, "", "say <think>x</think>"),
        (" <thin", False, "", " <thin"),
    ],
)
def test_thinking(output, is_open, thinking, answer):
    for pieces in cuts(output):
        whole = join_deltas(emit(OutputStream([], ThinkingSplitter(TAGS, is_open=is_open)), pieces))
        assert (whole.thinking, whole.text) == (thinking, answer)


CALL = '{"name": "say", "arguments": {"text": "x}y\\\\\\"é"}}'
SAID = ("say", {"text": 'x}y\\"é'})


@pytest.mark.parametrize(
    ("syntax", "output", "text", "calls"),
    [
        (HERMES, f"Sure.<tool_call>\n{CALL}\n</tool_call>", "Sure.", [SAID]),
        (HERMES, f"<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>", "", [SAID] * 2),
        (HERMES, f"<tool_call>{CALL}</tool_call> Done.", "Done.", [SAID]),
        (HERMES, '<tool_call>{"name": "say_more"}</tool_call>', "", [("say_more", {})]),
        (
            HERMES,
            '<tool_call>{"name": "say", "arguments": "{\\"a\\": 1}"}',
            "",
            [("say", {"a": 1})],
        ),
        (HERMES, '<tool_call>{"name": "other", "arguments": {}}</tool_call>', None, []),
        (HERMES, '<tool_call>{"name": "say", "arguments": {"cut', None, []),
        (HERMES, "a <tool b", None, []),
        (CallSyntax("[TOOL_CALLS] ["), f"[TOOL_CALLS] [{CALL}, {CALL}]", "", [SAID] * 2),
        (CallSyntax("<f>", ("[ARGS]",)), '<f>say[ARGS]{"a": 1}', "", [("say", {"a": 1})]),
        (CallSyntax("{"), ' {"name": "say", "parameters": {"a": 1}}', "", [("say", {"a": 1})]),
        (CallSyntax("{"), '{"answer": 42} and more', None, []),
        (CallSyntax("{"), f"for example {CALL}", None, []),
    ],
)
def test_tool_calls_cut_at_every_byte(syntax, output, text, calls):
    """A text of None means that all of the output comes back as text."""
    for pieces in cuts(output):
        stream = OutputStream([], tools=ToolCallParser(syntax, ["say", "say_more"]))
        whole = join_deltas(emit(stream, pieces))
        assert whole.text == (output if text is None else text)
        assert [(call.name, call.arguments) for call in whole.tool_calls] == calls
