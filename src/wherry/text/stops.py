"""Stop strings, matched on text across tokens."""

from collections.abc import Iterable


class _Matcher:
    """Knuth-Morris-Pratt for one stop string, with its table built only as far as it is needed."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        # How much of the stop string the text so far ends with.
        self.length = 0
        # For each length: that of the longest shorter prefix which is also a suffix.
        self._borders = [0, 0]

    def feed(self, text: str) -> int | None:
        """The place in this text where the stop string ends, if it does."""
        if not self.length and self.stop[0] not in text:
            return None
        for at, character in enumerate(text, 1):
            self.length = self._extended(self.length, character)
            if self.length == len(self.stop):
                return at
            if self.length == len(self._borders):
                self._borders.append(self._extended(self._borders[-1], character))
        return None

    def _extended(self, length: int, character: str) -> int:
        while length and self.stop[length] != character:
            length = self._borders[length]
        return length + (self.stop[length] == character)


class StopScanner:
    def __init__(self, stops: Iterable[str]) -> None:
        self._matchers = [_Matcher(stop) for stop in stops if stop]
        self._held = ""
        self.matched: str | None = None
        # How much of what it was fed has not been returned.
        self.withheld = 0
        # While this is false, all text passes.
        self.is_armed = True

    def feed(self, text: str) -> str:
        """Returns the text that is now sure to come before any stop string."""
        if not self.is_armed:
            return text
        found = [
            (len(self._held) + end - len(matcher.stop), matcher.stop)
            for matcher in self._matchers
            if (end := matcher.feed(text))
        ]
        text = self._held + text
        if found:
            at, self.matched = min(found)
            self._held = ""
        else:
            at = len(text) - max((matcher.length for matcher in self._matchers), default=0)
            self._held = text[at:]
        self.withheld = len(text) - at
        return text[:at]

    def flush(self) -> str:
        held, self._held = self._held, ""
        self.withheld -= len(held)
        return held
