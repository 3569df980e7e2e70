"""Ends the requests that outlast the server with an error, rather than with a cut connection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from wherry.errors import BusyError


class Shutdown:
    def __init__(self) -> None:
        self._deadline: float | None = None
        self._timeouts: set[asyncio.Timeout] = set()

    def begin(self, grace_seconds: float) -> None:
        self._deadline = asyncio.get_running_loop().time() + grace_seconds
        for timeout in self._timeouts:
            timeout.reschedule(self._deadline)

    @asynccontextmanager
    async def until_closed(self) -> AsyncIterator[None]:
        timeout = asyncio.timeout_at(self._deadline)
        self._timeouts.add(timeout)
        try:
            async with timeout:
                yield
        except TimeoutError:
            if timeout.expired():
                raise BusyError("the server is stopping; ask again once it is back") from None
            raise
        finally:
            self._timeouts.discard(timeout)
