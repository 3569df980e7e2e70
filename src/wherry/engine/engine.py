"""The loop: plan a step, run it, commit it, and hand each sequence its output."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from wherry.engine.cache.disk import DiskPrefixCache, PageFileStore
from wherry.engine.elastic_cache import ElasticCache
from wherry.engine.prefill_budget import PrefillBudget
from wherry.engine.sampler import draw_together
from wherry.engine.scheduler import Plan, Scheduler
from wherry.engine.sequence import Sequence
from wherry.engine.spec.ngram import NgramProposer
from wherry.engine.spec.proposer import Proposer, StepObserver
from wherry.engine.spec.speculator import Speculator
from wherry.errors import WherryError
from wherry.graph.cost import CostModel
from wherry.protocol.cache_budget import CacheGrant
from wherry.protocol.phases import Clock
from wherry.protocol.sequence_input import SequenceInput
from wherry.protocol.step import AsynchronousBackend, Backend, Outputs, TopLogits

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Engine:
    """Runs steps on the calling thread."""

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        *,
        proposers: Iterable[Proposer] = (),
        page_files: PageFileStore | None = None,
        cost_model: CostModel | None = None,
        clock: Clock = time.perf_counter_ns,
    ) -> None:
        """`proposers` are asked after the n-gram lookup, which every engine has."""
        self.scheduler = scheduler
        self.disk_cache = (
            DiskPrefixCache(page_files, backend, scheduler.cache) if page_files else None
        )
        self.elastic_cache = ElasticCache(scheduler, backend)
        self.prompt_tokens = self.output_tokens = 0
        self._backend, self._cost_model, self._clock = backend, cost_model or CostModel(()), clock
        self._prefill_budget = PrefillBudget()
        self._proposers = [NgramProposer(), *proposers]
        self._observers = [each for each in self._proposers if isinstance(each, StepObserver)]
        self._speculator = Speculator(scheduler, self._proposers)
        self._asynchronous = backend if isinstance(backend, AsynchronousBackend) else None
        self._prepared: Plan | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def resize_cache(self, grant: CacheGrant) -> None:
        if grant.cache_bytes != self.scheduler.cache.pool.budget:
            self._prepared = None
        self.elastic_cache.resize(grant)

    def discard_pages(self) -> None:
        """Gives the cache's memory back, after which this engine is of no use."""
        # A device that has failed a step may fail at this too.
        with suppress(Exception):
            self._backend.edit(self.scheduler.cache.pool.discard_all())
            for proposer in self._proposers:
                proposer.discard_pages()

    def step(self) -> bool:
        """Returns False if nothing can run until the cache grows, or a picture is ready."""
        scheduler, admitted = self.scheduler, self._clock()
        plan = self._plan()
        if not plan.sequences:
            self._backend.edit(plan.step.edits)
            return not (scheduler.blocked or scheduler.awaits_pictures)
        started = self._clock()
        for sequence in plan.sequences:
            sequence.started_ns = sequence.started_ns or admitted
        if any(sequence.times_kernels for sequence in plan.sequences):
            plan = plan._replace(step=replace(plan.step, kernels={}))
        costs = [
            len(c.tokens) * scheduler.token_cost(s)
            for s, c in zip(plan.sequences, plan.step.chunks, strict=True)
        ]
        self._backend.submit(plan.step)
        if not plan.drafts:
            scheduler.commit(plan)
        if self._asynchronous:
            self._emit()
            self._prepared = None if plan.drafts else scheduler.prepare_next()
            if self._prepared:
                self._asynchronous.prepare_next(self._prepared.step)
        rows = self._backend.collect()
        for observer in self._observers:
            observer.observe(plan.sequences, plan.step.chunks)
        self._account(plan, costs, started - admitted, self._clock() - started)
        self._deliver(plan, rows)
        if not self._asynchronous:
            self._emit()
        seconds = (self._clock() - started) / 1e9
        self._prefill_budget.record(plan, seconds)
        self._speculator.record(plan, seconds)
        if self.disk_cache:
            self.disk_cache.save(may_wait=False)
        return True

    def _plan(self) -> Plan:
        scheduler, prepared, self._prepared = self.scheduler, self._prepared, None
        # Before any admission, since a sequence that has been restarted has other pages.
        is_undisturbed = prepared and prepared.sequences == scheduler.running
        self._admit()
        drafts = self._speculator.drafts()
        if prepared and is_undisturbed and not drafts and scheduler.confirm(prepared):
            return prepared
        streams = sum(scheduler.token_cost(s) for s in scheduler.running if s.is_decoding)
        return scheduler.plan(self._prefill_budget.tokens(streams), drafts)

    def _admit(self) -> None:
        scheduler, restore = self.scheduler, self.disk_cache.restore if self.disk_cache else None
        scheduler.admit(restore)
        while scheduler.blocked:
            sequence, _ = scheduler.blocked
            if scheduler.cache.most_bytes(sequence) <= self.elastic_cache.most_bytes:
                return
            self._go_on(sequence, _guarded(sequence, sequence.outgrow))
            scheduler.admit(restore)

    def _account(self, plan: Plan, costs: list[float], planning: int, duration: int) -> None:
        scheduler, step = self.scheduler, plan.step
        step_cost = self._cost_model.of(step.chunks)
        for sequence in (*scheduler.running, *scheduler.waiting.preempted):
            if sequence.started_ns:
                sequence.current_stats.others += duration
                sequence.current_stats.planning += planning
        for sequence, chunk, cost in zip(plan.sequences, step.chunks, costs, strict=True):
            spent, own = (
                sequence.current_stats,
                int(duration * self._speculator.share_of(cost, plan)),
            )
            spent.model += own
            spent.others -= own
            spent.step_time += duration
            spent.step_bytes += step_cost.bytes
            spent.step_operations += step_cost.operations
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
        if isinstance(rows, list):
            self._draw(plan, rows)
        for sequence, chunk in zip(plan.sequences, plan.step.chunks, strict=True):
            own, rows = rows[: chunk.outputs], rows[chunk.outputs :]
            if (scores := sequence.open_scores) and sequence.is_running:
                started = self._clock()
                scored = scores.outputs_for(chunk.start, chunk.start + len(chunk.tokens))
                if not _guarded(sequence, partial(sequence.score, own[:scored])):
                    self.scheduler.remove(sequence)
                own = own[scored:]
                sequence.current_stats.sampling += self._clock() - started
            if len(own) and sequence.is_running:
                accept = partial(sequence.accept, own, plan.drafts.get(sequence, []))
                started, length = self._clock(), len(sequence.tokens)
                sequence.first_output_ns = sequence.first_output_ns or started
                changes[sequence] = _guarded(sequence, accept)
                sequence.current_stats.sampling += self._clock() - started
                self.output_tokens += len(sequence.tokens) - length
        if plan.drafts:
            self.scheduler.commit(plan)
        for sequence, input in changes.items():
            self._go_on(sequence, input)

    def _draw(self, plan: Plan, rows: list[TopLogits]) -> None:
        started, draws, first = self._clock(), {}, 0
        for sequence, chunk in zip(plan.sequences, plan.step.chunks, strict=True):
            if chunk.outputs and sequence.is_running and (draw := sequence.draw_from(rows[first])):
                draws[sequence] = draw
            first += chunk.outputs
        tokens, spent = draw_together(list(draws.values())), self._clock() - started
        for sequence, token in zip(draws, tokens, strict=True):
            sequence.drawn = token
            sequence.current_stats.sampling += spent // len(draws)

    def _go_on(self, sequence: Sequence, input: SequenceInput | None) -> None:
        if input is None:
            self.scheduler.remove(sequence)
        elif input is not sequence.input:
            self.scheduler.restart(sequence, input)

    def _emit(self) -> None:
        for sequence in list(self.scheduler.running):
            if not _guarded(sequence, sequence.emit):
                self.scheduler.remove(sequence)


def _guarded(sequence: Sequence, action: Callable[[], T]) -> T | None:
    """One request's fault must not reach its neighbours."""
    try:
        return action()
    except Exception as error:
        _log.error("a request failed", exc_info=not isinstance(error, WherryError))
        sequence.fail(error)
        return None
