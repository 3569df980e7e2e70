"""One set of weights in memory, the stored models that use it, and requests' leases on it."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from wherry.backends.devices import CPU
from wherry.backends.placement import Placement
from wherry.hosting.budget import Account
from wherry.hosting.host import LeaseInfo, ModelStatus
from wherry.hosting.load_options import option_warnings
from wherry.hosting.runner_client import RunnerClient
from wherry.protocol.messages import Event, Job
from wherry.protocol.options import Options
from wherry.protocol.phases import Phase
from wherry.protocol.step import context_within
from wherry.runner.model_spec import ModelSpec
from wherry.runner.protocol import Loaded
from wherry.store.stored import StoredModel
from wherry.text.context import Context

# What Ollama's "forever" comes to: the longest duration that Go can hold.
_FOREVER_SECONDS = 2**63 / 1e9


@dataclass(eq=False)
class KeepAlive:
    """A stored model's hold on loaded weights, until `seconds` after its last request."""

    model: StoredModel
    options: Options
    seconds: float
    requests: int = 0
    idle_since: float = 0.0
    timer: asyncio.TimerHandle | None = None

    @property
    def expires(self) -> float:
        return (time.time() if self.requests else self.idle_since) + self.seconds

    def stop_timer(self) -> None:
        if self.timer:
            self.timer.cancel()


class LoadedModel:
    # Ends when the model is ready for requests.
    loading: asyncio.Task[None]

    def __init__(self, spec: ModelSpec, options: Options) -> None:
        self.spec, self.estimate, self.options = spec, spec.estimate, options
        # By the key of the model's name.
        self.keep_alives: dict[str, KeepAlive] = {}
        # From the start of a load until the process has ended.
        self.account: Account | None = None
        self.load_phases: list[Phase] = []
        self.runner: RunnerClient | None = None
        self.loaded: Loaded | None = None
        # It takes no new requests, and ends after its last.
        self.is_leaving = False
        # A load is waiting for its memory, so new requests wait behind that load.
        self.is_draining = False
        # The requests that its runner must answer before it can go.
        self.running = 0
        # For each request that waits for `loading`, a function that makes it a running one.
        self.admitting: list[Callable[[], None]] = []
        self.is_idle = asyncio.Event()
        self.is_idle.set()

    @property
    def requests(self) -> int:
        return sum(hold.requests for hold in self.keep_alives.values())

    @property
    def waiting(self) -> int:
        """Requests beyond those that can be answered at once."""
        return max(0, self.requests - (self.spec.config.max_sequences if self.loaded else 0))

    def admit(self) -> None:
        """Counts the waiting requests as running, before the next load can find the model idle."""
        while self.admitting:
            self.admitting.pop()()

    def count_running(self, change: int) -> None:
        self.running += change
        (self.is_idle.clear if self.running else self.is_idle.set)()

    async def status(self, hold: KeepAlive) -> ModelStatus:
        assert self.loaded and self.runner and self.account
        model, loaded, runner, account = hold.model, self.loaded, self.runner, self.account
        placement, status = loaded.placement, await runner.status()
        cache, held = account.claim.budget, runner.held_bytes
        on_gpus = placement.gpu_bytes(cache)
        return ModelStatus(
            str(model.name),
            model.digest,
            model.config,
            # Clients compare the two sizes, so on a GPU both count only the model's own bytes.
            on_gpus + placement.costs[CPU].total(cache) if on_gpus else held,
            on_gpus,
            min(hold.expires, time.time() + _FOREVER_SECONDS),
            Context.of(
                hold.options,
                self.estimate.trained_context,
                context_within(self.estimate.groups, placement.capacity, account.grant.most_bytes),
                self.spec.config.context_length,
            ).tokens,
            runner.pid,
            loaded.threads,
            status,
            _memory(placement, status.pages.committed, cache, held) if status else None,
        )

    def eviction_order(self) -> tuple[bool, int, float]:
        expiries = (hold.expires for hold in self.keep_alives.values())
        return not self.is_leaving, self.running, max(expiries, default=-math.inf)


def _memory(
    placement: Placement, committed: int, budget: int, held: int
) -> dict[str, dict[str, int]]:
    """The bytes by device and kind. On the host, the kinds add up to what the process holds."""
    uses = {
        device: {
            "weights": cost.weights,
            "workspace": cost.workspace,
            "cache": round(cost.cache_share * (committed if device == CPU else budget)),
        }
        for device, cost in placement.costs.items()
    }
    uses[CPU]["runtime"] = max(0, held - sum(uses[CPU].values()))
    return uses


class LocalLease:
    """One request's hold on a loaded model."""

    def __init__(
        self, entry: LoadedModel, options: Options, adapter: Path | None, let_go: Callable[[], None]
    ) -> None:
        self._loaded_model, self._options, self._adapter = entry, options, adapter
        self._let_go: Callable[[], None] | None = let_go
        self._job_id: int | None = None
        self._loading, self._is_running = entry.loading, False
        if entry.loading.done():
            self._start()
        else:
            entry.admitting.append(self._start)

    def _start(self) -> None:
        if self._let_go:
            self._is_running = True
            self._loaded_model.count_running(1)

    async def granted(self) -> LeaseInfo:
        entry = self._loaded_model
        before = entry.loaded
        # Other requests may be waiting for the same load.
        await asyncio.shield(self._loading)
        was_loaded = entry.loaded is before
        assert entry.loaded
        remedy = "stop the models that share them first"
        unused = option_warnings(self._options, entry.options, entry.loaded, remedy)
        return LeaseInfo(
            entry.loaded.placement.devices_in_use,
            ([] if was_loaded else entry.loaded.notes) + unused,
            None if was_loaded else entry.load_phases,
        )

    def submit(
        self, job: Job, sink: Callable[[Event], None], request_id: str, times_kernels: bool
    ) -> None:
        self._job_id = self._runner.submit(job, sink, request_id, times_kernels, self._adapter)

    def allow(self, deltas: int) -> None:
        if self._job_id and self._let_go:
            self._runner.allow(self._job_id, deltas)

    def release(self) -> None:
        if let_go := self._let_go:
            self._let_go = None
            if self._job_id:
                self._runner.cancel(self._job_id)
            self._loaded_model.count_running(-self._is_running)
            let_go()

    @property
    def _runner(self) -> RunnerClient:
        assert self._loaded_model.runner
        return self._loaded_model.runner
