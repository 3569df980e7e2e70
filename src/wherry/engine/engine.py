"""The loop: plan a step, run it, commit it, and hand each sequence its output."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from wherry.engine.archive import Archive
from wherry.engine.cache import Cache
from wherry.engine.drafter import Drafter
from wherry.engine.pacer import Pacer
from wherry.engine.scheduler import Plan, Scheduler
from wherry.engine.sequence import Sequence
from wherry.engine.shelf import Shelf
from wherry.engine.speculation import Speculator
from wherry.errors import WherryError
from wherry.graph.ops import Graph
from wherry.step import AsynchronousBackend, Backend, Limits, Outputs

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Engine:
    """Runs steps on the calling thread."""

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        drafter: Drafter | None = None,
        archive: Archive | None = None,
    ) -> None:
        self.scheduler, self.archive = scheduler, archive
        self._backend = backend
        self._pacer, self._speculator = Pacer(), Speculator(scheduler, drafter)
        self._asynchronous = backend if isinstance(backend, AsynchronousBackend) else None
        self._foreseen: Plan | None = None

    @classmethod
    def for_graph(
        cls,
        backend: Backend,
        graph: Graph,
        limits: Limits,
        drafter: Drafter | None = None,
        shelving: tuple[Shelf, str] | None = None,
    ) -> "Engine":
        """`shelving` is where to keep pages on disk, and what tells this model's from others'."""
        cache = Cache(graph.cache_groups, limits)
        archive = Archive(*shelving, backend, cache) if shelving else None
        scheduler = Scheduler(cache, limits, graph.attention_cost, graph.long_after)
        return cls(backend, scheduler, drafter, archive)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self) -> None:
        scheduler, admitted = self.scheduler, time.monotonic_ns()
        plan = self._plan()
        started = time.monotonic_ns()
        for sequence in plan.sequences:
            sequence.started_ns = sequence.started_ns or admitted
        self._backend.submit(plan.step)
        if not plan.guesses:
            scheduler.commit(plan)
        if self._asynchronous:
            self._announce()
            self._foreseen = None if plan.guesses else scheduler.foresee()
            if self._foreseen:
                self._asynchronous.foresee(self._foreseen.step)
        self._deliver(plan, self._backend.collect())
        if not self._asynchronous:
            self._announce()
        seconds = (time.monotonic_ns() - started) / 1e9
        self._pacer.record(plan, seconds)
        self._speculator.record(plan, seconds)
        if self.archive:
            self.archive.save(may_wait=False)

    def _plan(self) -> Plan:
        scheduler, foreseen, self._foreseen = self.scheduler, self._foreseen, None
        # Before any admission, since a sequence that has been restarted has other pages.
        is_undisturbed = foreseen and foreseen.sequences == scheduler.running
        scheduler.admit(self.archive.restore if self.archive else None)
        guesses = self._speculator.guess()
        if foreseen and is_undisturbed and not guesses and scheduler.confirm(foreseen):
            return foreseen
        return scheduler.plan(self._pacer.prompt_budget, guesses)

    def _deliver(self, plan: Plan, rows: Outputs) -> None:
        changes = {}
        for sequence, chunk in zip(plan.sequences, plan.step.chunks, strict=True):
            own, rows = rows[: chunk.outputs], rows[chunk.outputs :]
            if chunk.outputs and sequence.is_running:
                accept = partial(sequence.accept, own, plan.guesses.get(sequence, []))
                changes[sequence] = _guarded(sequence, accept)
        if plan.guesses:
            self.scheduler.commit(plan)
        for sequence, tokens in changes.items():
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
