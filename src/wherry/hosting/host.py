"""The interface of whoever holds the models: this process, runners, or a cluster's replicas."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec import Struct

from wherry.engine.status import Status
from wherry.protocol.messages import Event, Job, Json
from wherry.protocol.options import Options
from wherry.protocol.phases import Phase
from wherry.runner.model_spec import ModelSpec
from wherry.store.names import ModelName
from wherry.store.stored import StoredModel

# Is told of each load: the model's name, and its seconds.
OnLoaded = Callable[[str, float], None]


class LeaseRequest(NamedTuple):
    spec: ModelSpec
    options: Options
    # With none, a loaded model keeps the one that it has.
    keep_alive: float | None

    @property
    def model(self) -> StoredModel:
        assert self.spec.stored, "only the library runs a file where it lies"
        return self.spec.stored


class LeaseInfo(Struct, tag=True):
    """The sign that a model is ready for a job, with what its load has to tell."""

    devices: list[str]
    warnings: list[str]
    # If it had to wait for a load.
    load_phases: list[Phase] | None
    replica: int | None = None


class ModelStatus(Struct):
    """A loaded model."""

    name: str
    digest: str
    config: Json
    size: int
    size_vram: int
    expires: float
    context_length: int
    pid: int
    threads: int
    # Both are missing if its process does not answer soon.
    status: Status | None
    memory: dict[str, dict[str, int]] | None
    replica: int | None = None
    node: str | None = None


class Lease(Protocol):
    """Keeps a model loaded, for at most one job."""

    async def granted(self) -> LeaseInfo: ...

    def submit(
        self, job: Job, sink: Callable[[Event], None], request_id: str, times_kernels: bool
    ) -> None: ...

    def allow(self, deltas: int) -> None:
        """After that many deltas in all, the job gives up its pages and its place in the batch."""

    def release(self) -> None:
        """Cancels the job, if that is still under way. It may be called again."""


class ModelHost(Protocol):
    """The part of a host that the service needs. Its methods are called on an event loop."""

    def lease(self, request: LeaseRequest, job: Job | None) -> Lease:
        """Takes a lease for a job. With none, the model is only loaded."""

    async def close(self) -> None: ...


class ServerHost(ModelHost, Protocol):
    """A host that loads and unloads stored models as requests need them."""

    async def open(self, on_loaded: OnLoaded) -> None: ...

    def unload(self, name: ModelName) -> None:
        """Unloads a model once its running requests are answered."""

    def require_place(self) -> None:
        """Raises if a request would now be turned away."""

    def loading(self) -> dict[str, int]:
        """The number of requests that wait for each model that is not loaded yet."""

    async def statuses(self) -> list[ModelStatus]: ...
