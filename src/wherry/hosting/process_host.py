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

from wherry import settings
from wherry.backends.cuda.driver import usable_gpus
from wherry.backends.placement import HOST, FreeMemory, LoadOptions
from wherry.errors import BusyError, WherryError
from wherry.hosting.budget import Budget
from wherry.hosting.host import LeaseRequest, ModelStatus, OnLoaded
from wherry.hosting.loaded_model import KeepAlive, LoadedModel, LocalLease
from wherry.hosting.runner_client import RunnerClient
from wherry.protocol.messages import Job
from wherry.protocol.options import Options
from wherry.protocol.phases import Phase
from wherry.runner.model_spec import ModelSpec
from wherry.runner.protocol import Loaded
from wherry.store.names import ModelName
from wherry.store.stored import StoredModel
from wherry.units import format_size

_log = logging.getLogger(__name__)
# One request is often followed at once by another.
_QUIET_SECONDS = 10


class ProcessHost:
    """The hosting on this machine."""

    _on_loaded: OnLoaded

    def __init__(self) -> None:
        self._loaded_models: list[LoadedModel] = []
        self._turn_to_load = asyncio.Lock()
        self._spare: asyncio.Task[RunnerClient] | None = None
        self._quiet_timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    async def open(self, on_loaded: OnLoaded) -> None:
        self._on_loaded = on_loaded
        self._prepare()

    def lease(self, request: LeaseRequest, job: Job | None = None) -> LocalLease:
        model, spec, options, keep_alive = request
        spec.require_runnable()
        self.require_place()
        model_, key = self._loaded_model_for(model, spec, options), model.name.key
        self.unload(model.name, except_in=model_)
        hold = model_.keep_alives.setdefault(key, KeepAlive(model, options, settings.keep_alive()))
        hold.model, hold.options = model, options
        hold.keep_alive = hold.keep_alive if keep_alive is None else keep_alive
        hold.requests += 1
        hold.stop_timer()
        return LocalLease(model_, options, partial(self._release, model_, hold))

    def require_place(self) -> None:
        if sum(model_.waiting for model_ in self._loaded_models) >= settings.max_queue():
            raise BusyError(
                f"the server is busy, with {settings.max_queue()} requests waiting; "
                "try again shortly, or raise WHERRY_MAX_QUEUE"
            )

    def loading(self) -> dict[str, int]:
        keep_alives = (
            t for r in self._loaded_models if not r.loaded for t in r.keep_alives.values()
        )
        return {str(hold.model.name): hold.requests for hold in keep_alives}

    def unload(self, name: ModelName, except_in: LoadedModel | None = None) -> None:
        for model_ in list(self._loaded_models):
            if model_ is not except_in and (hold := model_.keep_alives.get(name.key)):
                hold.keep_alive = 0
                self._review(model_, hold)

    async def statuses(self) -> list[ModelStatus]:
        loaded = (model_ for model_ in self._loaded_models if model_.loaded)
        return await asyncio.gather(
            *(r.occupant(t) for r in loaded for t in r.keep_alives.values())
        )

    async def close(self) -> None:
        self._is_closed = True
        runners = [model_.runner for model_ in self._loaded_models if model_.runner]
        for model_ in list(self._loaded_models):
            self._end(model_)
        if self._spare:
            with suppress(OSError):
                runners.append(await self._spare)
                runners[-1].stop()
        await asyncio.gather(*(runner.ended for runner in runners))

    def _prepare(self) -> None:
        """Start the process for the next load, so that its imports are done by then."""
        # They would take a core from any request that is being answered.
        if not (self._spare or self._is_closed or any(r.requests for r in self._loaded_models)):
            self._spare = asyncio.create_task(RunnerClient.start())

    def _release(self, model_: LoadedModel, hold: KeepAlive) -> None:
        hold.requests -= 1
        hold.idle_since = time.time()
        self._review(model_, hold)
        if not self._spare:
            if self._quiet_timer:
                self._quiet_timer.cancel()
            self._quiet_timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._prepare)

    def _loaded_model_for(
        self, model: StoredModel, spec: ModelSpec, options: Options
    ) -> LoadedModel:
        for model_ in list(self._loaded_models):
            if model_.spec.files != spec.files or model_.is_leaving:
                continue
            is_unshared = not model_.requests and set(model_.keep_alives) == {model.name.key}
            if is_unshared and model_.loaded and model_.unmet(options):
                self._end(model_)
            else:
                return model_
        model_ = LoadedModel(spec, options)
        model_.loading = asyncio.create_task(self._load(model_))
        self._loaded_models.append(model_)
        return model_

    def _review(self, model_: LoadedModel, hold: KeepAlive) -> None:
        if hold.requests:
            return
        hold.stop_timer()
        if not hold.keep_alive or model_.is_leaving:
            self._expire(model_, hold)
        elif hold.keep_alive < math.inf:
            loop = asyncio.get_running_loop()
            hold.timer = loop.call_later(hold.keep_alive, self._expire, model_, hold)
        if not model_.requests and not model_.loaded:
            self._end(model_)

    def _expire(self, model_: LoadedModel, hold: KeepAlive) -> None:
        model_.keep_alives.pop(hold.model.name.key, None)
        if not model_.keep_alives:
            self._end(model_)

    def _evict(self, model_: LoadedModel) -> None:
        model_.is_leaving = True
        for hold in list(model_.keep_alives.values()):
            self._review(model_, hold)

    def _end(self, model_: LoadedModel) -> None:
        model_.is_leaving = True
        model_.loading.cancel()
        for hold in model_.keep_alives.values():
            hold.stop_timer()
        model_.keep_alives.clear()
        if model_.runner:
            model_.runner.stop()
        else:
            self._forget(model_)

    def _forget(self, model_: LoadedModel) -> None:
        model_.is_leaving = True
        if model_ in self._loaded_models:
            self._loaded_models.remove(model_)
            if model_.loaded:
                _log.info("unloaded %s", model_.spec.label)
                self._prepare()

    async def _load(self, model_: LoadedModel) -> None:
        spec, timeout = model_.spec, settings.load_timeout()
        queued = time.monotonic_ns()
        try:
            async with self._turn_to_load:
                load_options = LoadOptions.of(model_.options)
                memory, hints = await self._make_room(model_, load_options)
                started = time.monotonic_ns()
                runner = model_.runner = await self._take_spare()
                runner.ended.add_done_callback(lambda _: self._forget(model_))
                threads = model_.options.num_thread or None
                async with asyncio.timeout(timeout if timeout < math.inf else None):
                    command = spec.load_command(memory, load_options, threads)
                    model_.loaded = loaded = await runner.load(command)
                model_.placement, model_.had_gpus = loaded.placement, bool(memory.gpus)
                loaded.notes += hints
        except TimeoutError:
            raise WherryError(
                f"{spec.label} did not load within {timeout:g} s; raise WHERRY_LOAD_TIMEOUT"
            ) from None
        finally:
            model_.is_leaving = model_.is_leaving or not model_.loaded
        duration = time.monotonic_ns() - started
        # What the runner has not counted is its start, and its imports.
        spawn = Phase("spawn", max(0, duration - sum(phase.duration for phase in loaded.phases)))
        model_.load_phases = [Phase("turn", started - queued), spawn, *loaded.phases]
        self._on_loaded(spec.label, seconds := duration / 1e9)
        _log.info("loaded %s in %.1f s: %s", spec.label, seconds, _described(loaded, memory))
        for note in loaded.notes:
            _log.warning("%s: %s", spec.label, note)

    async def _take_spare(self) -> RunnerClient:
        self._spare = self._spare or asyncio.create_task(RunnerClient.start())
        try:
            runner = await asyncio.shield(self._spare)
        except OSError:  # It may have been started while there were no file descriptors.
            self._spare = None
            return await RunnerClient.start()
        self._spare = None
        return await RunnerClient.start() if runner.ended.done() else runner

    async def _make_room(
        self, newcomer: LoadedModel, load_options: LoadOptions
    ) -> tuple[FreeMemory, list[str]]:
        """Evicts until the newcomer is placed as well as it would be alone. Gives any hints too."""
        while True:
            others = [model_ for model_ in self._loaded_models if model_.runner]
            gpus, hints = await asyncio.to_thread(usable_gpus)
            budget = Budget(others, gpus)
            asked = newcomer.estimate, load_options, newcomer.spec.label
            newcomer.placement, rivals = budget.offer(*asked)
            if newcomer.placement and len(others) < (settings.max_loaded_models() or math.inf):
                return budget.free, hints
            victim = min(rivals, key=LoadedModel.eviction_order)
            assert victim.runner
            self._evict(victim)
            await asyncio.shield(victim.runner.ended)
            self._forget(victim)


def _described(loaded: Loaded, memory: FreeMemory) -> str:
    placement = loaded.placement
    names = {gpu.index: gpu.name for gpu in memory.gpus}
    names[HOST] = f"{loaded.threads} threads, {loaded.isa}"
    parts = [
        f"{placement.devices.count(device)} layers on {names[device]}, in up to {format_size(size)}"
        for device, size in placement.grants.items()
        if size
    ]
    return "; ".join([*parts, f"a context of up to {placement.capacity.context} tokens"])
