"""The GPUs' page allocator, on a block of plain memory."""

import random

import numpy as np
import pytest

from wherry.backends.gpu.pages import PAGE_UNIT, PageAllocator
from wherry.engine.cache.pool import PagePool
from wherry.protocol.step import CacheGroup, Capacity, CopyPage, SlidingWindow


@pytest.mark.parametrize("units", [(4,), (4, 1), (3, 7, 2), (1, 0, 5), (2, 9, 1, 4, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_pages_keep_their_contents_as_groups_trade_their_memory(units, seed):
    chance, sizes = random.Random(seed), [n * PAGE_UNIT for n in units]
    groups = [CacheGroup(SlidingWindow(n), size or 999) for n, size in enumerate(sizes)]
    capacity, copies = Capacity(1, 1, 1, 1, 60 * PAGE_UNIT, 120 * PAGE_UNIT), []

    def copy(source, target, length):
        assert abs(source - target) >= length
        block[target : target + length] = block[source : source + length]
        copies.append(length)

    def view(page):
        start = allocator.place(page.group, page.number)
        assert 0 <= start <= len(block) - units[page.group]
        return block[start : start + units[page.group]]

    def reallocate(units):
        nonlocal block
        block = np.concatenate([block, np.zeros(units, int)])[:units]
        return True

    allocator = PageAllocator(groups, sizes, capacity, copy)
    block = np.zeros(allocator.units, int)
    pool, held, made = PagePool(groups, capacity.cache_bytes), {}, 0
    for turn in range(2000):
        if seed and turn % 50 == 0:
            pool.resize(max(pool.held_bytes, chance.randint(40, 120) * PAGE_UNIT))
            for edit in pool.take_edits():
                allocator.apply(edit)
            assert allocator.resize(pool.budget, reallocate)
            assert len(block) <= pool.budget // PAGE_UNIT + sum(units)
        # Each group in turn wants most of the memory.
        group = turn // 70 % len(groups) if chance.random() < 0.8 else chance.randrange(len(groups))
        if groups[group].page_bytes > pool.available_bytes:
            for page in chance.sample(list(held), 3):
                pool.release(page)
                del held[page]
            continue
        page = pool.take(group)
        source = next((other for other in held if other.group == group and turn % 3), None)
        for edit in pool.take_edits():
            allocator.apply(edit)
        if source:
            allocator.apply(CopyPage(group, source.number, page.number))
            made += bool(units[group])
        else:
            view(page)[:] = turn
        held[page] = held[source] if source else turn
        assert all((view(page) == mark).all() for page, mark in held.items())
    assert len(copies) > made + 50 if len(units) > 1 else seed or len(copies) == made
