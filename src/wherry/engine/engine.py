"""The loop: plan a step, run it, commit it, and hand each sequence its output."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile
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
from wherry.graph.effort import EffortModel
from wherry.graph.graph import Graph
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
        effort: EffortModel | None = None,
    ) -> None:
        self.scheduler, self.archive = scheduler, archive
        self.prompt_tokens = self.output_tokens = 0
        self._backend, self._effort = backend, effort or EffortModel(())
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
        return cls(backend, scheduler, drafter, archive, EffortModel(graph.ops))

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self) -> None:
        scheduler, admitted = self.scheduler, time.monotonic_ns()
        plan = self._plan()
        started = time.monotonic_ns()
        for sequence in plan.sequences:
            sequence.started_ns = sequence.started_ns or admitted
        if any(sequence.times_kernels for sequence in plan.sequences):
            plan = plan._replace(step=replace(plan.step, kernels={}))
        costs = [
            len(c.tokens) * scheduler.token_cost(s)
            for s, c in zip(plan.sequences, plan.step.chunks, strict=True)
        ]
        self._backend.submit(plan.step)
        if not plan.guesses:
            scheduler.commit(plan)
        if self._asynchronous:
            self._announce()
            self._foreseen = None if plan.guesses else scheduler.foresee()
            if self._foreseen:
                self._asynchronous.foresee(self._foreseen.step)
        rows = self._backend.collect()
        self._account(plan, costs, started - admitted, time.monotonic_ns() - started)
        self._deliver(plan, rows)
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

    def _account(self, plan: Plan, costs: list[float], planning: int, duration: int) -> None:
        scheduler, step = self.scheduler, plan.step
        effort = self._effort.of(step.chunks)
        preempted = takewhile(lambda sequence: sequence.started_ns, scheduler.waiting)
        for sequence in (*scheduler.running, *preempted):
            if sequence.started_ns:
                sequence.spending_now.others += duration
                sequence.spending_now.planning += planning
        for sequence, chunk, cost in zip(plan.sequences, step.chunks, costs, strict=True):
            spent, own = (
                sequence.spending_now,
                int(duration * self._speculator.share_of(cost, plan)),
            )
            spent.model += own
            spent.others -= own
            spent.step_time += duration
            spent.step_bytes += effort.bytes
            spent.step_operations += effort.operations
            spent.batch_sizes[len(costs)] += 1
            if not sequence.first_output_ns:
                spent.tokens += len(chunk.tokens)
                self.prompt_tokens += len(chunk.tokens)
            for name, use in (
                step.kernels.items() if step.kernels and sequence.times_kernels else ()
            ):
                spent.kernels[name].add(use)

    def _deliver(self, plan: Plan, rows: Outputs) -> None:
        changes = {}
        for sequence, chunk in zip(plan.sequences, plan.step.chunks, strict=True):
            own, rows = rows[: chunk.outputs], rows[chunk.outputs :]
            if chunk.outputs and sequence.is_running:
                accept = partial(sequence.accept, own, plan.guesses.get(sequence, []))
                started, length = time.monotonic_ns(), len(sequence.tokens)
                sequence.first_output_ns = sequence.first_output_ns or started
                changes[sequence] = _guarded(sequence, accept)
                sequence.spending_now.sampling += time.monotonic_ns() - started
                self.output_tokens += len(sequence.tokens) - length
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
