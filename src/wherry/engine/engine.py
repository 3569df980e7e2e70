"""The loop: plan a step, run it, commit it, and hand each sequence its output."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from wherry.engine.cache import Cache
from wherry.engine.pacer import Pacer
from wherry.engine.scheduler import Plan, Scheduler
from wherry.engine.sequence import Sequence
from wherry.errors import WherryError
from wherry.graph.ops import Graph
from wherry.step import Backend, Floats, Limits

_log = logging.getLogger(__name__)


class Engine:
    """Runs steps on the calling thread."""

    def __init__(self, backend: Backend, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._backend = backend
        self._pacer = Pacer()

    @classmethod
    def for_graph(cls, backend: Backend, graph: Graph, limits: Limits) -> "Engine":
        cache = Cache(graph.cache_groups, limits)
        return cls(backend, Scheduler(cache, limits, graph.attention_cost))

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self) -> None:
        started = time.monotonic_ns()
        plan = self.scheduler.plan(self._pacer.prompt_budget)
        for sequence in plan.sequences:
            sequence.started_ns = sequence.started_ns or started
        self._backend.submit(plan.step)
        rows = self._backend.collect()
        self.scheduler.commit(plan)
        self._deliver(plan, rows)
        self._pacer.record(plan, (time.monotonic_ns() - started) / 1e9)

    def _deliver(self, plan: Plan, rows: Floats) -> None:
        for sequence, chunk in zip(plan.sequences, plan.step.chunks, strict=True):
            if not chunk.outputs:
                continue
            own, rows = rows[: chunk.outputs], rows[chunk.outputs :]
            try:
                tokens = sequence.accept(own)
            except Exception as error:  # One request's fault must not reach its neighbours.
                _log.error("a request failed", exc_info=not isinstance(error, WherryError))
                tokens = None
                sequence.fail(error)
            if tokens is None:
                self.scheduler.remove(sequence)
            elif tokens is not sequence.tokens:
                self.scheduler.restart(sequence, tokens)


class EngineThread:
    """Keeps an engine stepping. Its methods may be called from any thread."""

    def __init__(self, make_engine: Callable[[], Engine]) -> None:
        self._make_engine = make_engine
        self._engine = make_engine()
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="wherry-engine", daemon=True)
        self._thread.start()

    def add(self, sequences: list[Sequence]) -> None:
        self._orders.put(partial(self._add, sequences))

    def cancel(self, sequences: list[Sequence]) -> None:
        """Takes effect before the next step. The sequences hear no more."""
        self._orders.put(partial(self._remove, sequences))

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._engine.scheduler.add(sequence)

    def _remove(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._engine.scheduler.remove(sequence)

    def _run(self) -> None:
        while self._obey_orders():
            try:
                self._engine.step()
            except Exception as error:
                _log.exception("a step failed")
                # Pages may be half written, so nothing that is cached can be trusted.
                self._fail_all(error)
                self._engine = self._make_engine()
        self._fail_all(WherryError("the model was closed before it could finish"))

    def _obey_orders(self) -> bool:
        """Returns once there is a step to run, or with False once closed."""
        while not (self._orders.empty() and self._engine.has_work):
            if (order := self._orders.get()) is None:
                return False
            order()
        return True

    def _fail_all(self, error: Exception) -> None:
        for sequence in (*self._engine.scheduler.running, *self._engine.scheduler.waiting):
            sequence.fail(error)
