"""Reads arguments that each stand in tags of their own, and whose types only the schema tells."""

import re
from collections.abc import Callable

from wherry.protocol.messages import Json
from wherry.text.reply.cursor import Cursor, MalformedError, Markers, Reading
from wherry.text.reply.document import Document, decoded
from wherry.text.reply.syntax import CallSyntax, Parameters
from wherry.text.reply.values import PYTHON_WORDS
from wherry.text.schemas import branches, is_plain_text, object_forms, properties, type_of, types


def value_ends(syntax: CallSyntax, tags: Parameters) -> list[str]:
    """The tags that may end a value: the next one's opening, its own closing, and the call's."""
    return [tags.opening, tags.closing.strip(), *syntax.closing.split()]


class ParameterReader:
    def __init__(self, syntax: CallSyntax, tags: Parameters, cursor: Cursor) -> None:
        self._tags, self._cursor = tags, cursor
        self._opening, self._closing, *call_ends = ends = value_ends(syntax, tags)
        self._next = Markers([self._opening, *call_ends])
        line_ends = ("", "\n") if tags.closing.startswith("\n") else ("",)
        self._value_ends = Markers(line_end + tag for tag in ends for line_end in line_ends)
        self._key = re.compile(f"[^<>\\n{re.escape(tags.middle[0])}]*")
        # Models leave out a line break here, or put one between two tags.
        self._middles = Markers(
            spelling
            for middle in (tags.middle, tags.typed_middle)
            for spelling in (middle, middle.replace("\n", ""), middle.replace("><", ">\n<"))
        )
        following = [*call_ends[1:], *syntax.ending.split(), *(syntax.separator or "").split()]
        self._after_call = Markers(following)

    def read(self, document: Document, schema: Json) -> Reading[None]:
        cursor, tags = self._cursor, self._tags
        forms = (form for b in branches(schema, schema) for form in object_forms(b, schema))
        declared = {key: value for form in forms for key, value in properties(form).items()}
        unwritten = set(declared)
        document.open("{")
        tag = yield from cursor.token(self._next)
        while tag == self._opening:
            key = yield from cursor.run(self._key)
            if not (middle := (yield from cursor.take(self._middles))):
                raise MalformedError
            unwritten.discard(key)
            document.member(key)
            kinds = branches(declared.get(key, schema.get("additionalProperties")), schema)
            is_text = is_plain_text(*kinds) and types(*kinds) == {"string"}
            says_text = tags.middle == middle != tags.typed_middle and "string" in types(*kinds)
            if is_text or says_text:
                document.open('"')
                tag = yield from self._text(unwritten, document.characters)
                document.close()
            else:
                parts: list[str] = []
                tag = yield from self._text(unwritten, parts.append)
                document.put(_typed("".join(parts), kinds))
        if not tag:
            raise MalformedError
        document.close()

    def _text(self, unwritten: set[str], sink: Callable[[str], None]) -> Reading[str]:
        """Reads a value, and returns the tag that comes after its block.

        A value may hold tags, and may lack its closing one. So a tag ends it only if what follows
        fits.
        """
        # White space after a tag that was text. Its last line break may belong to the next tag.
        cursor, space = self._cursor, ""
        while True:
            if found := (yield from cursor.peek(self._value_ends)):
                line_end = "\n" if space[-1:] == self._tags.closing[0] == "\n" else ""
                sink(space.removesuffix(line_end))
            else:
                sink(space)
                line_end, found = "", (yield from cursor.until(self._value_ends, sink))
            if not found:
                raise MalformedError
            tag = cursor.advance(len(found)).lstrip()
            space = "" if tag == self._opening else (yield from cursor.space())
            if following := (yield from self._after_value(tag, unwritten)):
                return following
            sink(line_end + found)

    def _after_value(self, tag: str, unwritten: set[str]) -> Reading[str]:
        cursor = self._cursor
        if tag == self._closing:
            return (yield from cursor.take(self._next))
        if tag == self._opening:
            keys = Markers(key + self._tags.middle[0] for key in unwritten)
            return tag if (yield from cursor.peek(keys)) else ""
        is_last = not (yield from cursor.ahead(1))
        return tag if is_last or (yield from cursor.peek(self._after_call)) else ""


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
