"""A job's events, as they reach whoever waits for them."""

import asyncio
from collections.abc import Callable
from typing import Self, TypeVar

from wherry.errors import WherryError
from wherry.hosting.host import Lease
from wherry.protocol.messages import (
    Delta,
    Embedded,
    Event,
    Failed,
    Finished,
    Started,
    Timed,
    Tokenized,
    is_last,
    join_deltas,
)
from wherry.service.trace import JobTrace

E = TypeVar("E", Started, Embedded, Tokenized)
# A paced job is paused once this many of its deltas are unread. It hears of each so many reads.
MAX_UNREAD_DELTAS, _READS_PER_MESSAGE = 256, 64


class Events:
    def __init__(self, lease: Lease, job: JobTrace, note_gap: Callable[[float], None]) -> None:
        self._lease, self._job, self._note_gap = lease, job, note_gap
        self._queue: asyncio.Queue[Event] = asyncio.Queue()
        self._read, self._is_paced = 0, False

    def pace(self) -> None:
        self._is_paced = True
        self._lease.allow(self._read + MAX_UNREAD_DELTAS)

    def put(self, event: Event) -> None:
        if (gap := self._job.see(event)) is not None:
            self._note_gap(gap / 1e9)
        if not isinstance(event, Timed):
            self._queue.put_nowait(event)
        # The model is free from here on, however slowly the client reads.
        if is_last(event):
            self._lease.release()

    async def next(self) -> Event:
        if self._queue.qsize() > 1:
            # A backlog would otherwise be written out with no turn for other requests.
            await asyncio.sleep(0)
        if isinstance(event := await self._queue.get(), Failed):
            # Whoever asks again hears the same.
            self._queue.put_nowait(event)
            raise event.error()
        if isinstance(event, Delta):
            self._read += 1
            if self._is_paced and not self._read % _READS_PER_MESSAGE:
                self.pace()
        return event

    async def expect(self, kind: type[E]) -> E:
        event = await self.next()
        assert isinstance(event, kind)
        return event


class AsyncReply:
    """A generation that has been accepted. `finished` is set once its deltas have been read."""

    finished: Finished

    def __init__(self, events: Events, started: Started, warnings: list[str]) -> None:
        self.prompt_tokens = started.prompt_tokens
        self.has_calls = self.is_finished = False
        self._events, self._warnings = events, warnings

    @property
    def warnings(self) -> list[str]:
        return self._warnings + self.finished.warnings

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        event = self.finished if self.is_finished else await self._events.next()
        if isinstance(event, Finished):
            self.finished, self.is_finished = event, True
            raise StopAsyncIteration
        assert isinstance(event, Delta)
        self.has_calls = self.has_calls or bool(event.tool_calls)
        if broken := [piece.name for piece in event.call_pieces if piece.state == "broken"]:
            warning = f"a call of {broken[0]} broke off, and is given only as text"
            self._warnings = [*self._warnings, warning]
        return event

    async def whole(self) -> Delta:
        return join_deltas([delta async for delta in self])

    def fail(self, error: WherryError) -> None:
        """Ends the job, and wakes whoever is waiting for it."""
        self._events.put(Failed.of(error))
