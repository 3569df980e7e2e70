"""The one budget of memory from which all of a host's models draw.

Weights and workspaces are fixed at load, and a vision tower's at its first picture. What is left of
each device is the caches' room, which is shared out again whenever an engine claims a part, and so
follows the memory that is free.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import msgspec

from wherry.backends.devices import CPU, FreeMemory
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.placement import LoadOptions, Placement, place
from wherry.errors import NoRoomError
from wherry.protocol.cache_budget import CacheClaim, CacheGrant, CacheReport, TowerClaim, TowerGrant
from wherry.system import machine

# These parts of a device's memory stay free: of all pages, and of those that are only cached.
_MARGIN, _CACHED_MARGIN = 1 / 64, 1 / 16
# Changes smaller than this part of a cache are not worth a resize, or a message.
_STEADY = 8
_FRESH_SECONDS = 0.2
# Caches shrink between steps. A load waits this long for that, and looks this often.
_SHRINK_SECONDS, POLL_SECONDS = 30, 0.005
# Paged experts are placed well enough with this part of the memory that they would have alone.
_NEARLY = 0.8


class Account:
    """One model's part of the budget, from the start of its load until its memory is free."""

    def __init__(self, placement: Placement, limit: int | None, taken: Callable[[], int]) -> None:
        """`limit` is the setting for all models. `taken` gives what free memory now lacks."""
        self.limit, self.taken, self.rank = limit, taken, (0, 0)
        self.start(placement)
        self.tower: TowerClaim | None = None
        # By memory, the tower's bytes, once they are known to fit; and when they were claimed.
        self.tower_bytes: dict[str, int] = {}
        self.tower_claimed = -math.inf
        # It is set once the model is loaded.
        self.send: Callable[[CacheGrant], None] | None = None

    def start(self, placement: Placement) -> None:
        self.placement, least = placement, placement.capacity.cache_bytes
        self.claim, self.grant = CacheClaim(*[least] * 7), CacheGrant(least, least)

    @property
    def least(self) -> int:
        return self.placement.capacity.cache_bytes

    @property
    def host_bytes(self) -> int:
        """What the host lacks for it. A system may count a GPU's buffers to no process."""
        placement, cache = self.placement, self.claim.budget
        shared = (id for id in placement.unified if id != CPU and self.send)
        on_gpus = sum(placement.costs[id].total(cache) for id in shared)
        tower = self.tower_bytes.get(CPU, 0)
        on_gpus += tower if self.tower and self.tower.is_loaded and self.tower.device != CPU else 0
        return min(self.taken() + on_gpus, placement.pools[CPU].total(cache) + tower)

    @property
    def unanswered_tower(self) -> TowerClaim | None:
        answer = self.grant.tower
        return None if self.tower and answer and answer.number == self.tower.number else self.tower

    def note_tower(self, tower: TowerClaim | None) -> None:
        if not (tower and self.tower and tower.number == self.tower.number):
            self.tower_bytes, self.tower_claimed = {}, time.perf_counter()
        self.tower = tower
        if tower and tower.is_loaded:
            self.tower_bytes = {self.pool_of(tower.device): tower.size}

    def pool_of(self, device: str) -> str:
        return CPU if device in self.placement.unified else device

    @property
    def is_settled(self) -> bool:
        """True if the cache has taken up its last grant, and no tower is being loaded."""
        is_loading = self.tower and not self.tower.is_loaded
        return self.claim.granted == self.grant.cache_bytes and not is_loading

    @property
    def lacks_memory(self) -> bool:
        return self.grant.cache_bytes < min(self.claim.first, self.grant.most_bytes)


class _Sizes:
    """A size for each model's cache, and the bytes that the models then use of each memory."""

    def __init__(self, sizes: dict[Account, int]) -> None:
        self.of, self.used = sizes, defaultdict[str, int](int)
        for account, size in sizes.items():
            for id, cost in account.placement.pools.items():
                self.used[id] += cost.total(size)
            for id, tower in account.tower_bytes.items():
                self.used[id] += tower

    def most(self, account: Account, room: dict[str, int]) -> int:
        """The largest cache that a model can have beside the others. It is no less than now."""
        size, placement = self.of[account], account.placement
        sharing = (
            (id, cost.cache_share) for id, cost in placement.pools.items() if cost.cache_share
        )
        bounds = (size + int((room[id] - self.used[id]) / share) for id, share in sharing)
        return max(size, min([placement.capacity.max_cache_bytes, *bounds]))

    def raise_to(self, account: Account, wanted: int, room: dict[str, int]) -> None:
        if wanted > (before := self.of[account]):
            size = self.of[account] = min(wanted, self.most(account, room))
            for id, cost in account.placement.pools.items():
                self.used[id] += cost.total(size) - cost.total(before)


