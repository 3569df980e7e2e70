"""A prompt's own scores, under any traffic, beside the toy back end's oracle."""

import random

import numpy as np
import pytest

from wherry.engine.cache.manager import KVCacheManager
from wherry.engine.prompt_scores import PromptScores
from wherry.engine.scheduler import Scheduler
from wherry.protocol.messages import CacheScope
from wherry.protocol.step import Capacity, cache_bytes_for

from support.toys import FULL, RECURRENT, SLIDING, AsynchronousToy, ToyBackend, summary
from support.traffic import Follower, audit, engine_on, related_scripts

OUTPUTS = 12


def logits_of(sums):
    return np.random.default_rng([abs(int(n)) for n in sums]).normal(size=200).astype(np.float32)


def engine_of(groups, cache_bytes, kind=ToyBackend):
    class Scoring(kind):
        def collect(self):
            assert len(self.rows) <= OUTPUTS
            return np.array(list(map(logits_of, self.rows)))

    capacity = Capacity(48, OUTPUTS, 6, 400, cache_bytes)
    return engine_on(Scoring(groups), Scheduler(KVCacheManager(groups, capacity), capacity, 0.0))


def scoring(script, start, alternatives, scope=None):
    sequence = Follower(script, start, 3, scope)
    sequence.prompt_scores = PromptScores(script[:start], alternatives)
    return sequence


def check(sequence, groups, start, alternatives):
    scores, script = sequence.prompt_scores, sequence.script
    assert scores.is_whole and len(script) in sequence.outputs
    for n in range(1, start):
        logits = logits_of([summary(group.kind, script[:n]) for group in groups]).astype(float)
        logprobs = logits - np.log(np.exp(logits).sum())
        assert abs(scores[n].chosen - logprobs[script[n]]) < 1e-5
        found = [token for token, _ in scores[n].alternatives]
        assert found == np.argsort(-logits)[:alternatives].tolist()


@pytest.mark.parametrize("groups", [[FULL], [FULL, SLIDING], [FULL, RECURRENT]])
@pytest.mark.parametrize("seed", range(6))
def test_scores_are_whole_and_right_through_hits_pauses_and_preemption(groups, seed):
    chance, coming = random.Random(seed), {}
    size = cache_bytes_for(groups, 130, 48) * chance.choice([1, 2, 20])
    engine = engine_of(groups, size, (ToyBackend, AsynchronousToy)[seed % 2])
    for script in related_scripts(chance, 14, 120):
        start, scope = (
            chance.randint(max(1, len(script) - 9), len(script)),
            CacheScope("", seed > 2),
        )
        count = chance.choice([None, 0, 1, 3])
        if count is None:
            coming[Follower(script, start, 3, scope)] = None
        else:
            coming[scoring(script, start, count, scope)] = start, count
    waiting, scheduler = list(coming), engine.scheduler
    while waiting or engine.has_work:
        if waiting and chance.random() < 0.4:
            scheduler.add(waiting.pop())
        if scheduler.running and chance.random() < 0.05:
            scheduler.pause(paused := chance.choice(scheduler.running))
            scheduler.resume(paused)
        engine.step()
        audit(scheduler)
    for sequence, asked in coming.items():
        if asked:
            check(sequence, groups, *asked)


@pytest.mark.parametrize("groups", [[FULL], [FULL, SLIDING], [FULL, RECURRENT]])
def test_choices_that_arrive_together_compute_their_question_once(groups):
    engine, question = engine_of(groups, 10**6), list(range(165))
    choices = [scoring([*question, n, n], 167, 1, CacheScope("", True)) for n in range(4)]
    for choice in choices:
        choice.checkpoints = {167 - 16}
        engine.scheduler.add(choice)
    while engine.has_work:
        engine.step()
    assert engine.prompt_tokens <= 167 + 3 * (23 if RECURRENT in groups else 8)
    for choice in choices:
        check(choice, groups, 167, 1)
