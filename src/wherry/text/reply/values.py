"""Reads JSON, and Gemma's variant of it, which has bare keys and a token for a quotation mark."""

import re
from collections.abc import Callable

from wherry.text.reply.cursor import Cursor, MalformedError, Markers, Reading
from wherry.text.reply.document import Document, decoded

GEMMA_QUOTE = '<|"|>'
BARE_KEY = re.compile(r"""[^:{}\[\],"'<\n]*""")
# Templates print a bare value as Python does, and models learn that.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_OPENERS = Markers(["{", "[", '"', GEMMA_QUOTE])
_QUOTES = Markers(['"', GEMMA_QUOTE])
_STRING_STOPS = {'"': Markers(['"', "\\"]), GEMMA_QUOTE: Markers([GEMMA_QUOTE])}
_MARKS = {mark: Markers([mark]) for mark in ":,]}"}
_WORD = re.compile(r"[\w.+-]*")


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

    document.open('"' if opener == GEMMA_QUOTE else opener)
    if opener == "{":
        yield from read_members(cursor, item)
    elif opener == "[":
        yield from _read_items(cursor, "]", item)
    else:
        yield from _read_string(cursor, opener, document.characters)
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
        if escape == "\\u":
            escape = yield from cursor.ahead(6)
        if "d8" <= escape[2:4].lower() <= "db":  # The first half of a surrogate pair.
            escape = yield from cursor.ahead(12)
        sink(str(decoded(f'"{escape}"')))
        cursor.advance(len(escape))
    cursor.advance(len(quote))
