"""Messages on their way to the other side. A call through Ray is dear, so they go in batches."""

import asyncio
from contextlib import suppress
from typing import Generic, TypeVar

from wherry.cluster.protocol import BEAT_SECONDS, encode

T = TypeVar("T")


class Outbox(Generic[T]):
    def __init__(self) -> None:
        self._messages: list[T] = []
        self._is_filled = asyncio.Event()

    def put(self, message: T) -> None:
        self._messages.append(message)
        self._is_filled.set()

    async def batch(self) -> bytes:
        """All messages that have come, or an empty list once a beat has passed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(BEAT_SECONDS):
                await self._is_filled.wait()
        self._is_filled.clear()
        messages, self._messages = self._messages, []
        return encode(messages)
