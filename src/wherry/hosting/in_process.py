"""Hosts one model in the caller's own process."""

import asyncio
import threading
import time
from collections.abc import Callable
from pathlib import Path

from wherry.backends.drivers import discover
from wherry.backends.placement import LoadOptions, place
from wherry.errors import WherryError
from wherry.hosting.budget import POLL_SECONDS, Account, Budget
from wherry.hosting.host import LeaseInfo, LeaseRequest
from wherry.hosting.load_options import option_warnings
from wherry.protocol.cache_budget import CacheReport
from wherry.protocol.messages import Event, Job
from wherry.protocol.options import Options
from wherry.runner.job_handle import JobHandle
from wherry.runner.model_runner import ModelRunner
from wherry.runner.model_spec import ModelSpec
from wherry.runner.protocol import Load

CLOSED = "the model is closed; load it again"
_REMEDY = "give `load` its threads, or the others in a Modelfile"
# All of the process's models draw on it, each from its own threads.
_budget, _lock = Budget(), threading.RLock()


class InProcessHost:
    """This host serves any number of event loops, and any thread may release its leases."""

    def __init__(self, spec: ModelSpec, options: Options) -> None:
        """Loads the model, which blocks."""
        spec.require_runnable()
        config = spec.config.with_threads(options.num_thread)
        (found, hints), load_options = discover(config), LoadOptions.of(options, config)
        self._runner: ModelRunner | None = None
        with _lock:
            memory, *_ = _budget.offer(
                found, config.memory, (spec.estimate, load_options, spec.label)
            )
            placement = place(spec.estimate, memory, load_options, spec.label)
            self._account = Account(placement, config.memory, self._taken_bytes)
            _budget.open(self._account)
        try:
            while _budget.is_shrinking:
                time.sleep(POLL_SECONDS)
            runner = ModelRunner(Load(spec.files, config, memory, load_options), self._on_claim)
        except BaseException:
            with _lock:
                _budget.close(self._account)
            raise
        with _lock:
            self._runner = runner
            _budget.activate(self._account, runner.loaded.placement, runner.grant)
        self._options, self.notes = options, [*hints, *runner.loaded.notes]

    def lease(self, request: LeaseRequest, job: Job | None) -> "_Lease":
        if not (runner := self._runner):
            raise WherryError(CLOSED)
        with _lock:
            _budget.refresh()
        warnings = option_warnings(request.options, self._options, runner.loaded, _REMEDY)
        info = LeaseInfo(runner.loaded.placement.devices_in_use, warnings, None)
        return _Lease(runner, info, request.spec.job_adapter)

    async def close(self) -> None:
        await asyncio.to_thread(self.unload)

    def unload(self) -> None:
        """Blocks until the memory is free. Replies that are under way fail."""
        with _lock:
            runner, self._runner = self._runner, None
        if runner:
            runner.close()
            with _lock:
                _budget.close(self._account)

    def _on_claim(self, report: CacheReport) -> None:
        with _lock:
            if self._runner:
                _budget.hear(self._account, report)

    def _taken_bytes(self) -> int:
        return self._runner.private_bytes if self._runner else 0


class _Lease:
    def __init__(self, runner: ModelRunner, info: LeaseInfo, adapter: Path | None) -> None:
        self._runner: ModelRunner | None = runner
        self._info, self._adapter, self._handles = info, adapter, list[JobHandle]()

    async def granted(self) -> LeaseInfo:
        return self._info

    def submit(
        self, job: Job, sink: Callable[[Event], None], request_id: str, times_kernels: bool
    ) -> None:
        loop = asyncio.get_running_loop()

        def pass_on(event: Event) -> None:
            try:
                loop.call_soon_threadsafe(sink, event)
            except RuntimeError:  # The loop has closed, so nobody is waiting.
                self.release()

        assert self._runner
        try:
            handle = self._runner.submit(job, pass_on, request_id, times_kernels, self._adapter)
            self._handles.append(handle)
        except RuntimeError:  # Another thread has just closed the model.
            raise WherryError(CLOSED) from None

    def allow(self, deltas: int) -> None:
        for handle in self._handles:
            handle.allow(deltas)

    def release(self) -> None:
        # A stream that is kept must not keep a closed model's memory.
        handles, self._handles, self._runner = self._handles, [], None
        for handle in handles:
            handle.cancel()
