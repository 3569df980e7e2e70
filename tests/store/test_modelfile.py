import pytest
from hypothesis import given
from hypothesis import strategies as st

from wherry.errors import RequestError
from wherry.store.modelfile import Modelfile, format_modelfile, parse_modelfile

TEXT = '''# A comment
from tiny

Parameter Temperature .5
PARAMETER stop "a b "
parameter stop #
SYSTEM """Café "one".
# two"""
MESSAGE User Is it far?
LICENSE one
'''
WANTED = Modelfile(
    "tiny",
    {
        "parameters": {"temperature": 0.5, "stop": ["a b ", "#"]},
        "system": 'Café "one".\n# two',
        "messages": [{"role": "user", "content": "Is it far?"}],
        "license": ["one"],
    },
)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_however_it_was_saved(encoding, ending):
    assert parse_modelfile(TEXT.replace("\n", ending).encode(encoding)) == WANTED


@pytest.mark.parametrize(
    ("line", "clue"),
    [
        (b"SYSTME x", "systme"),
        (b"PARAMETER temprature 1", "temprature"),
        (b"PARAMETER top_k many", "top_k"),
        (b'SYSTEM """open', "never closed"),
        (b"MESSAGE narrator x", "role"),
        (b"SYSTEM", "lacks its value"),
        (b"SYSTEM caf\xe9", "not UTF-8"),
        (b'PARAMETER stop "END" too\nSYSTEM Say "hi"', "runs on"),
        (b'SYSTEM "Be brief.\nPARAMETER stop "END"', "runs on"),
        (b'SYSTEM """Be brief.\nTEMPLATE """{{ .Prompt }}"""', "runs on"),
        ("PARAMETER stop “END”".encode(), 'only " quotes'),
        (b"PARAMETER stop 'END'", 'only " quotes'),
        (b"PARAMETER stop END # note", "comment"),
        (b'PARAMETER stop "a", "b"', "several"),
        (b'PARAMETER stop ["a"]', "several"),
    ],
)
def test_errors_name_their_line(line, clue):
    with pytest.raises(RequestError, match=f"line 3.*{clue}"):
        parse_modelfile(b"FROM tiny\r\n\r\n" + line + b"\r\n")


def test_a_comment_may_follow_a_closed_value():
    text = """FROM tiny
PARAMETER stop "END" # the "end"
PARAMETER stop ### User:
PARAMETER stop '''
PARAMETER top_k 3  # few
SYSTEM \"\"\"a
b\"\"\" # note
TEMPLATE \"\"\"c\"\"\"
"""
    parameters = {"stop": ["END", "### User:", "'''"], "top_k": 3}
    wanted = {"parameters": parameters, "system": "a\nb", "template": "c"}
    assert parse_modelfile(text.encode()).fields == wanted


@given(st.lists(st.sampled_from([*"a \"#\n\t\r'“”", '"""', "\nFROM "]), min_size=1).map("".join))
def test_what_is_written_reads_back_or_is_left_to_the_stored_model(text):
    modelfile = Modelfile("/a path/m", {"system": text, "parameters": {"stop": [text], "seed": 3}})
    again = parse_modelfile(format_modelfile(modelfile, "stored").encode())
    assert again == modelfile or (again.source == "stored" and ('"' in text or "\r" in text))
    assert again.fields.get("system", text) == text
    assert again.fields["parameters"].get("stop", [text]) == [text]


@given(st.lists(st.sampled_from([*TEXT.encode().split(), b"\n", b" ", b'"""', b"\xff\xfe", b"\0"])))
def test_anything_parses_or_is_refused(words):
    try:
        assert parse_modelfile(b" ".join(words)).source
    except RequestError as error:
        assert "Modelfile" in str(error)


@pytest.mark.parametrize("lines", [b"ADAPTER a\nADAPTER b", b"FROM a\nFROM b"])
def test_a_second_adapter_or_projector_is_refused(lines):
    with pytest.raises(RequestError, match=r"line 3.*one adapter at most"):
        parse_modelfile(b"FROM m\n" + lines)
