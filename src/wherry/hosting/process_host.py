"""Loads models as requests need them, within a budget of memory, and unloads them again.

Loads take turns, in the order of their arrival. A load that needs room waits only for the requests
that the model in its way is running. New requests for that model wait further back in the line, and
load it again if it has gone by then.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from functools import partial

from wherry.backends.devices import CPU, FreeMemory
from wherry.backends.drivers import discover
from wherry.backends.placement import LoadOptions, Placement
from wherry.config import HostingConfig
from wherry.errors import BusyError, WherryError
from wherry.hosting.budget import POLL_SECONDS, Account, Budget
from wherry.hosting.host import LeaseRequest, ModelStatus, OnLoaded
from wherry.hosting.load_options import unmet_options
from wherry.hosting.loaded_model import KeepAlive, LoadedModel, LocalLease
from wherry.hosting.lost_gpus import LostGpus
from wherry.hosting.runner_client import RunnerClient
from wherry.protocol.messages import Job
from wherry.protocol.options import Options
from wherry.protocol.phases import Phase
from wherry.runner.model_spec import ModelSpec
from wherry.runner.protocol import Load, Loaded
from wherry.store.names import ModelName
from wherry.store.stored import StoredModel
from wherry.units import format_size

_log = logging.getLogger(__name__)
# One request is often followed at once by another.
_QUIET_SECONDS = 10
_CLAIM_SECONDS = 0.05


class ProcessHost:
    """The host that gives each set of weights a runner process on this machine."""

    _on_loaded: OnLoaded

    def __init__(self, config: HostingConfig) -> None:
        self._config = config
        self._loaded_models: list[LoadedModel] = []
        self._budget, self._lost_gpus = Budget(self._evict_idle), LostGpus()
        self._turn_to_load = asyncio.Lock()
        self._spare: asyncio.Task[RunnerClient] | None = None
        self._quiet_timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    async def open(self, on_loaded: OnLoaded) -> None:
        self._on_loaded = on_loaded
        self._prepare()

    def lease(self, request: LeaseRequest, job: Job | None = None) -> LocalLease:
        model, (spec, options, keep_alive) = request.model, request
        self.require_place()
        self._budget.refresh()
        entry, key = self._loaded_model_for(model, spec, options), model.name.key
        self.unload(model.name, except_in=entry)
        hold = entry.keep_alives.setdefault(key, KeepAlive(model, options, self._config.keep_alive))
        hold.model, hold.options = model, options
        hold.seconds = hold.seconds if keep_alive is None else keep_alive
        hold.requests += 1
        hold.stop_timer()
        return LocalLease(entry, options, spec.job_adapter, partial(self._release, entry, hold))

    def require_place(self) -> None:
        if sum(entry.waiting for entry in self._loaded_models) >= self._config.max_queue:
            raise BusyError(
                f"the server is busy, with {self._config.max_queue} requests waiting; "
                "try again shortly, or raise WHERRY_MAX_QUEUE"
            )

    def loading(self) -> dict[str, int]:
        keep_alives = (
            t for r in self._loaded_models if not r.loaded for t in r.keep_alives.values()
        )
        return {str(hold.model.name): hold.requests for hold in keep_alives}

    def unload(self, name: ModelName, except_in: LoadedModel | None = None) -> None:
        for entry in list(self._loaded_models):
            if entry is not except_in and (hold := entry.keep_alives.get(name.key)):
                hold.seconds = 0
                self._review(entry, hold)

    async def statuses(self) -> list[ModelStatus]:
        self._budget.refresh()
        loaded = (entry for entry in self._loaded_models if entry.loaded)
        return await asyncio.gather(*(r.status(t) for r in loaded for t in r.keep_alives.values()))

    async def close(self) -> None:
        self._is_closed = True
        runners = [entry.runner for entry in self._loaded_models if entry.runner]
        for entry in list(self._loaded_models):
            self._end(entry)
        if self._spare:
            with suppress(OSError):
                runners.append(await self._spare)
        for runner in runners:
            runner.stop()
        await asyncio.gather(*(runner.ended for runner in runners))

    def _prepare(self) -> None:
        """Starts the process for the next load, so that its imports are done by then."""
        # They would take a core from any request that is being answered.
        if not (self._spare or self._is_closed or any(r.requests for r in self._loaded_models)):
            self._spare = asyncio.create_task(RunnerClient.start(self._config.stall_timeout))

    def _release(self, entry: LoadedModel, hold: KeepAlive) -> None:
        hold.requests -= 1
        hold.idle_since = time.time()
        self._review(entry, hold)
        if not self._spare:
            if self._quiet_timer:
                self._quiet_timer.cancel()
            self._quiet_timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._prepare)

    def _loaded_model_for(
        self, model: StoredModel, spec: ModelSpec, options: Options
    ) -> LoadedModel:
        for entry in list(self._loaded_models):
            if entry.spec.files.identity != spec.files.identity or entry.is_leaving:
                continue
            is_unshared = not entry.requests and set(entry.keep_alives) == {model.name.key}
            if is_unshared and entry.loaded and unmet_options(options, entry.options, entry.loaded):
                self._end(entry)
                continue
            if entry.is_draining and entry.loading.done():
                entry.loading = asyncio.create_task(self._load(entry))
            return entry
        entry = LoadedModel(spec, options)
        entry.loading = asyncio.create_task(self._load(entry))
        self._loaded_models.append(entry)
        return entry

    def _review(self, entry: LoadedModel, hold: KeepAlive) -> None:
        if hold.requests:
            return
        hold.stop_timer()
        if not hold.seconds or entry.is_leaving:
            self._expire(entry, hold)
        elif hold.seconds < math.inf:
            loop = asyncio.get_running_loop()
            hold.timer = loop.call_later(hold.seconds, self._expire, entry, hold)
        if not entry.requests and not entry.loaded:
            self._end(entry)

    def _expire(self, entry: LoadedModel, hold: KeepAlive) -> None:
        entry.keep_alives.pop(hold.model.name.key, None)
        if not entry.keep_alives:
            self._end(entry)

    def _evict(self, entry: LoadedModel) -> None:
        """Unloads a model that runs no request. Those that wait for it will load it again."""
        for hold in [hold for hold in entry.keep_alives.values() if not hold.requests]:
            hold.stop_timer()
            self._expire(entry, hold)
        assert entry.runner
        entry.runner.stop()
        if entry.loaded and not entry.is_leaving:
            _log.info("unloaded %s", entry.spec.label)
            entry.runner = entry.loaded = None

    def _evict_idle(self) -> Account | None:
        idle = (entry for entry in self._loaded_models if entry.loaded and not entry.requests)
        if victim := min(idle, key=LoadedModel.eviction_order, default=None):
            self._evict(victim)
        return victim.account if victim else None

    def _on_ended(self, entry: LoadedModel, runner: RunnerClient, account: Account) -> None:
        self._budget.close(account)
        if runner.has_lost_gpus:
            self._lost_gpus.record(runner.gpus)
        if entry.runner is runner:
            self._forget(entry)

    def _end(self, entry: LoadedModel) -> None:
        entry.is_leaving = True
        entry.loading.cancel()
        for hold in entry.keep_alives.values():
            hold.stop_timer()
        entry.keep_alives.clear()
        if entry.runner:
            entry.runner.retire()
            self._prepare()
        else:
            self._forget(entry)

    def _forget(self, entry: LoadedModel) -> None:
        entry.is_leaving = True
        if entry in self._loaded_models:
            self._loaded_models.remove(entry)
            if entry.loaded:
                _log.info("unloaded %s", entry.spec.label)
                self._prepare()

    async def _load(self, entry: LoadedModel) -> None:
        spec, timeout = entry.spec, self._config.load_timeout
        queued = time.perf_counter_ns()
        try:
            async with self._turn_to_load:
                if entry.loaded:
                    entry.admit()
                    return
                while not (done := await self._try_to_load(entry)):
                    _log.warning("%s is loaded again, since its GPU was lost", spec.label)
                loaded, memory, started = done
        except TimeoutError:
            raise WherryError(
                f"{spec.label} did not load within {timeout:g} s; raise WHERRY_LOAD_TIMEOUT"
            ) from None
        finally:
            entry.is_leaving = entry.is_leaving or not entry.loaded
        duration = time.perf_counter_ns() - started
        # What the runner has not counted is its start, and its imports.
        spawn = Phase("spawn", max(0, duration - sum(phase.duration for phase in loaded.phases)))
        entry.load_phases = [Phase("turn", started - queued), spawn, *loaded.phases]
        self._on_loaded(spec.label, seconds := duration / 1e9)
        _log.info("loaded %s in %.1f s: %s", spec.label, seconds, _described(loaded, memory))
        for note in loaded.notes:
            _log.warning("%s: %s", spec.label, note)

    async def _try_to_load(self, entry: LoadedModel) -> tuple[Loaded, FreeMemory, int] | None:
        """Gives the load, what was free, and when it began; or None if another try may do."""
        spec, timeout = entry.spec, self._config.load_timeout
        load_options = LoadOptions.of(entry.options, spec.config)
        memory, placement, hints = await self._make_room(entry, load_options)
        started = time.perf_counter_ns()
        runner = entry.runner = await self._take_spare()
        runner.gpus = [gpu for gpu in memory.gpus if gpu.id in placement.devices]
        account = await self._open_account(entry, runner, placement)
        config = spec.config.with_threads(entry.options.num_thread)
        try:
            async with asyncio.timeout(timeout if timeout < math.inf else None):
                loaded = await runner.load(Load(spec.files, config, memory, load_options))
        except WherryError:
            if config.backend or not runner.has_lost_gpus:
                raise
            entry.runner = None
            await asyncio.shield(runner.ended)
            return None
        entry.loaded = loaded
        runner.gpus = [gpu for gpu in memory.gpus if gpu.id in loaded.placement.devices]
        self._budget.activate(account, loaded.placement, runner.grant)
        runner.on_claim = partial(self._budget.hear, account)
        loaded.notes += hints
        entry.admit()
        return loaded, memory, started

    async def _open_account(
        self, entry: LoadedModel, runner: RunnerClient, placement: Placement
    ) -> Account:
        """Returns once the other caches have made room."""
        limit = entry.spec.config.memory
        account = entry.account = Account(placement, limit, lambda: runner.private_bytes)
        runner.lacks_memory = lambda: account.lacks_memory
        runner.ended.add_done_callback(lambda _: self._on_ended(entry, runner, account))
        self._budget.open(account)
        while self._budget.is_shrinking:
            await asyncio.sleep(POLL_SECONDS)
        return account

    async def _take_spare(self) -> RunnerClient:
        self._spare = self._spare or asyncio.create_task(
            RunnerClient.start(self._config.stall_timeout)
        )
        try:
            runner = await asyncio.shield(self._spare)
        except OSError:  # It may have been started while there were no file descriptors.
            self._spare = None
            return await RunnerClient.start(self._config.stall_timeout)
        self._spare = None
        return (
            await RunnerClient.start(self._config.stall_timeout) if runner.ended.done() else runner
        )

    async def _make_room(
        self, newcomer: LoadedModel, load_options: LoadOptions
    ) -> tuple[FreeMemory, Placement, list[str]]:
        """Evicts until the newcomer is placed as well as it would be alone. Gives any hints too."""
        config, asked = newcomer.spec.config, (newcomer.estimate, load_options, newcomer.spec.label)
        try:
            while True:
                found, hints = await asyncio.to_thread(discover, config)
                if not config.backend:
                    found, notes = self._lost_gpus.left_out_of(found)
                    hints += notes
                memory, placement, rivals = self._budget.offer(found, config.memory, asked)
                others = [entry for entry in self._loaded_models if entry.runner]
                if placement and len(others) < (self._config.max_loaded_models or math.inf):
                    return memory, placement, hints
                in_the_way = (entry for entry in others if entry.account in rivals)
                if victim := min(in_the_way, key=LoadedModel.eviction_order, default=None):
                    await self._make_way(victim)
                else:  # The process of a model that has been evicted has yet to end.
                    await asyncio.sleep(POLL_SECONDS)
        finally:
            for entry in self._loaded_models:
                entry.is_draining = False

    async def _make_way(self, victim: LoadedModel) -> None:
        """Waits for a busy model's requests, whose pages may be all that is in the way."""
        if victim.running:
            victim.is_draining = True
            await victim.is_idle.wait()
            # Its claim falls a moment after its last answer.
            await asyncio.sleep(_CLAIM_SECONDS)
        else:
            assert victim.runner
            ended = victim.runner.ended
            self._evict(victim)
            await asyncio.shield(ended)


def _described(loaded: Loaded, memory: FreeMemory) -> str:
    placement = loaded.placement
    names = {gpu.id: gpu.name for gpu in memory.gpus}
    names[CPU] = f"{loaded.threads} threads, {loaded.isa}"
    parts = [
        f"{placement.devices.count(device)} layers on {names[device]}, in {format_size(size)}"
        for device, size in placement.least_bytes.items()
        if size
    ]
    return "; ".join([*parts, f"a context of up to {placement.longest_context} tokens"])
