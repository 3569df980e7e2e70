"""An engine's status. It may be read from any thread, in the middle of a step."""

from collections import Counter, defaultdict

from msgspec import Struct

from wherry.engine.cache.manager import KVCacheManager
from wherry.engine.cache.pool import Page
from wherry.engine.engine import Engine
from wherry.engine.sequence import Sequence
from wherry.protocol.step import PAGE_TOKENS, RecurrentState


class Pages(Struct):
    """The cache's bytes, by their use."""

    # The room for 16 tokens.
    page: int
    # The most that the cache could have now.
    total: int
    # What has been taken from the system so far.
    committed: int
    # Held by one request alone, by its id.
    requests: dict[str, int]
    shared: int
    cached: int

    @classmethod
    def of(cls, cache: KVCacheManager, running: list[Sequence], total: int) -> "Pages":
        pool, sizes = cache.pool, [group.page_bytes for group in cache.groups]
        requests, shared = {sequence.group.id: 0 for sequence in running}, 0
        for page, owners in _owners(running).items():
            if len(owners) > 1:
                shared += sizes[page.group]
            else:
                requests[owners.pop()] += sizes[page.group]
        free = sum(len(pages) * size for pages, size in zip(pool.free, sizes, strict=True))
        cached = max(0, pool.committed_bytes - pool.held_bytes - free)
        growing = (g for g in cache.groups if not isinstance(g.kind, RecurrentState))
        page_bytes = sum(group.page_bytes for group in growing) or PAGE_TOKENS
        return cls(page_bytes, total, pool.committed_bytes, requests, shared, cached)


def _owners(running: list[Sequence]) -> dict[Page, set[str]]:
    owners = defaultdict(set)
    for sequence in running:
        for table in list(sequence.block_tables):
            for page in list(table.pages):
                owners[page].add(sequence.group.id)
    return owners


class Status(Struct, tag=True):
    running: int
    waiting: int
    # Since the load. Those that came from the cache do not count.
    prompt_tokens: int
    output_tokens: int
    pages: Pages
    # That a vision tower has run since the load. They show that a runner has not stalled.
    tower_layers: int = 0

    @classmethod
    def of(cls, engine: Engine) -> "Status":
        scheduler = engine.scheduler
        running, waiting = list(scheduler.running), len(scheduler.waiting)
        pages = Pages.of(scheduler.cache, running, engine.elastic_cache.most_bytes)
        return cls(len(running), waiting, engine.prompt_tokens, engine.output_tokens, pages)

    @classmethod
    def total(cls, statuses: list["Status"]) -> "Status":
        """The sum of the statuses of engines that hold the same model."""
        caches, requests = [status.pages for status in statuses], Counter[str]()
        for cache in caches:
            requests.update(cache.requests)
        return cls(
            sum(status.running for status in statuses),
            sum(status.waiting for status in statuses),
            sum(status.prompt_tokens for status in statuses),
            sum(status.output_tokens for status in statuses),
            Pages(
                caches[0].page,
                sum(cache.total for cache in caches),
                sum(cache.committed for cache in caches),
                dict(requests),
                sum(cache.shared for cache in caches),
                sum(cache.cached for cache in caches),
            ),
            sum(status.tower_layers for status in statuses),
        )
