"""One request's state in the service."""

from collections.abc import Callable
from dataclasses import dataclass, field

from wherry.hosting.host import Lease
from wherry.protocol.messages import CacheScope
from wherry.service.reply import Events
from wherry.service.trace import Trace


@dataclass
class RequestState:
    """Whoever makes a state must release it, which cancels any of its jobs that are under way."""

    trace: Trace = field(default_factory=Trace)
    cache_scope: CacheScope = field(default_factory=CacheScope)
    priority: int = 0
    warnings: list[str] = field(default_factory=list)
    # It is given the model's name, and the seconds between two of a reply's texts.
    on_gap: Callable[[str, float], None] = lambda model, seconds: None
    leases: list[Lease] = field(default_factory=list)
    _jobs: list[Events] = field(default_factory=list)
    _is_paced: bool = False

    def add_job(self, events: Events) -> None:
        self._jobs.append(events)
        if self._is_paced:
            events.pace()

    def pace(self) -> None:
        """From now on, the request's jobs run only a little ahead of whoever reads them."""
        self._is_paced = True
        for events in self._jobs:
            events.pace()

    def release(self) -> None:
        for lease in self.leases:
            lease.release()
