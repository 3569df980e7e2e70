"""Lets a parser read a stream as if it were all there.

Each reading is a generator that yields when it needs more text, so a parser's state is its place
in its own code. No more than one marker's length is ever looked at twice.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from wherry.text.scanning import safe_length
from wherry.text.stops import StopScanner
from wherry.text.tokenizer import any_of

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """A text that began like a call is none."""


class Markers:
    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = frozenset(filter(None, texts))
        self.pattern = any_of(self.texts)
        self.longest = max(map(len, self.texts), default=0)

    def may_grow_from(self, text: str) -> bool:
        return any(len(marker) > len(text) and marker.startswith(text) for marker in self.texts)


class Cursor:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._is_closed = False
        # Whether a limit ended the text, and not its writer.
        self.is_cut = False
        self._passed: list[str] = []
        self.stops: StopScanner | None = None

    def end_at(self, stops: StopScanner) -> None:
        """Makes the text end at the first stop string from here on."""
        if not self.stops:
            unread, self._text, self._at, self.stops = self._text[self._at :], "", 0, stops
            self.feed(unread, self._is_closed)

    def feed(self, text: str, is_last: bool) -> None:
        if stops := self.stops:
            text = "" if stops.matched else stops.feed(text) + (stops.flush() if is_last else "")
            is_last = is_last or bool(stops.matched)
        self._text, self._at = self._text[self._at :] + text, 0
        self._is_closed = is_last

    @property
    def position(self) -> int:
        """The position in a text that was fed at once."""
        return self._at

    def passed(self) -> str:
        """All the text that was read since this was last asked."""
        passed, self._passed = self._passed, []
        return "".join(passed)

    def advance(self, length: int) -> str:
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        self._passed.append(text)
        return text

    def ahead(self, length: int) -> Reading[str]:
        """The next characters, which stay unread. There are fewer only at the end."""
        while len(self._text) - self._at < length and not self._is_closed:
            yield
        return self._text[self._at : self._at + length]

    def peek(self, markers: Markers) -> Reading[str]:
        """The longest marker that stands here, or nothing. It stays unread."""
        while not self._is_closed and markers.may_grow_from(
            self._text[self._at : self._at + markers.longest]
        ):
            yield
        match = markers.pattern.match(self._text, self._at)
        return match[0] if match else ""

    def take(self, markers: Markers) -> Reading[str]:
        return self.advance(len((yield from self.peek(markers))))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """`characters` matches any number of one class."""
        parts = []
        while True:
            match = characters.match(self._text, self._at)
            assert match
            parts.append(self.advance(len(match[0])))
            if self._at < len(self._text) or self._is_closed:
                return "".join(parts)
            yield

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def token(self, markers: Markers) -> Reading[str]:
        """Takes one of the markers, after any white space."""
        yield from self.space()
        return (yield from self.take(markers))

    def until(self, markers: Markers, sink: Callable[[str], None]) -> Reading[str]:
        """Passes on the text before the next marker, which stays unread. At the end, it is ""."""
        while True:
            match = markers.pattern.search(self._text, self._at)
            tail = max(self._at, len(self._text) - (0 if self._is_closed else markers.longest))
            safe = tail + safe_length(self._text[tail:], markers.texts)
            is_found = match is not None and match.start() < safe
            end = match.start() if match and is_found else safe
            if end > self._at:
                sink(self.advance(end - self._at))
            if is_found or self._is_closed:
                return match[0] if match else ""
            yield
