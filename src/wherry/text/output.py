"""Turns generated tokens into deltas: whole characters, stop strings, thinking, tool calls."""

import codecs
from collections import deque
from collections.abc import Iterable

from wherry.messages import Delta, Logprob, ToolCall
from wherry.text.stops import StopScanner
from wherry.text.thinking import ThinkingSplitter
from wherry.text.tool_calls import ToolCallParser


class OutputStream:
    def __init__(
        self,
        stops: Iterable[str],
        thinking: ThinkingSplitter | None = None,
        tools: ToolCallParser | None = None,
    ) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops, self._thinking, self._tools = StopScanner(stops), thinking, tools
        self._released: list[str] = []
        self._decoded_length = self._released_length = 0
        # Each waits, with the place of its token in the text, until that place is released.
        self._logprobs: deque[tuple[int, Logprob]] = deque()

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched

    @property
    def text(self) -> str:
        """All that the model wrote before any stop string."""
        return "".join(self._released)

    def feed(self, piece: bytes, logprob: Logprob | None = None) -> Delta:
        if logprob:
            self._logprobs.append((self._decoded_length, logprob))
        text = self._decoder.decode(piece)
        self._decoded_length += len(text)
        return self._release(self._stops.feed(text), is_last=False)

    def finish(self) -> Delta:
        # A character that the token limit cut short becomes U+FFFD, so that the cut shows.
        rest = "" if self.stop_string else self._stops.feed(self._decoder.decode(b"", final=True))
        return self._release(rest + self._stops.flush(), is_last=True)

    def _release(self, text: str, is_last: bool) -> Delta:
        self._released.append(text)
        self._released_length += len(text)
        logprobs = []
        while self._logprobs and self._logprobs[0][0] < self._released_length:
            logprobs.append(self._logprobs.popleft()[1])
        thinking = ""
        calls: list[ToolCall] = []
        if self._thinking:
            thinking, text = self._thinking.feed(text)
            if is_last:
                held_thinking, held_text = self._thinking.flush()
                thinking, text = thinking + held_thinking, text + held_text
        if self._tools:
            text, calls = self._tools.feed(text)
            text += self._tools.flush() if is_last else ""
        return Delta(text, thinking, tuple(calls), tuple(logprobs))
