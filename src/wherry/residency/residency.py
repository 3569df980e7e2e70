"""Loads models as requests need them, within a budget of memory, and unloads them again.

Loads take turns, in the order of their arrival. A load that needs room tells the model that it
evicts to take no new requests, so it waits only for those already there. New requests for that
model start a load of their own, further back in the line.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from functools import partial

from wherry import settings
from wherry.backends.cuda.cards import usable_cards
from wherry.backends.placement import HOST, Room, Wishes
from wherry.errors import BusyError, WherryError
from wherry.messages import Job
from wherry.options import Options
from wherry.phases import Phase
from wherry.residency.budget import Budget
from wherry.residency.hosting import Claim, Occupant, OnLoaded
from wherry.residency.lease import LocalLease
from wherry.residency.resident import Resident, Tenancy
from wherry.residency.runner import Runner
from wherry.runner.profile import Profile
from wherry.runner.protocol import Loaded
from wherry.store.names import ModelName
from wherry.store.stored import StoredModel
from wherry.units import format_size

_log = logging.getLogger(__name__)
# One request is often followed at once by another.
_QUIET_SECONDS = 10


class Residency:
    """The hosting on this machine."""

    _on_loaded: OnLoaded

    def __init__(self) -> None:
        self._residents: list[Resident] = []
        self._turn_to_load = asyncio.Lock()
        self._spare: asyncio.Task[Runner] | None = None
        self._quiet_timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    async def open(self, on_loaded: OnLoaded) -> None:
        self._on_loaded = on_loaded
        self._prepare()

    def lease(self, claim: Claim, job: Job | None = None) -> LocalLease:
        model, profile, options, keep_alive = claim
        profile.require_runnable()
        self.require_place()
        resident, key = self._resident_for(model, profile, options), model.name.key
        self.unload(model.name, except_in=resident)
        tenancy = resident.tenancies.setdefault(key, Tenancy(model, options, settings.keep_alive()))
        tenancy.model, tenancy.options = model, options
        tenancy.keep_alive = tenancy.keep_alive if keep_alive is None else keep_alive
        tenancy.requests += 1
        tenancy.stop_timer()
        return LocalLease(resident, options, partial(self._release, resident, tenancy))

    def require_place(self) -> None:
        if sum(resident.waiting for resident in self._residents) >= settings.max_queue():
            raise BusyError(
                f"the server is busy, with {settings.max_queue()} requests waiting; "
                "try again shortly, or raise WHERRY_MAX_QUEUE"
            )

    def loading(self) -> dict[str, int]:
        tenancies = (t for r in self._residents if not r.loaded for t in r.tenancies.values())
        return {str(tenancy.model.name): tenancy.requests for tenancy in tenancies}

    def unload(self, name: ModelName, except_in: Resident | None = None) -> None:
        for resident in list(self._residents):
            if resident is not except_in and (tenancy := resident.tenancies.get(name.key)):
                tenancy.keep_alive = 0
                self._review(resident, tenancy)

    async def occupants(self) -> list[Occupant]:
        loaded = (resident for resident in self._residents if resident.loaded)
        return await asyncio.gather(*(r.occupant(t) for r in loaded for t in r.tenancies.values()))

    async def close(self) -> None:
        self._is_closed = True
        runners = [resident.runner for resident in self._residents if resident.runner]
        for resident in list(self._residents):
            self._end(resident)
        if self._spare:
            with suppress(OSError):
                runners.append(await self._spare)
                runners[-1].stop()
        await asyncio.gather(*(runner.ended for runner in runners))

    def _prepare(self) -> None:
        """Start the process for the next load, so that its imports are done by then."""
        # They would take a core from any request that is being answered.
        if not (self._spare or self._is_closed or any(r.requests for r in self._residents)):
            self._spare = asyncio.create_task(Runner.start())

    def _release(self, resident: Resident, tenancy: Tenancy) -> None:
        tenancy.requests -= 1
        tenancy.idle_since = time.time()
        self._review(resident, tenancy)
        if not self._spare:
            if self._quiet_timer:
                self._quiet_timer.cancel()
            self._quiet_timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._prepare)

    def _resident_for(self, model: StoredModel, profile: Profile, options: Options) -> Resident:
        for resident in list(self._residents):
            if resident.profile.files != profile.files or resident.is_leaving:
                continue
            is_unshared = not resident.requests and set(resident.tenancies) == {model.name.key}
            if is_unshared and resident.loaded and resident.unmet(options):
                self._end(resident)
            else:
                return resident
        resident = Resident(profile, options)
        resident.loading = asyncio.create_task(self._load(resident))
        self._residents.append(resident)
        return resident

    def _review(self, resident: Resident, tenancy: Tenancy) -> None:
        if tenancy.requests:
            return
        tenancy.stop_timer()
        if not tenancy.keep_alive or resident.is_leaving:
            self._expire(resident, tenancy)
        elif tenancy.keep_alive < math.inf:
            loop = asyncio.get_running_loop()
            tenancy.timer = loop.call_later(tenancy.keep_alive, self._expire, resident, tenancy)
        if not resident.requests and not resident.loaded:
            self._end(resident)

    def _expire(self, resident: Resident, tenancy: Tenancy) -> None:
        resident.tenancies.pop(tenancy.model.name.key, None)
        if not resident.tenancies:
            self._end(resident)

    def _evict(self, resident: Resident) -> None:
        resident.is_leaving = True
        for tenancy in list(resident.tenancies.values()):
            self._review(resident, tenancy)

    def _end(self, resident: Resident) -> None:
        resident.is_leaving = True
        resident.loading.cancel()
        for tenancy in resident.tenancies.values():
            tenancy.stop_timer()
        resident.tenancies.clear()
        if resident.runner:
            resident.runner.stop()
        else:
            self._forget(resident)

    def _forget(self, resident: Resident) -> None:
        resident.is_leaving = True
        if resident in self._residents:
            self._residents.remove(resident)
            if resident.loaded:
                _log.info("unloaded %s", resident.profile.label)
                self._prepare()

    async def _load(self, resident: Resident) -> None:
        profile, timeout = resident.profile, settings.load_timeout()
        queued = time.monotonic_ns()
        try:
            async with self._turn_to_load:
                wishes = Wishes.of(resident.options)
                room, hints = await self._make_room(resident, wishes)
                started = time.monotonic_ns()
                runner = resident.runner = await self._take_spare()
                runner.ended.add_done_callback(lambda _: self._forget(resident))
                threads = resident.options.num_thread or None
                async with asyncio.timeout(timeout if timeout < math.inf else None):
                    order = profile.order_to_load(room, wishes, threads)
                    resident.loaded = loaded = await runner.load(order)
                resident.placement, resident.had_cards = loaded.placement, bool(room.cards)
                loaded.notes += hints
        except TimeoutError:
            raise WherryError(
                f"{profile.label} did not load within {timeout:g} s; raise WHERRY_LOAD_TIMEOUT"
            ) from None
        finally:
            resident.is_leaving = resident.is_leaving or not resident.loaded
        duration = time.monotonic_ns() - started
        # What the runner has not counted is its start, and its imports.
        spawn = Phase("spawn", max(0, duration - sum(phase.duration for phase in loaded.phases)))
        resident.load_phases = [Phase("turn", started - queued), spawn, *loaded.phases]
        self._on_loaded(profile.label, seconds := duration / 1e9)
        _log.info("loaded %s in %.1f s: %s", profile.label, seconds, _described(loaded, room))
        for note in loaded.notes:
            _log.warning("%s: %s", profile.label, note)

    async def _take_spare(self) -> Runner:
        self._spare = self._spare or asyncio.create_task(Runner.start())
        try:
            runner = await asyncio.shield(self._spare)
        except OSError:  # It may have been started while there were no file descriptors.
            self._spare = None
            return await Runner.start()
        self._spare = None
        return await Runner.start() if runner.ended.done() else runner

    async def _make_room(self, newcomer: Resident, wishes: Wishes) -> tuple[Room, list[str]]:
        """Evicts until the newcomer is placed as well as it would be alone. Gives any hints too."""
        while True:
            others = [resident for resident in self._residents if resident.runner]
            cards, hints = await asyncio.to_thread(usable_cards)
            budget = Budget(others, cards)
            asked = newcomer.needs, wishes, newcomer.profile.label
            newcomer.placement, rivals = budget.offer(*asked)
            if newcomer.placement and len(others) < (settings.max_loaded_models() or math.inf):
                return budget.free, hints
            victim = min(rivals, key=Resident.eviction_order)
            assert victim.runner
            self._evict(victim)
            await asyncio.shield(victim.runner.ended)
            self._forget(victim)


def _described(loaded: Loaded, room: Room) -> str:
    placement = loaded.placement
    names = {card.index: card.name for card in room.cards}
    names[HOST] = f"{loaded.threads} threads, {loaded.isa}"
    parts = [
        f"{placement.devices.count(device)} layers on {names[device]}, in up to {format_size(size)}"
        for device, size in placement.grants.items()
        if size
    ]
    return "; ".join([*parts, f"a context of up to {placement.limits.context} tokens"])
