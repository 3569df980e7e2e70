"""Writes a model's repacked weights to the weight cache, when that disturbs no request."""

import logging
import math
import threading
import time
from collections.abc import Callable

from wherry.backends.split import WeightMapper
from wherry.errors import NoRoomError
from wherry.system.weight_cache import WeightCache

_log = logging.getLogger(__name__)
_QUIET_SECONDS = 1.0
# A close waits this long, so that a model which is never idle still gets its file bit by bit.
_GRACE_SECONDS = 2.0


class WeightSaver:
    def __init__(
        self, cache: WeightCache, mappers: list[WeightMapper], idle_seconds: Callable[[], float]
    ) -> None:
        self._cache, self._idle_seconds = cache, idle_seconds
        self.unsaved = [mapper for mapper in mappers if mapper.is_unsaved]
        self._closing, self._deadline = threading.Event(), math.inf
        self._thread = threading.Thread(target=self._run, name="wherry-weights", daemon=True)
        self._thread.start()

    def finish(self, seconds: float = _GRACE_SECONDS) -> None:
        """Writes now, for up to that long. Another thread's call may cut it shorter."""
        self._deadline = min(self._deadline, time.perf_counter() + seconds)
        self._closing.set()
        self._thread.join(seconds + _GRACE_SECONDS)

    def _run(self) -> None:
        while not self._closing.wait(_QUIET_SECONDS / 2) and self._idle_seconds() < _QUIET_SECONDS:
            pass
        try:
            self._cache.prune()
            for mapper in self.unsaved:
                mapper.save(lambda: time.perf_counter() < self._deadline)
        except (OSError, NoRoomError) as error:
            _log.warning("the next load will repack the weights again: %s", error)
