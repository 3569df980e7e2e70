"""Toy engines under one budget, on a machine whose free memory keeps changing."""

import random
from collections import Counter

import pytest

from wherry.backends.devices import CPU
from wherry.backends.estimate import Cost
from wherry.backends.placement import Placement
from wherry.engine.cache.manager import KVCacheManager
from wherry.engine.scheduler import Scheduler
from wherry.errors import NoRoomError
from wherry.hosting.budget import Account, Budget
from wherry.protocol.cache_budget import CacheReport, TowerClaim
from wherry.protocol.step import Capacity, cache_bytes_for
from wherry.system import machine

from support.toys import FULL, RECURRENT, SLIDING, ToyBackend, summary
from support.traffic import Follower, audit, engine_on, related_scripts

WEIGHTS = 1000


class Model:
    """Its grants reach it late, as they do through a pipe."""

    def __init__(self, groups, budget):
        self.groups, self.budget, self.grants = groups, budget, []
        self.tower = None
        capacity = Capacity(32, 9, 4, 2000, cache_bytes_for(groups, 64, 32), 10**6)
        scheduler = Scheduler(KVCacheManager(groups, capacity), capacity, 0.0)
        self.engine, self.pool = engine_on(ToyBackend(groups), scheduler), scheduler.cache.pool
        placement = Placement((CPU,), capacity, {CPU: Cost(WEIGHTS, 0, 1.0)})
        self.account = Account(placement, None, self.taken)

    def open(self):
        self.budget.open(self.account)
        self.budget.activate(self.account, self.account.placement, self.grants.append)

    def taken(self):
        tower = self.tower.size if self.tower and self.tower.is_loaded else 0
        return WEIGHTS + self.pool.committed_bytes + tower

    def turn(self):
        while self.grants:
            self.engine.resize_cache(self.grants.pop(0))
        if self.engine.has_work:
            self.engine.step()
        audit(self.engine.scheduler)
        cache = self.engine.elastic_cache
        rank = cache.first.group.rank if cache.first else (0, 0)
        self.budget.hear(self.account, CacheReport(cache.claim(), rank, {}, self.tower))


class Machine:
    def __init__(self, monkeypatch, total, *kinds, evict_idle=lambda: None):
        self.total, self.elsewhere, self.models = total, 0, []
        monkeypatch.setattr(machine, "total_memory", lambda: total)
        monkeypatch.setattr(machine, "available_memory", lambda: max(0, self.free))
        monkeypatch.setattr("wherry.hosting.budget._FRESH_SECONDS", -1)
        budget = Budget(evict_idle)
        for groups in kinds:
            self.models.append(Model(groups, budget))
            self.models[-1].open()
        self.settle()

    @property
    def free(self):
        return self.total - self.elsewhere - sum(model.taken() for model in self.models)

    def settle(self):
        for _ in range(3000):
            for model in self.models:
                model.turn()
            if not any(model.grants or model.engine.has_work for model in self.models):
                return
        raise AssertionError("the work never ended")

    def ask(self, model, script, start=None):
        self.models[model].engine.scheduler.add(sequence := Follower(script, start or len(script)))
        self.settle()
        return sequence


@pytest.mark.parametrize("seed", range(12))
def test_models_never_take_more_than_there_is_and_every_request_is_answered(seed, monkeypatch):
    chance, kinds = random.Random(seed), ([FULL], [FULL, SLIDING], [FULL, RECURRENT])
    host, asked = Machine(monkeypatch, chance.choice([9500, 12000]), *kinds), []
    coming = related_scripts(chance, 30, 400)
    while coming or any(model.engine.has_work for model in host.models):
        model = chance.choice(host.models)
        if coming and chance.random() < 0.1:
            script = coming.pop()
            asked.append((model, Follower(script, max(1, len(script) - chance.randint(0, 60)))))
            model.engine.scheduler.add(asked[-1][1])
        model.turn()
        assert host.free >= 0
    for model, sequence in asked:
        assert len(sequence.script) in sequence.outputs
        for length, row in sequence.outputs.items():
            assert list(row) == [summary(g.kind, sequence.script[:length]) for g in model.groups]
    assert sum((sequence.events() for _, sequence in asked), Counter())["hits"]


def test_a_grant_that_comes_after_its_request_has_ended_is_kept(monkeypatch):
    host = Machine(monkeypatch, 32_000, [FULL])
    (model,), least = host.models, host.models[0].pool.budget
    model.engine.scheduler.add(Follower([1] * 60, 60))
    late = []
    while model.engine.has_work:
        model.turn()
        late += model.grants
        model.grants.clear()
    model.grants += late
    host.settle()
    assert model.pool.budget >= 2 * least


def test_cached_pages_stay_while_there_is_room_and_then_go_back_to_the_system(monkeypatch):
    host = Machine(monkeypatch, 32_000, [FULL])
    for token in range(9):
        host.ask(0, [token] * 400)
    assert host.ask(0, [0] * 400).cached_tokens == 399
    host.elsewhere = host.free + 10_000
    host.settle()
    assert 2000 <= host.free < 3000
    assert [host.ask(0, [token] * 400).cached_tokens for token in (0, 1)] == [399, 0]
    assert host.free > 0


def test_one_models_request_takes_the_cached_pages_of_another(monkeypatch):
    host = Machine(monkeypatch, 14_000, [FULL], [FULL])
    host.ask(0, [1] * 1600)
    assert host.models[0].pool.committed_bytes == 10_000
    assert host.ask(1, [2] * 1600).outputs and host.models[0].pool.committed_bytes < 2000


def test_a_prompt_that_memory_no_longer_holds_is_refused_and_holds_up_no_other(monkeypatch):
    host, errors = Machine(monkeypatch, 14_000, [FULL]), []
    host.elsewhere = 9000
    host.settle()
    host.models[0].engine.scheduler.add(long := Follower([1] * 1600, 1600))
    long.fail = errors.append
    assert host.ask(0, [2] * 50).outputs
    assert isinstance(*errors, NoRoomError) and "1600 tokens" in str(*errors)


@pytest.mark.parametrize("owner", [0, 1])
def test_cached_pages_make_room_before_a_tower_is_loaded(owner, monkeypatch):
    host = Machine(monkeypatch, 14_000, [FULL], [FULL])
    host.ask(0, [1] * 1600)
    seeing, size = host.models[owner], 6000
    assert host.free < size
    seeing.tower = TowerClaim(7, CPU, size)
    seeing.turn()
    assert not seeing.account.grant.tower
    host.settle()
    assert seeing.account.grant.tower.spare_bytes >= size and host.free >= size
    seeing.tower = TowerClaim(7, CPU, size, is_loaded=True)
    for token in range(2, 8):
        assert host.ask(token % 2, [token] * 600).outputs and host.free > 0
    seeing.tower = None
    host.settle()
    assert host.ask(1, [9] * 1600).outputs


def test_a_tower_that_could_never_fit_costs_no_page_and_no_model(monkeypatch):
    host = Machine(monkeypatch, 14_000, [FULL], [FULL], evict_idle=pytest.fail)
    host.ask(0, [1] * 1600)
    host.models[1].tower = TowerClaim(0, CPU, 13_000)
    host.settle()
    assert 9000 < host.models[1].account.grant.tower.spare_bytes < 12_000
    assert host.ask(0, [1] * 1600).cached_tokens == 1599
