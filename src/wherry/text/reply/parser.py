"""The state machine that splits a reply into thinking, text and calls. What is no call is text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby

from msgspec.structs import replace

from wherry.protocol.messages import Delta, Json, join_deltas
from wherry.text.reply.calls import CallReader
from wherry.text.reply.cursor import Cursor, Markers, Reading
from wherry.text.reply.known import PYTHON_TAG
from wherry.text.reply.syntax import CallSyntax, Channels, Tags
from wherry.text.stops import StopScanner


@dataclass(frozen=True)
class ReplyFormat:
    """The parts that one request's reply may hold."""

    thinking: Tags | None = None
    # Whether the prompt ends with the opening tag.
    is_thinking: bool = False
    channels: Channels = field(default_factory=Channels)
    calls: CallSyntax | None = None
    # The schema of each tool that may be called.
    tools: Mapping[str, Json] = field(default_factory=dict)
    one_call: bool = False

    @property
    def first_words(self) -> list[str]:
        """The texts that begin a call only at the start of an answer."""
        heads = self.calls.all_heads if self.calls else ()
        return [word for h in heads if h.only_first for word in h.first_words(self.tools)]


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat, answer_stops: StopScanner | None = None) -> None:
        """`answer_stops` are looked for once the thinking is over."""
        self._reply_format, self._cursor, self._stops = reply_format, Cursor(), answer_stops
        self._deltas: list[Delta] = []
        # White space that is dropped if markup follows it.
        self._space: list[str] = []
        syntax = reply_format.calls if reply_format.tools else None
        self._heads = syntax.all_heads if syntax else ()
        self._calls = syntax and CallReader(syntax, reply_format.tools, self._cursor, self._emit)
        self._reading = self._reply()

    @property
    def is_done(self) -> bool:
        """True if the reply has made the only call that it may."""
        return bool(self._reply_format.one_call and self._calls and self._calls.count)

    @property
    def has_own_stops(self) -> bool:
        """True if the answer has begun, and is being searched for its stop strings."""
        return self._cursor.stops is not None

    def feed(self, text: str, is_last: bool = False, is_cut: bool = False) -> list[Delta]:
        """Each delta is of one kind, so that their order is the reply's."""
        self._cursor.is_cut = is_cut
        self._cursor.feed(text, is_last)
        next(self._reading, None)
        deltas, self._deltas = self._deltas, []
        return list(_joined(deltas)) if len(deltas) > 1 else deltas

    def _emit(self, delta: Delta) -> None:
        self._deltas.append(delta)

    def _reply(self) -> Reading[None]:
        """Parts in tags count only at the start, and after one another."""
        reply_format, cursor = self._reply_format, self._cursor
        thoughts = dict(filter(None, (reply_format.thinking, *reply_format.channels.thoughts)))
        answers = dict(reply_format.channels.answers)
        openings = Markers([*thoughts, *answers, reply_format.channels.gap])
        if reply_format.thinking and reply_format.is_thinking:
            yield from self._thought(reply_format.thinking.closing)
        elif openings.texts:
            self._space.append((yield from cursor.space()))
        while opening := (yield from cursor.take(openings)):
            self._space.clear()
            if opening in thoughts:
                yield from self._thought(thoughts[opening])
            elif opening in answers:
                yield from self._answer(answers[opening])
            if self.is_done:
                return
            yield from cursor.space()
        yield from self._answer(closing="")

    def _thought(self, closing: str) -> Reading[None]:
        def think(text: str) -> None:
            if text := self._less_space(text):
                self._emit(Delta(thinking=text))

        cursor, held = self._cursor, list[str]()
        triggers = [head.trigger for head in self._heads if not head.only_first]
        yield from cursor.space()
        yield from cursor.until(Markers([closing, *triggers]), think)
        # A call is only quoted if the thought is then closed, or goes on.
        is_closed = yield from cursor.until(Markers([closing]), held.append)
        text, calls = "".join(held), list[Delta]()
        if text and not is_closed and not cursor.is_cut:
            text, calls = self._ending_calls(text, Markers(triggers))
        think(text)
        self._deltas += calls
        self._space.clear()
        cursor.advance(len(closing))
        yield from cursor.space()

    def _ending_calls(self, text: str, triggers: Markers) -> tuple[str, list[Delta]]:
        """The text before the calls with which it ends, and those."""
        assert self._reply_format.calls
        cursor, deltas = Cursor(), list[Delta]()
        cursor.feed(text, is_last=True)
        reader = CallReader(
            self._reply_format.calls, self._reply_format.tools, cursor, deltas.append
        )

        def last_run() -> Reading[int]:
            while (yield from cursor.until(triggers, lambda _: None)):
                start = cursor.position
                deltas.clear()
                while (yield from reader.read(is_first=not deltas)):
                    yield from reader.skip_closing()
                    if not (yield from cursor.ahead(1)):
                        return start
            deltas.clear()
            return len(text)

        try:
            next(last_run())
        except StopIteration as end:
            calls = [delta for delta in _joined(deltas) if delta.tool_calls]
            return text[: end.value], calls[:1] if self._reply_format.one_call else calls
        raise AssertionError("a closed cursor never waits")

    def _answer(self, closing: str) -> Reading[None]:
        cursor = self._cursor
        if self._stops:
            cursor.end_at(self._stops)
        stops = Markers([closing, *(head.trigger for head in self._heads if not head.only_first)])
        if bare := self._reply_format.first_words if self._heads else []:
            self._space.append((yield from cursor.space()))
            if (yield from cursor.peek(Markers(bare))):
                yield from self._call_run()
        while not self.is_done:
            stop = yield from cursor.until(stops, self._say)
            if stop in ("", closing):
                cursor.advance(len(stop))
                break
            yield from self._call_run()
        if (text := "".join(self._space)) and not (self._calls and self._calls.count):
            self._emit(Delta(text))
        self._space.clear()

    def _call_run(self) -> Reading[None]:
        """Reads calls for as long as they follow one another."""
        assert self._calls
        self._cursor.passed()
        count = self._calls.count
        while (yield from self._calls.read(is_first=self._calls.count == count)):
            if self.is_done:
                return
            self._say((yield from self._calls.skip_closing()))
        # Llama also puts its tag before plain code.
        self._say(self._cursor.passed().removeprefix(PYTHON_TAG.trigger))

    def _say(self, text: str) -> None:
        if self._calls:
            text = self._less_space(text)
        elif self._space:
            text, self._space = "".join(self._space) + text, []
        if text:
            self._emit(Delta(text))

    def _less_space(self, text: str) -> str:
        """Templates write their own white space before a tag, and would double the model's."""
        body = text.rstrip()
        held, self._space = (self._space, []) if body else ([], self._space)
        self._space.append(text[len(body) :])
        return "".join(held) + body


def _joined(deltas: list[Delta]) -> Iterator[Delta]:
    def kind(delta: Delta) -> object:
        return delta.call_pieces[0].id if delta.call_pieces else bool(delta.text)

    for _, run in groupby(deltas, kind):
        whole = join_deltas(list(run))
        if pieces := whole.call_pieces:
            piece = replace(pieces[-1], text="".join(piece.text for piece in pieces))
            whole = replace(whole, call_pieces=(piece,))
        yield whole
