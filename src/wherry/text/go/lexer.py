"""Cuts a template into literal text and the tokens of its actions."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from wherry.errors import RequestError

_SPACE = " \t\r\n"
_OPEN = re.compile(r"\{\{(-[ \t\r\n])?")
_COMMENT = re.compile(r"/\*.*?\*/(?:([ \t\r\n]-)?\}\})?", re.DOTALL)
_TOKEN = re.compile(
    r"""(?P<close>(?:[ \t\r\n]-)?\}\})
      | (?P<space>[ \t\r\n])
      | (?P<string>"(?:[^"\\\n]|\\.)*"|`[^`]*`)
      | (?P<character>'(?:[^'\\\n]|\\.)+')
      | (?P<number>[+-]?\.?\d(?:[eE][+-]|[\w.])*)
      | (?P<field>\.(?:[^\W\d]\w*)?)
      | (?P<variable>\$\w*)
      | (?P<word>[^\W\d]\w*)
      | (?P<symbol>:=|[=|(),])""",
    re.VERBOSE,
)


class Token(NamedTuple):
    kind: str
    text: str
    line: int
    # No space separates it from the token before.
    is_attached: bool = False


def template_error(line: int, problem: str) -> RequestError:
    return RequestError(f"template error on line {line}: {problem}")


def tokenize(source: str) -> Iterator[Token]:
    """An action is an `open` token, its own tokens, and a `close` token."""
    at, line, trims = 0, 1, False
    while True:
        opening = _OPEN.search(source, at)
        text = source[at : opening.start() if opening else None]
        text = text.lstrip(_SPACE) if trims else text
        if text := text.rstrip(_SPACE) if opening and opening[1] else text:
            yield Token("text", text, line)
        if not opening:
            return
        line += source.count("\n", at, opening.end())
        at = opening.end()
        if source.startswith("/*", at):
            comment = _COMMENT.match(source, at)
            if not comment or not comment[0].endswith("}}"):
                raise template_error(line, "a comment must end with */}}")
            at, line, trims = comment.end(), line + comment[0].count("\n"), bool(comment[1])
            continue
        yield Token("open", "{{", line)
        kind = "space"
        while kind != "close":
            if not (match := _TOKEN.match(source, at)):
                found = f"unexpected {source[at]!r}" if at < len(source) else "it lacks }}"
                raise template_error(line, f"the action is not closed: {found}")
            is_attached, kind = kind != "space", match.lastgroup or ""
            if kind != "space":
                yield Token(kind, match[0], line, is_attached)
            at, line, trims = match.end(), line + match[0].count("\n"), match[0] != "}}"
