"""Requests share steps whatever their size, and yield to more urgent ones."""

import itertools
import sys

import pytest

from wherry.engine.sequence import SequenceGroup
from wherry.protocol.cache_budget import CacheGrant

from support.toys import FULL, toy_engine
from support.traffic import Follower, audit

TOKENS = itertools.count()


def request(engine, count, prompt, reply=0, priority=0, is_whole=False):
    group = SequenceGroup(priority=priority)
    sequences = [Follower([next(TOKENS)] * (prompt + reply), prompt) for _ in range(count)]
    for sequence in sequences:
        sequence.group, sequence.needs_single_chunk = group, is_whole
        engine.scheduler.add(sequence)
    return sequences


def run(engine, steps):
    for _ in range(steps):
        engine.step()
        audit(engine.scheduler)
    return engine._clock.steps[-steps:]


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_query_beside_a_batch_gets_the_next_step_to_itself(is_whole):
    engine = toy_engine()
    batch = request(engine, 500, 7, is_whole=is_whole)
    run(engine, 3)
    for _ in range(10):
        (query,), done = (
            request(engine, 1, 9, is_whole=is_whole),
            sum(bool(s.outputs) for s in batch),
        )
        own, following = run(engine, 2)
        assert own <= 10 and query.outputs and following <= 16
        assert sum(bool(s.outputs) for s in batch) > done
    assert run(engine, 10)[-1] > 48


def test_a_flood_of_queries_does_not_starve_a_batch():
    engine = toy_engine()
    batch = request(engine, 10, 60, is_whole=True)
    for _ in range(100):
        request(engine, 1, 9, is_whole=True)
        run(engine, 1)
    assert all(sequence.outputs for sequence in batch)


@pytest.mark.parametrize(("length", "is_whole"), [(20, False), (10, True), (60, True)])
def test_two_batches_get_as_many_tokens_whatever_their_texts(length, is_whole):
    engine = toy_engine()
    large, small = (
        request(engine, 900, length, 0, 0, is_whole),
        request(engine, 100, 20, 0, 0, is_whole),
    )
    while not all(sequence.outputs for sequence in small):
        run(engine, 1)
    assert 1800 < length * sum(bool(sequence.outputs) for sequence in large) < 2300


@pytest.mark.parametrize("scarce", ["places", "pages"])
@pytest.mark.parametrize("work", ["one request", "low priority", "equals"])
def test_a_newcomer_displaces_only_those_that_it_comes_before(work, scarce):
    engine = toy_engine()
    if work == "one request":
        others = request(engine, 8, 20, 200)
    else:
        others = [request(engine, 1, 20, 200, int(work == "low priority"))[0] for _ in range(8)]
    if scarce == "pages":
        engine.resize_cache(CacheGrant(16 * FULL.page_bytes, 10**6))
    run(engine, 8)
    (newcomer,) = request(engine, 1, 30, 3)
    run(engine, 12)
    assert (len(newcomer.outputs) == 4) == (work != "equals")
    while engine.has_work:
        run(engine, 1)
    assert all(len(sequence.outputs) == 201 for sequence in others)


def test_work_of_low_priority_hardly_slows_a_stream_and_still_advances():
    engine = toy_engine()
    (background,) = request(engine, 1, 3000, priority=5)
    assert run(engine, 2) == [64, 64]
    (stream,) = request(engine, 1, 40, 20)
    assert run(engine, 21) == [41] + [2] * 20 and len(stream.outputs) == 21
    assert background.computed == 128 + 21 and run(engine, 1) == [64]


def test_neither_a_step_nor_a_cancel_does_more_for_a_longer_queue():
    def calls(count):
        engine, seen = toy_engine(), []
        request(engine, count, 5)
        cancelled = request(engine, count, 5)
        sys.setprofile(lambda *_: seen.append(None))
        engine.step()
        for sequence in cancelled[-10:]:
            engine.scheduler.remove(sequence)
        sys.setprofile(None)
        assert len(engine.scheduler.waiting) == 2 * count - 18
        return len(seen)

    assert calls(5000) <= calls(50)


def test_a_batch_of_whole_texts_starts_only_what_the_next_steps_can_take():
    engine = toy_engine()
    texts = request(engine, 12, 60, is_whole=True)
    for _ in texts:
        assert run(engine, 1) == [60] and len(engine.scheduler.running) <= 2
    assert not engine.has_work
