"""Finds tool calls in a model's output as it streams. What is no call comes back as text."""

import re
import secrets
import string
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from wherry.messages import Json, ToolCall
from wherry.text.scanning import safe_length


class CallSyntax(NamedTuple):
    """How a template writes calls: a tag, then JSON objects among bits of markup."""

    # `{` and `[` count only at the very start of the output.
    tag: str
    markup: tuple[str, ...] = ()


def new_call_id() -> str:
    return "call_" + "".join(
        secrets.choice(string.ascii_lowercase + string.digits) for _ in range(8)
    )


class _ObjectFinder:
    """Finds where the first JSON object ends, reading each character once."""

    _STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)

    def __init__(self) -> None:
        self.start = -1
        self._at = self._depth = 0
        self._in_string = False

    def end_in(self, text: str) -> int | None:
        """`text` is what was given before, and more."""
        if self.start < 0:
            self.start = text.find("{", self._at)
            self._at = len(text) if self.start < 0 else self.start
        for match in self._STRUCTURE.finditer(text, self._at):
            if match[0] == "\\":
                self._at = match.start()
                return None
            if match[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string and match[0] in "{}":
                self._depth += 1 if match[0] == "{" else -1
                if not self._depth:
                    return match.end()
        self._at = len(text)
        return None


class ToolCallParser:
    def __init__(self, syntax: CallSyntax, names: Iterable[str]) -> None:
        self._tag = syntax.tag
        self._names = sorted(names, key=len, reverse=True)
        words = sorted({*syntax.markup, *syntax.tag.split()} - {"{"}, key=len, reverse=True)
        self._markup = [*words, ",", "[", "]"]
        self._held = ""
        # Set from the tag on.
        self._finder: _ObjectFinder | None = None
        self._follows_call = False
        self._is_plain = False

    def feed(self, text: str) -> tuple[str, list[ToolCall]]:
        self._held += text
        content = "" if self._finder else self._before_tag()
        calls = []
        while self._finder and (end := self._finder.end_in(self._held)):
            lead, body = self._held[: self._finder.start], self._held[self._finder.start : end]
            self._held, self._finder = self._held[end:], _ObjectFinder()
            if found := self._call(lead, body):
                content += found[0]
                calls.append(found[1])
            else:
                content += self._after_call(lead) + body
                if not self._follows_call:
                    self._finder, self._is_plain = None, self._tag in ("{", "[")
                    content += self._before_tag()
            self._follows_call = bool(found) or self._follows_call
        return content, calls

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self._after_call(held)

    def _before_tag(self) -> str:
        """Take the text that is sure to be content, and note whether the tag follows it."""
        held = self._held
        if self._is_plain:
            at = len(held)
        elif self._tag in ("{", "["):
            if held.lstrip().startswith(self._tag):
                self._finder = _ObjectFinder()
            self._is_plain = not self._finder and bool(held.strip())
            at = len(held) if self._is_plain else 0
        elif (at := held.find(self._tag)) >= 0:
            self._finder = _ObjectFinder()
        else:
            at = safe_length(held, [self._tag])
        self._held = held[at:]
        return held[:at]

    def _after_call(self, text: str) -> str:
        """Text less the markup that closes the call before it."""
        return self._strip_start(text) if self._follows_call else text

    def _call(self, lead: str, body: str) -> tuple[str, ToolCall] | None:
        """The call in an object, and the prose that stood before it."""
        try:
            fields: Json = msgspec.json.decode(body)
        except (msgspec.DecodeError, RecursionError):
            return None
        inner = fields["function"] if isinstance(fields.get("function"), dict) else fields
        prose = [lead]
        if (name := inner.get("name")) in self._names:
            rest = {key: value for key, value in inner.items() if key != "name"}
            arguments = inner.get("arguments", inner.get("parameters", rest))
        elif name := next((name for name in self._names if list(fields) == [name]), None):
            arguments = fields[name]
        elif name := self._name_in(lead):
            arguments, prose = fields, lead.rsplit(name, 1)
        else:
            return None
        if (parsed := _as_object(arguments)) is None:
            return None
        text = " ".join(filter(None, (self._strip_end(self._strip_start(part)) for part in prose)))
        return text, ToolCall(new_call_id(), name, parsed)

    def _name_in(self, lead: str) -> str | None:
        """A tool's name that only markup separates from its arguments."""
        for name in self._names:
            before, found, after = lead.rpartition(name)
            is_whole_word = not re.match(r"[\w-]", before[-1:]) or self._strip_end(before) != before
            if found and is_whole_word and not self._strip_start(after):
                return name
        return None

    def _strip_start(self, text: str) -> str:
        while word := next(filter(text.lstrip().startswith, self._markup), None):
            text = text.lstrip().removeprefix(word)
        return text.lstrip()

    def _strip_end(self, text: str) -> str:
        while word := next(filter(text.rstrip().endswith, self._markup), None):
            text = text.rstrip().removesuffix(word)
        return text.rstrip()


def _as_object(arguments: object) -> Json | None:
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except (msgspec.DecodeError, RecursionError):
            return None
    return {} if arguments is None else arguments if isinstance(arguments, dict) else None
