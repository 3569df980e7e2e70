"""Reads arguments written as `<parameter=NAME>` blocks, whose types only the schema tells."""

import re
from collections.abc import Callable

from wherry.protocol.messages import Json
from wherry.text.reply.cursor import Cursor, MalformedError, Markers, Reading
from wherry.text.reply.document import Document, decoded
from wherry.text.reply.values import PYTHON_WORDS
from wherry.text.schemas import branches, is_plain_text, object_forms, properties, type_of, types

OPENING, CLOSING = "<parameter=", "</parameter>"
_CALL_ENDS = ("</function>", "</tool_call>")
TAGS = (OPENING, CLOSING, *_CALL_ENDS)

_NEXT = Markers([OPENING, *_CALL_ENDS])
_VALUE_ENDS = Markers(line_end + tag for tag in TAGS for line_end in ("", "\n"))
_KEY, _KEY_END = re.compile(r"[^<>\n]*"), Markers([">", ">\n"])
_AFTER_CALL = Markers(["</tool_call>", "<tool_call>", "<function="])


def read_parameters(cursor: Cursor, document: Document, schema: Json) -> Reading[None]:
    forms = (form for branch in branches(schema, schema) for form in object_forms(branch, schema))
    declared = {key: value for form in forms for key, value in properties(form).items()}
    unwritten = set(declared)
    document.open("{")
    tag = yield from cursor.token(_NEXT)
    while tag == OPENING:
        key = yield from cursor.run(_KEY)
        if not (yield from cursor.take(_KEY_END)):
            raise MalformedError
        unwritten.discard(key)
        document.member(key)
        alternatives = branches(declared.get(key, schema.get("additionalProperties")), schema)
        if is_plain_text(*alternatives) and types(*alternatives) == {"string"}:
            document.open('"')
            tag = yield from _read_text(cursor, unwritten, document.characters)
            document.close()
        else:
            parts: list[str] = []
            tag = yield from _read_text(cursor, unwritten, parts.append)
            document.put(_typed("".join(parts), alternatives))
    if not tag:
        raise MalformedError
    document.close()


def _read_text(cursor: Cursor, unwritten: set[str], sink: Callable[[str], None]) -> Reading[str]:
    """Reads a value, and returns the tag that comes after its block.

    A value may hold tags, and may lack its closing one. So a tag ends it only if what follows fits.
    """
    # White space after a tag that was text. Its last line break may belong to the next tag.
    space = ""
    while True:
        if found := (yield from cursor.peek(_VALUE_ENDS)):
            line_end = "\n" if space.endswith("\n") else ""
            sink(space.removesuffix(line_end))
        else:
            sink(space)
            line_end, found = "", (yield from cursor.until(_VALUE_ENDS, sink))
        if not found:
            raise MalformedError
        tag = cursor.advance(len(found)).lstrip()
        space = "" if tag == OPENING else (yield from cursor.space())
        if following := (yield from _after_value(cursor, tag, unwritten)):
            return following
        sink(line_end + found)


def _after_value(cursor: Cursor, tag: str, unwritten: set[str]) -> Reading[str]:
    if tag == CLOSING:
        return (yield from cursor.take(_NEXT))
    if tag == OPENING:
        return tag if (yield from cursor.peek(Markers(f"{key}>" for key in unwritten))) else ""
    is_last = not (yield from cursor.ahead(1))
    return tag if is_last or (yield from cursor.peek(_AFTER_CALL)) else ""


def _typed(text: str, alternatives: list[Json]) -> object:
    """A value that fits none of the schema's types is passed on for the tool to judge."""
    allowed = types(*alternatives)
    try:
        value = decoded(PYTHON_WORDS.get(text.strip(), text))
    except MalformedError:
        return text
    if is_plain_text(*alternatives):
        return None if value is None else text
    return text if "string" in allowed and type_of(value) not in allowed else value
