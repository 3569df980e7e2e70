"""A back end with an exact oracle, and no arithmetic."""

import json

import numpy as np

from wherry.engine.cache.manager import KVCacheManager
from wherry.engine.scheduler import Scheduler
from wherry.protocol.step import (
    PAGE_TOKENS,
    CacheGroup,
    Capacity,
    CopyPage,
    FullHistory,
    MovePage,
    RecurrentState,
    SlidingWindow,
)

from support.traffic import engine_on

WINDOW = 21
FULL, SLIDING, RECURRENT = (
    CacheGroup(FullHistory(), 100),
    CacheGroup(SlidingWindow(WINDOW), 70),
    CacheGroup(RecurrentState(), 30),
)


def summary(kind, tokens):
    seen = tokens[-WINDOW:] if isinstance(kind, SlidingWindow) else tokens
    return hash(tuple(seen))


class ToyBackend:
    """Its pages hold the tokens themselves, and its output sums up what it finds there."""

    def __init__(self, groups):
        self.groups, self.pages = groups, {}

    def edit(self, edits):
        for edit in edits:
            if isinstance(edit, CopyPage):
                self.pages[edit.group, edit.target] = dict(self.pages[edit.group, edit.source])
            elif (page := self.pages.pop(edit[:2], None)) and isinstance(edit, MovePage):
                self.pages[edit.group, edit.target] = page

    def submit(self, step):
        self.edit(step.edits)
        rows = []
        for chunk in step.chunks:
            found = list(zip(*(self._run(n, chunk) for n in range(len(self.groups))), strict=True))
            rows += found[len(found) - chunk.outputs :]
        self.rows = np.array(rows)

    def resize_cache(self, cache_bytes):
        assert sum(self.groups[group].page_bytes for group, _ in self.pages) <= cache_bytes
        return True

    def read_page(self, group, page):
        return json.dumps(list(self.pages[group, page].items())).encode()

    def write_page(self, group, page, data):
        self.pages[group, page] = dict(json.loads(bytes(data)))

    def _run(self, group, chunk):
        """A sum for each of the chunk's last tokens."""
        ends = range(chunk.start + 1, chunk.start + len(chunk.tokens) + 1)[-max(1, chunk.outputs) :]
        kind, (first, pages) = self.groups[group].kind, chunk.tables[group]
        if isinstance(kind, RecurrentState):
            page = self.pages.setdefault((group, pages[0]), {})
            past = [*(page["past"] if chunk.start else ()), *chunk.tokens]
            page["past"] = past[: len(past) - chunk.drafts]
            if chunk.drafts:
                self.pages[group, pages[1]] = {"past": past}
            return [summary(kind, past[:end]) for end in ends]

        def page(index):
            assert index // PAGE_TOKENS >= first
            return self.pages.setdefault((group, pages[index // PAGE_TOKENS - first]), {})

        for index, token in enumerate(chunk.tokens, chunk.start):
            page(index)[index % PAGE_TOKENS] = token
        start = max(0, chunk.start - WINDOW + 1) if isinstance(kind, SlidingWindow) else 0
        seen = [page(index)[index % PAGE_TOKENS] for index in range(start, ends[-1])]
        return [summary(kind, seen[: end - start]) for end in ends]

    def collect(self):
        return self.rows

    def close(self):
        self.pages.clear()


class AsynchronousToy(ToyBackend):
    def prepare_next(self, step):
        assert not step.edits


def toy_scheduler():
    capacity = Capacity(64, 40, 8, 4000, 10**6)
    return Scheduler(KVCacheManager([FULL], capacity), capacity, 0.0)


def toy_engine():
    return engine_on(ToyBackend([FULL]), toy_scheduler())
