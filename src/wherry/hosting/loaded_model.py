"""One set of weights in memory, the stored models that use it, and requests' leases on it."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from wherry.backends.devices import CPU
from wherry.backends.placement import Placement
from wherry.engine.status import Status
from wherry.hosting.host import LeaseInfo, ModelStatus
from wherry.hosting.load_options import option_warnings
from wherry.hosting.runner_client import RunnerClient
from wherry.protocol.messages import Event, Job
from wherry.protocol.options import Options
from wherry.protocol.phases import Phase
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
        # What it is granted, from the start of the load until the process has ended.
        self.placement: Placement | None = None
        self.load_phases: list[Phase] = []
        self.runner: RunnerClient | None = None
        self.loaded: Loaded | None = None
        # It takes no new requests, and ends after its last.
        self.is_leaving = False

    @property
    def requests(self) -> int:
        return sum(hold.requests for hold in self.keep_alives.values())

    @property
    def waiting(self) -> int:
        """Requests beyond those that can be answered at once."""
        return max(0, self.requests - (self.spec.config.max_sequences if self.loaded else 0))

    @property
    def held_bytes(self) -> int:
        return self.runner.held_bytes if self.runner else 0

    async def status(self, hold: KeepAlive) -> ModelStatus:
        assert self.loaded and self.runner
        model, placement, status = hold.model, self.loaded.placement, await self.runner.status()
        return ModelStatus(
            str(model.name),
            model.digest,
            model.config,
            # Clients compare the two sizes, so on a GPU both count only the model's own bytes.
            sum(placement.grants.values()) if placement.gpu_bytes else self.held_bytes,
            placement.gpu_bytes,
            min(hold.expires, time.time() + _FOREVER_SECONDS),
            Context.of(
                hold.options,
                self.estimate.trained_context,
                placement.capacity.context,
                self.spec.config.context_length,
            ).tokens,
            self.runner.pid,
            self.loaded.threads,
            status,
            self._memory(status) if status else None,
        )

    def _memory(self, status: Status) -> dict[str, dict[str, int]]:
        """The bytes by device and kind. On the host, the kinds add up to what the process holds."""
        assert self.loaded
        uses = {device: use._asdict() for device, use in self.loaded.placement.uses.items()}
        host = uses[CPU]
        host["cache"] = host["cache"] * status.pages.committed // max(1, status.pages.total)
        host["runtime"] = max(0, self.held_bytes - sum(host.values()))
        return uses

    def eviction_order(self) -> tuple[bool, int, float]:
        expiries = (hold.expires for hold in self.keep_alives.values())
        return not self.is_leaving, self.requests, max(expiries, default=-math.inf)


class LocalLease:
    """One request's hold on a loaded model."""

    def __init__(self, entry: LoadedModel, options: Options, let_go: Callable[[], None]) -> None:
        self._loaded_model, self._options = entry, options
        self._let_go: Callable[[], None] | None = let_go
        self._job_id: int | None = None

    async def granted(self) -> LeaseInfo:
        entry = self._loaded_model
        was_loaded = entry.loaded is not None
        # Other requests may be waiting for the same load.
        await asyncio.shield(entry.loading)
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
        self._job_id = self._runner.submit(job, sink, request_id, times_kernels)

    def pause(self, is_paused: bool) -> None:
        if self._job_id and self._let_go:
            self._runner.pause(self._job_id, is_paused)

    def release(self) -> None:
        if let_go := self._let_go:
            self._let_go = None
            if self._job_id:
                self._runner.cancel(self._job_id)
            let_go()

    @property
    def _runner(self) -> RunnerClient:
        assert self._loaded_model.runner
        return self._loaded_model.runner
