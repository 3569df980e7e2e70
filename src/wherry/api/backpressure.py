"""Keeps a client that stops reading its stream from costing anyone else."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager

from wherry.errors import UnreadError
from wherry.service.state import RequestState

# Counted from when the connection's buffers are full. Until then its model cannot be unloaded.
UNREAD_SECONDS = 30.0


class Backpressure:
    def __init__(self, timeout: asyncio.Timeout) -> None:
        self._timeout, self._loop = timeout, asyncio.get_running_loop()

    async def give(self, writing: Awaitable[None]) -> None:
        # The loop gets a turn during a write only if the buffers are full.
        blocked = self._loop.call_soon(self._timeout.reschedule, self._loop.time() + UNREAD_SECONDS)
        try:
            await writing
        finally:
            blocked.cancel()
        if self._timeout.when():
            self._timeout.reschedule(None)


@asynccontextmanager
async def backpressure(state: RequestState) -> AsyncIterator[Backpressure]:
    state.pace()
    try:
        async with asyncio.timeout(None) as timeout:
            yield Backpressure(timeout)
    except TimeoutError:
        # The model is let go now, and the error waits for as long as the client stays.
        state.release()
        raise UnreadError(
            f"the reply was ended, since none of it was read for {UNREAD_SECONDS:g} s; "
            "read a stream as it comes, or turn streaming off"
        ) from None
