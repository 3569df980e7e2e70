"""Reads JSON and its variants: Python's, and Gemma's, with bare keys and a token for a quote."""

import re
from collections.abc import Callable

from wherry.text.reply.cursor import Cursor, MalformedError, Markers, Reading
from wherry.text.reply.document import Document, decoded

GEMMA_QUOTE = '<|"|>'
BARE_KEY = re.compile(r"""[^:{}\[\],"'<\n]*""")
# Templates print a bare value as Python does, and models learn that.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_STRING_STOPS = {quote: Markers([quote, "\\"]) for quote in "\"'"}
_STRING_STOPS[GEMMA_QUOTE] = Markers([GEMMA_QUOTE])
_QUOTES, _OPENERS = Markers(_STRING_STOPS), Markers([*"{[", *_STRING_STOPS])
_MARKS = {mark: Markers([mark]) for mark in ":,]}(=)"}
_WORD, _KEYWORD = re.compile(r"[\w.+-]*"), re.compile(r"[^=(),\n]*")


def read_value(cursor: Cursor, document: Document) -> Reading[None]:
    opener = yield from cursor.token(_OPENERS)
    if not opener:
        word = yield from cursor.run(_WORD)
        if not (yield from cursor.ahead(1)):  # A number may have been cut short.
            raise MalformedError
        document.put(decoded(PYTHON_WORDS.get(word, word)))
        return

    def item(key: str | None = None) -> Reading[None]:
        document.member(key)
        return read_value(cursor, document)

    document.open('"' if opener in _STRING_STOPS else opener)
    if opener == "{":
        yield from read_members(cursor, item)
    elif opener == "[":
        yield from _read_items(cursor, "]", item)
    else:
        yield from _read_string(cursor, opener, document.characters)
    document.close()


def read_keywords(cursor: Cursor, document: Document) -> Reading[None]:
    """Reads the arguments of a call in Python, with their parentheses."""

    def keyword() -> Reading[None]:
        document.member((yield from cursor.run(_KEYWORD)).strip())
        if not (yield from cursor.token(_MARKS["="])):
            raise MalformedError
        yield from read_value(cursor, document)

    if not (yield from cursor.take(_MARKS["("])):
        raise MalformedError
    document.open("{")
    yield from _read_items(cursor, ")", keyword)
    document.close()


def read_members(cursor: Cursor, read: Callable[[str], Reading[None]]) -> Reading[None]:
    """Reads an object from after its opening brace.

    `read` is given each key, and reads its value.
    """

    def member() -> Reading[None]:
        parts: list[str] = []
        if quote := (yield from cursor.take(_QUOTES)):
            yield from _read_string(cursor, quote, parts.append)
        else:
            parts.append((yield from cursor.run(BARE_KEY)).strip())
        if not (yield from cursor.token(_MARKS[":"])):
            raise MalformedError
        yield from read("".join(parts))

    return _read_items(cursor, "}", member)


def _read_items(cursor: Cursor, closer: str, read: Callable[[], Reading[None]]) -> Reading[None]:
    may_go_on = True
    while not (yield from cursor.token(_MARKS[closer])):
        if not may_go_on:
            raise MalformedError
        yield from read()
        may_go_on = bool((yield from cursor.token(_MARKS[","])))


def _read_string(cursor: Cursor, quote: str, sink: Callable[[str], None]) -> Reading[None]:
    """A line break that is not escaped is taken as meant."""
    while (stop := (yield from cursor.until(_STRING_STOPS[quote], sink))) != quote:
        if not stop:
            raise MalformedError
        escape = yield from cursor.ahead(2)
        escape = yield from cursor.ahead({"\\u": 6, "\\x": 4}.get(escape, 2))
        if "\\ud8" <= escape[:4].lower() <= "\\udb":  # The first half of a surrogate pair.
            escape = yield from cursor.ahead(12)
        as_json = "'" if escape == "\\'" else escape.replace("\\x", "\\u00", 1)
        sink(str(decoded(f'"{as_json}"')))
        cursor.advance(len(escape))
    cursor.advance(len(quote))
