"""What an engine is doing at present. It may be read from any thread, in the middle of a step."""

from msgspec import Struct

from wherry.engine.engine import Engine
from wherry.step import PAGE_TOKENS, RecurrentState


class Pages(Struct):
    """Bytes of the cache."""

    # The room for 16 tokens.
    page: int
    total: int
    # What has been taken from the system so far.
    committed: int
    # Held by one request alone, by its id.
    requests: dict[str, int]
    shared: int
    cached: int


class Status(Struct, tag=True):
    running: int
    waiting: int
    # Since the load. Those that came from the cache do not count.
    prompt_tokens: int
    output_tokens: int
    pages: Pages

    @classmethod
    def of(cls, engine: Engine) -> "Status":
        scheduler = engine.scheduler
        pool, groups, running = (
            scheduler.cache.pool,
            scheduler.cache.groups,
            list(scheduler.running),
        )
        owners: dict[object, tuple[int, set[str]]] = {}
        for sequence in running:
            for page in (
                page for holding in list(sequence.holdings) for page in list(holding.pages)
            ):
                owners.setdefault(page, (groups[page.group].page_bytes, set()))[1].add(
                    sequence.owner
                )
        requests, shared = {sequence.owner: 0 for sequence in running}, 0
        for size, ids in owners.values():
            if len(ids) > 1:
                shared += size
            else:
                requests[ids.pop()] += size
        free = sum(
            len(pages) * group.page_bytes for pages, group in zip(pool.free, groups, strict=True)
        )
        cached = max(0, pool.committed_bytes - pool.held_bytes - free)
        page_bytes = sum(
            g.page_bytes for g in groups if not isinstance(g.retention, RecurrentState)
        )
        pages = Pages(
            page_bytes or PAGE_TOKENS, pool.budget, pool.committed_bytes, requests, shared, cached
        )
        return cls(
            len(running), len(scheduler.waiting), engine.prompt_tokens, engine.output_tokens, pages
        )
