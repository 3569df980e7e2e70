"""Turns generated tokens into deltas: whole characters, stop strings, thinking, tool calls."""

import codecs
from collections import deque
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from wherry.protocol.messages import Delta, Logprob
from wherry.text.reply.parser import ReplyFormat, ReplyParser
from wherry.text.stops import StopScanner


class OutputStream:
    def __init__(
        self, stops: Iterable[str], reply_format: ReplyFormat, answer_stops: Collection[str] = ()
    ) -> None:
        """`answer_stops`, if there are any, take the place of `stops` once the thinking is over."""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        if answer_stops and not (reply_format.thinking or reply_format.channels.thoughts):
            stops, answer_stops = answer_stops, ()
        self._stops, self._answer_stops = StopScanner(stops), StopScanner(answer_stops)
        self._parser = ReplyParser(reply_format, self._answer_stops if answer_stops else None)
        self._released: list[str] = []
        self._decoded_length = self._released_length = 0
        # Each waits, with the place of its token in the text, until that place is released.
        self._logprobs: deque[tuple[int, Logprob]] = deque()

    @property
    def is_done(self) -> bool:
        return self.stop_string is not None or self._parser.is_done

    @property
    def stop_string(self) -> str | None:
        return self._answer_stops.matched or self._stops.matched

    @property
    def text(self) -> str:
        """All the text that the model wrote before any stop string."""
        return "".join(self._released)[: self._shown_length]

    @property
    def _shown_length(self) -> int:
        return self._released_length - self._answer_stops.withheld

    def feed(
        self, piece: bytes, logprob: Logprob | None = None, may_stop: bool = True
    ) -> list[Delta]:
        self._stops.is_armed = self._answer_stops.is_armed = may_stop
        if logprob:
            self._logprobs.append((self._decoded_length, logprob))
        text = self._decoder.decode(piece)
        self._decoded_length += len(text)
        return self._release(self._scanned(text), is_last=False)

    def finish(self, is_cut: bool = False) -> list[Delta]:
        # A character that the token limit cut short becomes U+FFFD, so that the cut shows.
        rest = "" if self.stop_string else self._scanned(self._decoder.decode(b"", final=True))
        return self._release(rest + self._stops.flush(), is_last=True, is_cut=is_cut)

    def _scanned(self, text: str) -> str:
        return self._stops.flush() + text if self._parser.has_own_stops else self._stops.feed(text)

    def _release(self, text: str, is_last: bool, is_cut: bool = False) -> list[Delta]:
        self._released.append(text)
        self._released_length += len(text)
        deltas, logprobs = self._parser.feed(text, is_last, is_cut), []
        # At the end, tokens that have no text may be left.
        shown = self._shown_length + (is_last and not self.stop_string)
        while self._logprobs and self._logprobs[0][0] < shown:
            logprobs.append(self._logprobs.popleft()[1])
        if logprobs:
            deltas.append(replace(deltas.pop() if deltas else Delta(), logprobs=tuple(logprobs)))
        return deltas
