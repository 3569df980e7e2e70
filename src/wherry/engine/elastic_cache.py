"""Tells the host how much memory the cache could use, and resizes it to what is granted."""

from itertools import islice

from wherry.engine.scheduler import Scheduler
from wherry.engine.sequence import Sequence
from wherry.protocol.cache_budget import CacheClaim, CacheGrant
from wherry.protocol.step import Backend
from wherry.units import round_up

# Sizes are claimed in these parts of the least cache, so that few steps change the claim.
_PARTS = 8
# Of the waiting sequences, memory is asked for ahead for this many.
_FORESEEN = 64


class ElasticCache:
    """The cache's budget starts at its least. Methods are called between steps."""

    def __init__(self, scheduler: Scheduler, backend: Backend) -> None:
        self._scheduler, self._backend, self._pool = scheduler, backend, scheduler.cache.pool
        self._least = self._granted = self.most_bytes = self._pool.budget
        self._unit = max(1, self._least // _PARTS)
        # It outlasts the requests that caused it, or their end could take back a grant on its way.
        self._wanted = 0

    @property
    def is_least(self) -> bool:
        return self._pool.committed_bytes <= self._least

    @property
    def first(self) -> Sequence | None:
        """The sequence that comes first, of those that have or lack pages."""
        running, blocked = self._scheduler.running, self._scheduler.blocked
        rivals = running[:1] + ([blocked[0]] if blocked else [])
        return min(rivals, key=lambda sequence: sequence.group.rank, default=None)

    def claim(self) -> CacheClaim:
        scheduler, pool, cache = self._scheduler, self._pool, self._scheduler.cache
        sizes = [0, 0, pool.committed_bytes]
        if first := self.first:
            # A unit more than is needed now is granted before any sequence runs out.
            more = scheduler.promised_bytes + self._unit
            sizes[0] = cache.most_bytes(first) + self._unit
            sizes[1] = pool.held_bytes + more + (scheduler.blocked[1] if scheduler.blocked else 0)
            more += sum(map(cache.most_bytes, islice(scheduler.waiting, _FORESEEN)))
            self._wanted = max(self._wanted, _coarse(pool.committed_bytes + more + self._least))
        levels = [self._least]
        for size in sizes:
            levels.append(max(levels[-1], self._least + round_up(size - self._least, self._unit)))
        held = min(pool.budget, max(self._least, round_up(pool.held_bytes, self._unit)))
        _, one, needed, committed = levels
        wanted = max(self._wanted, pool.budget, needed)
        return CacheClaim(one, needed, committed, wanted, held, pool.budget, self._granted)

    def resize(self, grant: CacheGrant) -> None:
        self._granted, self.most_bytes = grant.cache_bytes, grant.most_bytes
        if grant.cache_bytes < self._pool.budget:
            self._wanted = 0
            self._scheduler.resize(grant.cache_bytes)
            self._backend.edit(self._pool.take_edits())
            self._backend.resize_cache(grant.cache_bytes)
        elif grant.cache_bytes > self._pool.budget:
            if self._backend.resize_cache(grant.cache_bytes):
                self._scheduler.resize(grant.cache_bytes)
            else:
                self.most_bytes = self._pool.budget


def _coarse(size: int) -> int:
    """Rounds up by at most a quarter, since a GPU's cache is copied whenever it grows."""
    return round_up(size, 1 << max(0, size.bit_length() - 3))
