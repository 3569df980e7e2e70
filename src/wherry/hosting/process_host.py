"""Loads models as requests need them, within a budget of memory, and unloads them again.

Loads take turns, in the order of their arrival. A load that needs room tells the model that it
evicts to take no new requests, so it waits only for those already there. New requests for that
model start a load of their own, further back in the line.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from functools import partial

from wherry.backends.devices import CPU, FreeMemory
from wherry.backends.drivers import discover
from wherry.backends.placement import LoadOptions
from wherry.config import HostingConfig
from wherry.errors import BusyError, WherryError
from wherry.hosting.budget import Budget
from wherry.hosting.host import LeaseRequest, ModelStatus, OnLoaded
from wherry.hosting.load_options import unmet_options
from wherry.hosting.loaded_model import KeepAlive, LoadedModel, LocalLease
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


class ProcessHost:
    """The host that gives each set of weights a runner process on this machine."""

    _on_loaded: OnLoaded

    def __init__(self, config: HostingConfig) -> None:
        self._config = config
        self._loaded_models: list[LoadedModel] = []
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
        entry, key = self._loaded_model_for(model, spec, options), model.name.key
        self.unload(model.name, except_in=entry)
        hold = entry.keep_alives.setdefault(key, KeepAlive(model, options, self._config.keep_alive))
        hold.model, hold.options = model, options
        hold.seconds = hold.seconds if keep_alive is None else keep_alive
        hold.requests += 1
        hold.stop_timer()
        return LocalLease(entry, options, partial(self._release, entry, hold))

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
                runners[-1].stop()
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
            else:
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
        entry.is_leaving = True
        for hold in list(entry.keep_alives.values()):
            self._review(entry, hold)

    def _end(self, entry: LoadedModel) -> None:
        entry.is_leaving = True
        entry.loading.cancel()
        for hold in entry.keep_alives.values():
            hold.stop_timer()
        entry.keep_alives.clear()
        if entry.runner:
            entry.runner.stop()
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
        queued = time.monotonic_ns()
        try:
            async with self._turn_to_load:
                load_options = LoadOptions.of(entry.options, spec.config)
                memory, hints = await self._make_room(entry, load_options)
                started = time.monotonic_ns()
                runner = entry.runner = await self._take_spare()
                runner.ended.add_done_callback(lambda _: self._forget(entry))
                config = spec.config.with_threads(entry.options.num_thread)
                async with asyncio.timeout(timeout if timeout < math.inf else None):
                    command = Load(spec.files, config, memory, load_options)
                    entry.loaded = loaded = await runner.load(command)
                entry.placement = loaded.placement
                loaded.notes += hints
        except TimeoutError:
            raise WherryError(
                f"{spec.label} did not load within {timeout:g} s; raise WHERRY_LOAD_TIMEOUT"
            ) from None
        finally:
            entry.is_leaving = entry.is_leaving or not entry.loaded
        duration = time.monotonic_ns() - started
        # What the runner has not counted is its start, and its imports.
        spawn = Phase("spawn", max(0, duration - sum(phase.duration for phase in loaded.phases)))
        entry.load_phases = [Phase("turn", started - queued), spawn, *loaded.phases]
        self._on_loaded(spec.label, seconds := duration / 1e9)
        _log.info("loaded %s in %.1f s: %s", spec.label, seconds, _described(loaded, memory))
        for note in loaded.notes:
            _log.warning("%s: %s", spec.label, note)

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
    ) -> tuple[FreeMemory, list[str]]:
        """Evicts until the newcomer is placed as well as it would be alone. Gives any hints too."""
        while True:
            others = [entry for entry in self._loaded_models if entry.runner]
            config = newcomer.spec.config
            found, hints = await asyncio.to_thread(discover, config)
            budget = Budget(others, found, is_fixed=bool(config.memory))
            asked = newcomer.estimate, load_options, newcomer.spec.label
            newcomer.placement, rivals = budget.offer(*asked)
            if newcomer.placement and len(others) < (self._config.max_loaded_models or math.inf):
                return budget.free, hints
            victim = min(rivals, key=LoadedModel.eviction_order)
            assert victim.runner
            self._evict(victim)
            await asyncio.shield(victim.runner.ended)
            self._forget(victim)


def _described(loaded: Loaded, memory: FreeMemory) -> str:
    placement = loaded.placement
    names = {gpu.id: gpu.name for gpu in memory.gpus}
    names[CPU] = f"{loaded.threads} threads, {loaded.isa}"
    parts = [
        f"{placement.devices.count(device)} layers on {names[device]}, in up to {format_size(size)}"
        for device, size in placement.grants.items()
        if size
    ]
    return "; ".join([*parts, f"a context of up to {placement.capacity.context} tokens"])
