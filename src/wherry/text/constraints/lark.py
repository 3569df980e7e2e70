"""Writes a grammar in llguidance's Lark, a rule at a time."""

import json
from collections.abc import Iterable

from wherry.protocol.messages import Json

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
# With free white space, a model can write it for ever and never finish the document.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Rules:
    def __init__(self, is_lenient: bool) -> None:
        self.is_lenient = is_lenient
        self._lines: list[str] = []

    def reserve(self) -> str:
        """A name for a rule that refers to itself."""
        self._lines.append("")
        return f"r{len(self._lines) - 1}"

    def define(self, name: str, body: str) -> str:
        self._lines[int(name[1:])] = f"{name}: {body or NOTHING}"
        return name

    def rule(self, *parts: str) -> str:
        return self.define(self.reserve(), " ".join(parts))

    def terminal(self, *parts: str) -> str:
        return self.define(self.reserve().upper(), " ".join(parts))

    def up_to(self, text: str, marker: str) -> str:
        """The terminal `text` as far as the first marker, and the marker."""
        name = self.reserve()
        self._lines[-1] = f"{name}[lazy]: {text} {literal(marker)}"
        return name

    def json(self, schema: Json) -> str:
        settings = _LAYOUT | {"lenient": self.is_lenient}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': settings})}")

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternative or NOTHING for alternative in alternatives)})"


def without(markers: Iterable[str], text: str = ANY_TEXT) -> str:
    """A terminal's expression for the texts that hold none of the markers."""
    return f"({text} & ~({ANY_TEXT} {either(map(literal, markers))} {ANY_TEXT}))"
