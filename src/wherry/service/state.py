"""One request's state in the service."""

from collections.abc import Callable
from dataclasses import dataclass, field

from wherry.hosting.host import Lease
from wherry.protocol.messages import CacheScope
from wherry.service.trace import Trace


@dataclass
class RequestState:
    """Whoever makes a state must release it, which cancels any of its jobs that are under way."""

    trace: Trace = field(default_factory=Trace)
    cache_scope: CacheScope = field(default_factory=CacheScope)
    warnings: list[str] = field(default_factory=list)
    # It is given the model's name, and the seconds between two of a reply's texts.
    on_gap: Callable[[str, float], None] = lambda model, seconds: None
    leases: list[Lease] = field(default_factory=list)

    def pause(self, is_paused: bool) -> None:
        for lease in self.leases:
            lease.pause(is_paused)

    def release(self) -> None:
        for lease in self.leases:
            lease.release()
