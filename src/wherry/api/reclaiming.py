"""Frees the disk of blobs that were still mapped when their model was deleted or replaced."""

import asyncio
import logging

from wherry.errors import WherryError
from wherry.service.service import Service

_log = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 30


class Reclaimer:
    """Only Windows keeps a mapped file from being removed, so elsewhere this finds no work."""

    def __init__(self) -> None:
        self._task: asyncio.Task[None] | None = None

    def start(self, service: Service) -> asyncio.Task[None]:
        if self._task:
            self._task.cancel()
        self._task = asyncio.create_task(_reclaim(service))
        return self._task


async def _reclaim(service: Service) -> None:
    pause = _FIRST_PAUSE
    try:
        while await asyncio.to_thread(lambda: service.store.blobs.has_overdue):
            await asyncio.sleep(pause)
            await asyncio.to_thread(service.tidy)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
    except WherryError as error:
        _log.warning("%s", error)
