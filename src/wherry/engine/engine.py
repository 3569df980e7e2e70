"""The loop: plan a step, run it, commit it, and hand each sequence its output."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from wherry.engine.cache import Cache
from wherry.engine.pacer import Pacer
from wherry.engine.scheduler import Plan, Scheduler
from wherry.engine.sequence import Sequence
from wherry.errors import WherryError
from wherry.graph.ops import Graph
from wherry.step import AsynchronousBackend, Backend, Limits, Outputs

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Engine:
    """Runs steps on the calling thread."""

    def __init__(self, backend: Backend, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._backend = backend
        self._pacer = Pacer()
        self._asynchronous = backend if isinstance(backend, AsynchronousBackend) else None
        self._foreseen: Plan | None = None

    @classmethod
    def for_graph(cls, backend: Backend, graph: Graph, limits: Limits) -> "Engine":
        cache = Cache(graph.cache_groups, limits)
        return cls(backend, Scheduler(cache, limits, graph.attention_cost))

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self) -> None:
        started, scheduler = time.monotonic_ns(), self.scheduler
        plan, self._foreseen = self._foreseen, None
        if not (plan and scheduler.confirm(plan)):
            plan = scheduler.plan(self._pacer.prompt_budget)
        for sequence in plan.sequences:
            sequence.started_ns = sequence.started_ns or started
        self._backend.submit(plan.step)
        scheduler.commit(plan)
        if self._asynchronous:
            self._announce()
            if foreseen := scheduler.foresee():
                self._asynchronous.foresee(foreseen.step)
            self._foreseen = foreseen
        self._deliver(plan, self._backend.collect())
        if not self._asynchronous:
            self._announce()
        self._pacer.record(plan, (time.monotonic_ns() - started) / 1e9)

    def _deliver(self, plan: Plan, rows: Outputs) -> None:
        for sequence, chunk in zip(plan.sequences, plan.step.chunks, strict=True):
            own, rows = rows[: chunk.outputs], rows[chunk.outputs :]
            if chunk.outputs and sequence.is_running:
                tokens = _guarded(sequence, partial(sequence.accept, own))
                if tokens is None:
                    self.scheduler.remove(sequence)
                elif tokens is not sequence.tokens:
                    self.scheduler.restart(sequence, tokens)

    def _announce(self) -> None:
        for sequence in list(self.scheduler.running):
            if not _guarded(sequence, sequence.announce):
                self.scheduler.remove(sequence)


def _guarded(sequence: Sequence, action: Callable[[], T]) -> T | None:
    """One request's fault must not reach its neighbours."""
    try:
        return action()
    except Exception as error:
        _log.error("a request failed", exc_info=not isinstance(error, WherryError))
        sequence.fail(error)
        return None
