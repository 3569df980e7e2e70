"""Self-tuning. Its trials really run, but their times are made up, so that no test is timed."""

import os
from collections import namedtuple
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from gguf import GGMLQuantizationType as Kind

from wherry.backends.cpu import trials, tuning
from wherry.backends.cpu.backend import CpuBackend
from wherry.backends.cpu.jit import Compiler
from wherry.backends.cpu.kernels.matmul.job import NEVER, Tuning
from wherry.backends.cpu.kernels.matmul.units import UNITS, MatrixUnit
from wherry.backends.cpu.processor import chosen_isa
from wherry.backends.cpu.thread_pool import ThreadPool
from wherry.backends.cpu.tuning import Choices
from wherry.graph.stages import Stage
from wherry.system import cores
from wherry.system.cores import OtherWork
from wherry.weights.formats import Q4_K

from support.amx import emulated_amx
from support.ggufs import random_llama
from support.graphs import experts_graph
from support.stepping import all_outputs, engine_config, graph_of, roomy_capacity

TOKENS = list(range(40))


@pytest.fixture
def world(monkeypatch):
    """A machine where a trial takes `cost(...)` seconds, and others `busy` of the cores."""
    world = SimpleNamespace(now=0.0, busy=0.0, cost=lambda *_: 1e-3)
    run = trials.Trials.seconds

    def seconds(self, matmul, threads, tokens):
        run(self, matmul, threads, tokens)
        world.now += (cost := world.cost(matmul, threads, tokens))
        return cost

    monkeypatch.setattr(trials.Trials, "seconds", seconds)
    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=lambda: world.now))
    monkeypatch.setattr(OtherWork, "share", lambda _: world.busy)
    monkeypatch.setattr(tuning, "_LEAST_BYTES", 1)
    monkeypatch.setattr(trials, "_BYTES", 1)
    return world


@pytest.fixture
def tune(tmp_path):
    dense = graph_of(random_llama(tmp_path / "m.gguf", Kind.Q8_0, 96))

    def tune(isa=None, graph=dense):
        pool = ThreadPool(Compiler(isa or chosen_isa(), engine_config().cache_folder), [2, 1, 5])
        stages = [Stage("cpu", graph.ops)]
        with closing(CpuBackend(graph, roomy_capacity(graph), pool, stages)) as backend:
            before = all_outputs(backend, graph, TOKENS)
            backend.tune(tmp_path / "cache")
            for size in (1, 40):
                assert np.array_equal(all_outputs(backend, graph, TOKENS, size), before)
            return backend.choices

    return tune


def likes(wanted):
    def cost(matmul, threads, tokens):
        own = zip((threads, *matmul), (wanted.threads(tokens), *wanted.matmul), strict=True)
        return 1e-3 * 1.1 ** sum(a != b for a, b in own)

    return cost


def test_the_fastest_choices_are_found_and_kept(world, tune):
    best = Choices(1, 5, Tuning(1, 0, 1, 24 << 10))
    world.cost = likes(best)
    assert tune() == best
    world.cost, spent = likes(Choices(2, 2)), world.now
    assert tune() == best and world.now == spent


def test_experts_are_tuned_with_their_own_kernel(world, tune):
    world.cost = likes(best := Choices(5, 1, Tuning(pairs_panels=1)))
    assert tune(graph=experts_graph(40, 3, Q4_K)) == best


def test_a_choice_that_wins_only_now_and_then_is_not_taken(world, tune):
    luck = cycle([0.5, 0.9, 0.9, 1.2, 1.2])
    world.cost = lambda matmul, *_: 1e-3 * (next(luck) if matmul.pairs_panels else 1)
    assert tune() == Choices(2, 2)


def test_choices_from_a_busy_machine_are_neither_used_nor_kept(world, tune):
    world.cost, world.busy = likes(Choices(1, 1)), 0.5
    assert tune() == Choices(2, 2) and world.now < 0.35
    world.cost, world.busy = likes(Choices(5, 5)), 0.0
    assert tune() == Choices(5, 5)


def test_a_slow_machine_is_held_up_for_a_second_at_most(world, tune):
    world.cost = lambda *_: 0.03
    assert tune() == Choices(2, 2) and 0.5 < world.now < 1


@pytest.mark.parametrize(("factor", "is_taken"), [(0.5, True), (1.2, False)])
def test_a_matrix_unit_is_taken_only_if_it_is_faster(world, tune, factor, is_taken, monkeypatch):
    world.cost = lambda matmul, *_: 1e-3 * (factor if matmul.unit_tokens < NEVER else 1)
    monkeypatch.setattr(tuning, "_ROUNDS", 3)
    assert (tune(emulated_amx(monkeypatch)).matmul.unit_tokens < NEVER) == is_taken


def test_a_matrix_unit_that_gives_other_bits_is_refused(world, tune, monkeypatch, caplog):
    class Idle(MatrixUnit):
        def multiply(self, *_):
            pass

    monkeypatch.setitem(UNITS, "i8mm", Idle)
    world.cost = lambda matmul, *_: 1e-3 * (0.5 if matmul.unit_tokens < NEVER else 1)
    isa = replace(chosen_isa(), name="idle unit", matrix_unit="i8mm")
    assert tune(isa).matmul.unit_tokens == NEVER and "other results for Q8_0" in caplog.text


@pytest.mark.parametrize(
    ("busy", "process", "thread", "share"),
    [(2, 2, 1, 0), (3, 2, 1, 0.25), (4, 4, 0.6, 0.4)],
    ids=["idle", "another program", "another thread"],
)
def test_other_work_is_told_from_ours(busy, process, thread, share, monkeypatch):
    """Four cores are watched for a second."""
    times, now = namedtuple("times", "user idle"), 0
    clocks = {"perf_counter": 1, "process_time": process, "thread_time": thread}
    time = SimpleNamespace(**{name: lambda rate=rate: now * rate for name, rate in clocks.items()})
    monkeypatch.setattr(cores, "time", time)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(
        psutil, "cpu_times", lambda percpu: [times(now * busy / 4, now * (1 - busy / 4))] * 4
    )
    other_work, now = OtherWork(), 1
    assert other_work.share() == pytest.approx(share)