class Budget:
    """Its caller sees to it that only one thread uses it at a time."""

    def __init__(self, evict_idle: Callable[[], Account | None] = lambda: None) -> None:
        """`evict_idle` begins to unload an idle model, if there is one, and gives its account."""
        self._accounts: list[Account] = []
        self._evict_idle = evict_idle
        self._evicted: Account | None = None
        self._totals = {CPU: machine.total_memory()}
        # By GPU, what would be free with none of these models on it.
        self._gpus: dict[str, int] = {}
        self._measured = self._opened = -math.inf

    @property
    def is_shrinking(self) -> bool:
        """True while the last load has to wait for other caches to make room."""
        return self._is_shrinking_since(self._opened)

    def _is_shrinking_since(self, start: float) -> bool:
        return time.perf_counter() < start + _SHRINK_SECONDS and any(
            account.claim.budget > account.grant.cache_bytes for account in list(self._accounts)
        )

    def open(self, account: Account) -> None:
        self._accounts.append(account)
        self._opened = time.perf_counter()
        self.share_out()

    def activate(
        self, account: Account, placement: Placement, send: Callable[[CacheGrant], None]
    ) -> None:
        """The model has been loaded, perhaps with another placement than was planned."""
        account.start(placement)
        account.send = send
        self.share_out()

    def close(self, account: Account) -> None:
        account.send = None
        self._accounts.remove(account)
        self.share_out()

    def hear(self, account: Account, report: CacheReport) -> None:
        is_news = (report.claim, report.tower) != (account.claim, account.tower)
        account.claim, account.rank = report.claim, report.rank
        account.note_tower(report.tower)
        # Otherwise a GPU's free memory may have been measured in the middle of a change.
        if all(other.send and other.is_settled for other in self._accounts):
            self._note_gpus(report.gpus)
        (self.share_out if is_news else self.refresh)()

    def refresh(self) -> None:
        if time.perf_counter() > self._measured + _FRESH_SECONDS:
            self.share_out()

    def offer(
        self, found: FreeMemory, limit: int | None, asked: tuple[MemoryEstimate, LoadOptions, str]
    ) -> tuple[FreeMemory, Placement | None, list[Account]]:
        """Gives the memory that there is for a load, once the others' caches have shrunk.

        With it come a placement, if that is as good as one alone, and the models worth evicting.
        """
        estimate, options, label = asked
        self._totals |= {gpu.id: gpu.total_bytes for gpu in found.gpus}
        self._note_gpus({gpu.id: gpu.free_bytes for gpu in found.gpus})
        whole = self._gpus | {CPU: limit or self._whole_host()}
        used = _Sizes({account: account.claim.first for account in self._accounts}).used
        free = {id: size - used[id] for id, size in whole.items()}
        now = _as_memory(found, free)
        alone = place(estimate, _as_memory(found, whole), options, label)
        with suppress(NoRoomError):
            beside = place(estimate, now, options, label)
            if beside.reach < alone.reach:
                is_shared = any(gpu.is_unified for gpu in found.gpus)
                return now, None, [a for a in self._accounts if is_shared or a.placement.gpu_layers]
            if _is_as_good(beside, alone, options.context or 0):
                return now, beside, list(self._accounts)
        return now, None, list(self._accounts)

    def share_out(self) -> None:
        """Grants each level of the claims to all models before the next level to any."""
        if not (accounts := self._accounts):
            return
        self._measured = time.perf_counter()
        free, cached_room = self._rooms()
        claims = ((account, tower) for account in accounts if (tower := account.unanswered_tower))
        answers = {account: self._fit_tower(account, tower, free) for account, tower in claims}
        # Other programs can stop a cache from growing, but take no page from a running request.
        held = self._held_bytes()
        room = {id: max(size, held[id]) for id, size in free.items()}
        sizes = _Sizes({account: account.least for account in accounts})
        most = {account: sizes.most(account, room) for account in accounts}
        oldest_first = sorted(accounts, key=lambda account: account.rank)
        newest_first = sorted(accounts, key=lambda account: -account.rank[1])
        for level, order, bound in (
            ("first", oldest_first, room),
            ("needed", oldest_first, room),
            ("committed", newest_first, cached_room),
            ("wanted", newest_first, cached_room),
        ):
            for account in order:
                sizes.raise_to(account, getattr(account.claim, level), bound)
        # Memory is granted only once another cache has given it up.
        taken = _Sizes({a: max(a.claim.budget, a.grant.cache_bytes) for a in accounts})
        for account in oldest_first:
            taken.raise_to(account, sizes.of[account], room)
            self._grant(account, min(sizes.of[account], taken.of[account]), most[account])
        for account, answer in answers.items():
            is_early = account.tower_bytes and self._is_shrinking_since(account.tower_claimed)
            if answer and account.send and not is_early:
                account.grant = msgspec.structs.replace(account.grant, tower=answer)
                account.send(account.grant)

    def _fit_tower(
        self, account: Account, tower: TowerClaim, room: dict[str, int]
    ) -> TowerGrant | None:
        """Counts a tower if cached pages can make room for it. None means that a model must go."""
        account.tower_bytes, id = {}, account.pool_of(tower.device)
        spare = room[id] - self._held_bytes()[id]
        if id == CPU:
            # Paged experts would fill any memory, and give it up to whoever asks.
            paged = (a.placement for a in self._accounts if a.placement.capacity.pages_experts)
            spare += sum(placement.costs[CPU].weights for placement in paged)
        others = _Sizes({a: a.claim.held for a in self._accounts if a is not account}).used[id]
        if spare >= tower.size:
            account.tower_bytes = {id: tower.size}
        elif id == CPU and spare + others >= tower.size:
            if self._evicted not in self._accounts:
                self._evicted = self._evict_idle()
            if self._evicted:
                return None
        return TowerGrant(tower.number, max(0, spare))

    def _held_bytes(self) -> dict[str, int]:
        """By memory, what the models use with only their running requests' pages."""
        return _Sizes({account: account.claim.held for account in self._accounts}).used

    def _grant(self, account: Account, size: int, most: int) -> None:
        before, gain = account.grant, size - account.grant.cache_bytes
        if account.claim.needed <= before.cache_bytes and 0 < gain < before.cache_bytes // _STEADY:
            size = before.cache_bytes
        is_whole = most == account.placement.capacity.max_cache_bytes
        if 0 < most - before.most_bytes < account.least // _STEADY and not is_whole:
            most = before.most_bytes
        if account.send and (grant := CacheGrant(size, max(size, most), before.tower)) != before:
            account.grant = grant
            account.send(grant)

    def _rooms(self) -> tuple[dict[str, int], dict[str, int]]:
        """The models' bytes of each memory: with the pages that are needed, and with all others."""
        whole = self._gpus | {CPU: self._whole_host()}
        room, cached_room = (
            {id: size - int(margin * self._totals[id]) for id, size in whole.items()}
            for margin in (_MARGIN, _CACHED_MARGIN)
        )
        if limit := min(filter(None, (account.limit for account in self._accounts)), default=0):
            # Whoever sets more than the machine has means to swap.
            room[CPU] = limit if limit > self._totals[CPU] else min(limit, room[CPU])
            cached_room[CPU] = min(limit, cached_room[CPU])
        return room, cached_room

    def _whole_host(self) -> int:
        """What would be free on the host with none of these models."""
        return machine.available_memory() + sum(account.host_bytes for account in self._accounts)

    def _note_gpus(self, free: dict[str, int]) -> None:
        used = _Sizes({account: account.claim.budget for account in self._accounts}).used
        self._gpus |= {id: size + used[id] for id, size in free.items()}


def _is_as_good(beside: Placement, alone: Placement, context: int) -> bool:
    is_resident = not beside.capacity.pages_experts or (
        alone.capacity.pages_experts
        and beside.costs[CPU].weights >= _NEARLY * alone.costs[CPU].weights
    )
    return is_resident and beside.longest_context >= min(alone.longest_context, context)


def _as_memory(found: FreeMemory, free: dict[str, int]) -> FreeMemory:
    return replace(
        found, host_bytes=free[CPU], gpus=tuple(gpu.with_free(free[gpu.id]) for gpu in found.gpus)
    )
