"""Random traffic, with an exact oracle for every output."""

import random
from collections import Counter

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from wherry.engine.cache.manager import KVCacheManager
from wherry.engine.engine import Engine
from wherry.engine.prefill_budget import PrefillBudget
from wherry.engine.scheduler import Plan, Scheduler
from wherry.protocol.messages import CacheScope
from wherry.protocol.step import Capacity

from support.ggufs import random_llama
from support.stepping import cpu_backend, cpu_outputs, graph_of
from support.toys import FULL, RECURRENT, SLIDING, AsynchronousToy, ToyBackend, summary, toy_engine
from support.traffic import Follower, engine_on, related_scripts, traffic


@pytest.mark.parametrize(
    "groups",
    [
        [FULL],
        [SLIDING],
        [FULL, SLIDING],
        [FULL, RECURRENT],
        [RECURRENT],
        [FULL, SLIDING, RECURRENT],
    ],
    ids=lambda groups: "+".join(type(group.kind).__name__ for group in groups),
)
@pytest.mark.parametrize("toy", [ToyBackend, AsynchronousToy])
def test_every_output_is_right_and_the_books_balance(groups, toy):
    seen = Counter()
    for seed in range(32):
        chance = random.Random(seed)
        sequences = chance.randint(1, 6)
        step_tokens = chance.randint(2 * sequences, 60)
        least = sum(group.most_pages(120, step_tokens) * group.page_bytes for group in groups)
        capacity = Capacity(
            step_tokens, sequences + 9, sequences, 120, int(least * chance.choice([1, 1.4, 5]))
        )
        engine = engine_on(
            toy(groups),
            Scheduler(KVCacheManager(groups, capacity), capacity, 0.01),
            chance.choice([2, 4, 12, 100]),
        )
        scripts, pauses = related_scripts(chance, 14, 120), 0.05 * (seed >= 25)
        scopes = [CacheScope("ann"), CacheScope("all", is_shared=True)] * (seed % 3 == 2)
        budgets = [least // 3, least, 2 * least, 5 * least] * (seed % 2)
        sharing = {"scopes": scopes, "budgets": budgets, "requests": 4 * (seed % 4 > 1)}
        for sequence in traffic(engine, chance, scripts, cancels=0.02, pauses=pauses, **sharing):
            seen += sequence.events()
            for length, row in sequence.outputs.items():
                assert list(row) == [summary(g.kind, sequence.script[:length]) for g in groups]
    assert seen["hits"] and (seen["preemptions"] or FULL not in groups)
    assert seen["accepted"] and seen["rejected"]


@pytest.mark.parametrize(
    ("kind", "window"), [(Kind.Q4_K, None), (Kind.Q6_K, 90), (Kind.Q8_0, None), (Kind.BF16, 40)]
)
def test_logits_are_bit_identical_however_they_are_reached(kind, window, tmp_path):
    graph = graph_of(
        random_llama(tmp_path / "m.gguf", kind, **{"attention.sliding_window": window})
    )
    scripts = related_scripts(random.Random(5), 10, 330)
    alone = {tuple(script): cpu_outputs(graph, script, 1, threads=1) for script in scripts}
    seen = Counter()
    for threads, step_tokens, room in ((1, 128, 9), (2, 19, 1.2), (5, 64, 1)):
        least = sum(g.most_pages(330, step_tokens) * g.page_bytes for g in graph.cache_groups)
        capacity = Capacity(step_tokens, 16, 8, 330, int(least * room), 9 * least)
        backend = cpu_backend(graph, capacity, threads)
        for sequence in traffic(
            engine_on(backend, Scheduler.for_graph(graph, capacity)),
            random.Random(threads),
            scripts,
            budgets=[least // 2, least, 9 * least] * (threads == 2),
        ):
            seen += sequence.events()
            for length, row in sequence.outputs.items():
                assert np.array_equal(row, alone[tuple(sequence.script)][length - 1])
        backend.close()
    assert seen["hits"] and (seen["preemptions"] or window)
    assert seen["accepted"] and seen["rejected"]


def test_a_stream_gets_a_token_in_every_step_while_a_long_prompt_is_read():
    engine, stream, prompt = toy_engine(), Follower([1] * 900, 1), Follower([2] * 2000, 2000)
    engine.scheduler.add(stream)
    engine.scheduler.add(prompt)
    engine.scheduler.admit()
    for steps in range(1, 900):
        plan = engine.scheduler.plan(prefill_budget=10)
        assert [len(chunk.tokens) for chunk in plan.step.chunks] == [1, 10]
        engine.scheduler.commit(plan)
        stream.tokens.append(1)
        if not prompt.backlog:
            assert steps == 200
            return
    raise AssertionError("the prompt was never finished")


def test_short_prompts_are_paced_only_beside_a_stream_that_is_under_way():
    for steps, read in ((1, 40), (2, 10)):
        engine = toy_engine()
        engine.scheduler.add(Follower([1] * 99, 5))
        for _ in range(steps):
            engine.step()
        engine.scheduler.add(Follower([2] * 40, 40))
        engine.scheduler.admit()
        assert len(engine.scheduler.plan(prefill_budget=10).step.chunks[1].tokens) == read


@pytest.mark.parametrize(("count", "is_burst"), [(5, True), (30, False)])
def test_a_burst_of_short_prompts_is_prefilled_before_any_reply_streams(count, is_burst):
    engine = toy_engine()
    length = engine.scheduler._capacity.step_tokens // 2
    sequences = [Follower([n] * (length + 9), length) for n in range(count)]
    for sequence in sequences:
        engine.scheduler.add(sequence)
    for _ in range(3):
        engine.step()
    assert all(len(s.tokens) > length for s in sequences) == is_burst
    assert (len(sequences[0].tokens) == length + 2) == is_burst


def test_more_streams_leave_a_longer_prefill_budget():
    budget = PrefillBudget()
    budget.record(Plan(None, [], 1.0), 0.03)
    budget.record(Plan(None, [], 100.0, has_prefill=True), 1.0)
    budget.record(Plan(None, [], 100.0, has_decode=False, has_prefill=True), 0.1)
    assert budget.tokens(1) == pytest.approx(11.9) and budget.tokens(12) == pytest.approx(39.6)


def test_prompts_that_arrive_together_compute_their_shared_start_once():
    engine = toy_engine()
    sequences = [Follower([7] * 160 + [n] * 5, 165) for n in range(4)]
    for sequence in sequences:
        engine.scheduler.add(sequence)
    while engine.has_work:
        engine.step()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 160, 160, 160]


def test_samples_of_one_prompt_share_its_pages():
    engine = toy_engine()
    for n in range(4):
        engine.scheduler.add(Follower([7] * 161 + [n] * 9, 161))
    for _ in range(6):
        engine.step()
    assert len(engine.scheduler.running) == 4
    assert engine.scheduler.cache.pool.held_bytes == (10 + 4) * FULL.page_bytes


def test_callers_neither_wait_for_each_other_nor_leave_anything_behind():
    capacity = Capacity(64, 9, 4, 120, 20 * FULL.page_bytes)
    engine = Engine(
        ToyBackend([FULL]), Scheduler(cache := KVCacheManager([FULL], capacity), capacity, 0.01)
    )
    sequences = [Follower([7] * 40, 40, scope=CacheScope(str(n))) for n in range(300)]
    for sequence in sequences:
        engine.scheduler.add(sequence)
    engine.scheduler.admit()
    assert len(engine.scheduler.running) == 4
    while engine.has_work:
        engine.step()
    assert not any(sequence.cached_tokens for sequence in sequences) and len(cache.roots) <= 20
