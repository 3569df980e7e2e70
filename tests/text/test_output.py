import pytest
from hypothesis import given
from hypothesis import strategies as st

from wherry.messages import Logprob, join_deltas
from wherry.text.output import OutputStream
from wherry.text.reply.parser import Expected


def emit(stops, pieces):
    stream, deltas = OutputStream(stops, Expected()), []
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
