import pytest
from hypothesis import given
from hypothesis import strategies as st

from wherry.protocol.messages import Logprob, join_deltas
from wherry.text.output import OutputStream
from wherry.text.reply.parser import ReplyFormat
from wherry.text.stops import StopScanner


def emit(stops, pieces):
    stream, deltas = OutputStream(stops, ReplyFormat()), []
    for piece in pieces:
        data = piece if isinstance(piece, bytes) else piece.encode()
        deltas.append(join_deltas(stream.feed(data, Logprob(data, -1.0))))
        if stream.stop_string:
            break
    return [*deltas, join_deltas(stream.finish())]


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
    assert [delta.text for delta in emit(stops, pieces)] == texts


def test_both_halves_of_a_character_keep_their_logprobs():
    whole = join_deltas(emit([], [b" \xd1", b"\x8f"]))
    assert b"".join(entry.piece for entry in whole.logprobs).decode() == whole.text == " я"


@given(
    st.lists(st.binary(max_size=4) | st.text("abé", max_size=3).map(str.encode)),
    st.text("abé", min_size=1, max_size=4),
)
def test_the_stream_is_the_text_before_the_stop_string(pieces, stop):
    wanted = b"".join(pieces).decode(errors="replace").split(stop)[0]
    assert join_deltas(emit([stop], pieces)).text == wanted


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=3, max_size=9)))
def test_just_what_may_begin_a_stop_string_is_held_back(pieces, stops):
    scanner, text, sent = StopScanner(stops), "", ""
    for piece in pieces:
        text, sent = text + piece, sent + scanner.feed(piece)
        if found := [(text.index(stop), stop) for stop in stops if stop in text]:
            assert (len(sent), scanner.matched) == min(found)
            return
        starts = [at for at in range(len(text)) if any(s.startswith(text[at:]) for s in stops)]
        assert sent == text[: min(starts, default=len(text))]


def test_long_stop_strings_cost_a_few_comparisons_a_character():
    class Counted(str):
        looks = 0

        def __getitem__(self, index):
            Counted.looks += 1
            return super().__getitem__(index)

    scanner = StopScanner([Counted("a" * 8000 + "b"), Counted("a" * 4000 + "b" + "a" * 4000)])
    assert sum(len(scanner.feed("aaaa")) for _ in range(3000)) == 4000
    assert 24_000 < Counted.looks < 24_000 * 6
