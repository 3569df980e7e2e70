"""Writing to people: results go to standard output, and all else to standard error."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from datetime import UTC, datetime

from wherry.system.logs import one_line
from wherry.system.platforms import PLATFORM

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_AGES = (
    ("year", 31536000),
    ("month", 2592000),
    ("week", 604800),
    ("day", 86400),
    ("hour", 3600),
    ("minute", 60),
    ("second", 1),
)
_FOREVER_SECONDS = 20 * 31536000


def harmless(text: str) -> str:
    """A model's text must not command the terminal. Its control characters are shown as escapes."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def say(text: str = "", end: str = "\n") -> None:
    write((harmless(text) if sys.stdout.isatty() else text) + end)


def write(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        if not PLATFORM.is_closed_pipe(error):
            raise
        # Whoever was reading has had enough. Python would fail again at its last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(1) from None


def note(*lines: str) -> None:
    """Writes to standard error. Each line stays one line, whatever it quotes."""
    print(*map(one_line, lines), sep="\n", file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) + 4 for column in zip(*cells, strict=True)]
    lines = ("".join(c.ljust(w) for c, w in zip(row, widths, strict=True)) for row in cells)
    return "\n".join(indent + line.rstrip() for line in lines)


def relative_time(timestamp: str) -> str:
    seconds = (datetime.fromisoformat(timestamp) - datetime.now(UTC)).total_seconds()
    if seconds > _FOREVER_SECONDS:
        return "Forever"
    for unit, length in _AGES:
        # Two of a long unit must have passed, since "1 month" would hide too much.
        if (count := int(abs(seconds) / length + 0.01)) >= (2 if length > 3600 else 1):
            return f"{count} {unit}{'s' * (count > 1)} {'from now' if seconds > 0 else 'ago'}"
    return "now"


class Wrapper:
    """Breaks streamed text between words. One that passes the edge moves to the next line."""

    def __init__(self) -> None:
        self._column = 0
        self._word = ""

    def wrap(self, text: str) -> str:
        limit, pieces = shutil.get_terminal_size().columns - 1, []
        for character in text:
            width = _width(character, self._column)
            if character == "\n":
                self._column, self._word = 0, ""
            elif self._column + width > limit:
                is_short = len(self._word) < self._column and not character.isspace()
                moved = self._word if is_short else ""
                erase = f"\x1b[{len(moved)}D\x1b[K" if moved else ""
                pieces.append(f"{erase}\n{moved}")
                self._column, self._word = len(moved), moved
                character = character.strip()
            pieces.append(character)
            self._column += _width(character, self._column) if character else 0
            self._word = self._word + character if width == 1 and character.strip() else ""
        return "".join(pieces)


def _width(character: str, column: int) -> int:
    if character == "\t":
        return 8 - column % 8
    from wcwidth import wcwidth  # Its tables are slow to import, and only a terminal needs them.

    return max(0, wcwidth(character))
