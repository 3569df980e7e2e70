"""Gets a vision tower's memory from the host's budget, in which caches make room for it."""

import itertools
import threading
from collections.abc import Callable

from msgspec.structs import replace

from wherry.protocol.cache_budget import TowerClaim, TowerGrant
from wherry.system import cancellation

_POLL_SECONDS = 0.05


class TowerMemory:
    """One thread claims, and any may bring the host's answer."""

    def __init__(self, send: Callable[[TowerClaim | None], None]) -> None:
        self._send, self._numbers = send, itertools.count()
        self._claim: TowerClaim | None = None
        self._grant: TowerGrant | None = None
        self._answered, self._is_closed = threading.Condition(), False

    def claim(self, device: str, size: int) -> int:
        """Waits for the answer. It is the bytes that can be had, which may be fewer than `size`."""
        self._claim = claim = TowerClaim(next(self._numbers), device, size)
        self._send(claim)
        with self._answered:
            while not (self._grant and self._grant.number == claim.number):
                if self._is_closed:
                    raise cancellation.Cancelled
                cancellation.check()
                self._answered.wait(_POLL_SECONDS)
            return self._grant.spare_bytes

    def keep(self) -> None:
        """Tells the host that the tower now holds what was claimed."""
        assert self._claim
        self._send(replace(self._claim, is_loaded=True))

    def release(self) -> None:
        self._send(None)

    def hear(self, grant: TowerGrant | None) -> None:
        with self._answered:
            self._grant = grant
            self._answered.notify()

    def close(self) -> None:
        """Ends any wait, since a host no longer answers a model that it is closing."""
        self._is_closed = True
