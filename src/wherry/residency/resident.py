"""One set of weights in memory, and the stored models that use it."""

import asyncio
import math
import time
from dataclasses import dataclass

import msgspec

from wherry import settings
from wherry.backends.placement import HOST, Placement, device_name
from wherry.engine.status import Status
from wherry.options import Options
from wherry.phases import Phase
from wherry.residency.hosting import Occupant
from wherry.residency.runner import Runner
from wherry.runner.profile import Profile
from wherry.runner.protocol import Loaded
from wherry.store.stored import StoredModel
from wherry.text.context import Context

# With the least value of each that asks for something.
_SET_AT_LOAD = {"num_thread": 1, "num_gpu": 0, "main_gpu": 0}
# What Ollama's "forever" comes to: the longest duration that Go can hold.
_FOREVER_SECONDS = 2**63 / 1e9


@dataclass(eq=False)
class Tenancy:
    """A model's claim on a resident. It lasts for `keep_alive` seconds after its last request."""

    model: StoredModel
    options: Options
    keep_alive: float
    requests: int = 0
    idle_since: float = 0.0
    timer: asyncio.TimerHandle | None = None

    @property
    def expires(self) -> float:
        return (time.time() if self.requests else self.idle_since) + self.keep_alive

    def stop_timer(self) -> None:
        if self.timer:
            self.timer.cancel()


class Resident:
    # Ends when the model is ready for requests.
    loading: asyncio.Task[None]

    def __init__(self, profile: Profile, options: Options) -> None:
        self.profile, self.needs, self.options = profile, profile.needs, options
        # By the key of the model's name.
        self.tenancies: dict[str, Tenancy] = {}
        # What it is granted, from the start of the load until the process has ended.
        self.placement: Placement | None = None
        self.had_cards = False
        self.load_phases: list[Phase] = []
        self.runner: Runner | None = None
        self.loaded: Loaded | None = None
        # It takes no new requests, and ends after its last.
        self.is_leaving = False

    @property
    def requests(self) -> int:
        return sum(tenancy.requests for tenancy in self.tenancies.values())

    @property
    def waiting(self) -> int:
        """Requests beyond those that can be answered at once."""
        return max(0, self.requests - (settings.max_parallel() if self.loaded else 0))

    @property
    def held_bytes(self) -> int:
        return self.runner.held_bytes if self.runner else 0

    async def occupant(self, tenancy: Tenancy) -> Occupant:
        assert self.loaded and self.runner
        model, placement, status = tenancy.model, self.loaded.placement, await self.runner.status()
        return Occupant(
            str(model.name),
            model.digest,
            model.config,
            # Clients compare the two sizes, so on a GPU both count only the model's own bytes.
            sum(placement.grants.values()) if placement.card_bytes else self.held_bytes,
            placement.card_bytes,
            min(tenancy.expires, time.time() + _FOREVER_SECONDS),
            Context.of(
                tenancy.options, self.needs.trained_context, placement.limits.context
            ).tokens,
            self.runner.pid,
            self.loaded.threads,
            status,
            self._memory(status) if status else None,
        )

    def _memory(self, status: Status) -> dict[str, dict[str, int]]:
        """By device and kind. On the host, the kinds add up to what the process holds."""
        assert self.loaded
        uses = {device: use._asdict() for device, use in self.loaded.placement.uses.items()}
        host = uses[HOST]
        host["cache"] = host["cache"] * status.pages.committed // max(1, status.pages.total)
        host["runtime"] = max(0, self.held_bytes - sum(host.values()))
        return {device_name(device): kinds for device, kinds in uses.items()}

    def unmet(self, options: Options) -> list[str]:
        """Those of the options that only another load could meet."""
        assert self.loaded
        own = msgspec.structs.replace(self.options, num_thread=self.loaded.threads)
        return [
            name
            for name, least in _SET_AT_LOAD.items()
            if least <= getattr(options, name) != getattr(own, name)
            and (name == "num_thread" or self.had_cards)
        ]

    def eviction_order(self) -> tuple[bool, int, float]:
        expiries = (tenancy.expires for tenancy in self.tenancies.values())
        return not self.is_leaving, self.requests, max(expiries, default=-math.inf)
