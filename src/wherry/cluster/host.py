"""The host that passes each job to one of several replicas."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from wherry.cluster.lease import ReplicaLease
from wherry.cluster.protocol import Response, Statuses, Unload
from wherry.cluster.replica_client import LostError, Remote, ReplicaClient
from wherry.cluster.routing import Router, blocks_of
from wherry.config import Config
from wherry.errors import BusyError
from wherry.hosting.host import Lease, LeaseInfo, LeaseRequest, ModelStatus, OnLoaded
from wherry.protocol.messages import Event, Finished, Job, Request
from wherry.runner.protocol import Report
from wherry.store.names import ModelName
from wherry.store.store import Store

_log = logging.getLogger(__name__)
_REPORT_SECONDS = 5
_TRIES = 3


class Replicas(Protocol):
    @property
    def remotes(self) -> Sequence[Remote]: ...

    async def close(self, reachable: list[int]) -> None: ...


class ClusterHost:
    def __init__(self, replicas: Replicas, config: Config) -> None:
        self._replicas, self._load_timeout = replicas, config.hosting.load_timeout
        store = Store(config.store)
        self._clients = [
            ReplicaClient(n, remote, store) for n, remote in enumerate(replicas.remotes)
        ]
        self.router = Router(len(self._clients))
        # Those that have not been released, by their link.
        self._leases: dict[ReplicaClient, set[ReplicaLease]] = {
            client: set() for client in self._clients
        }
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self, on_loaded: OnLoaded) -> None:
        for client in self._clients:
            self._spawn(client.keep_up(self._note_change, on_loaded))
        await self._until(lambda: all(client.node for client in self._clients))

    def lease(self, request: LeaseRequest, job: Job | None) -> Lease:
        return _RoutedLease(self, request, job)

    def unload(self, name: ModelName) -> None:
        for client in self._clients:
            client.send(Unload(name))
            # It may have been deleted.
            self._spawn(client.prune())

    def require_place(self) -> None:
        if not self._reachable():
            raise BusyError("no replica is running; try again shortly, and see `serve status`")

    def loading(self) -> dict[str, int]:
        leases = (lease for leases in self._leases.values() for lease in leases)
        return Counter(lease.label for lease in leases if not lease.is_granted)

    async def statuses(self) -> list[ModelStatus]:
        reports = await asyncio.gather(*map(_statuses, self._reachable()))
        return [status for report in reports for status in report]

    async def close(self) -> None:
        reachable = [client.number for client in self._reachable()]
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._replicas.close(reachable)

    async def choose(self, request: LeaseRequest, job: Job | None) -> list[int]:
        """One replica for a job, and all for none. It waits until one can be reached."""
        await self._until(lambda: bool(self._reachable()))
        self.require_place()
        clients = self._reachable()
        if not job:
            return [client.number for client in clients]
        # On a quiet one, the job might wait until that is given up.
        clients = [client for client in clients if not client.is_quiet] or clients
        loads = {client.number: len(self._leases[client]) for client in clients}
        return [self.router.choose(blocks_of(request.spec.identity, job), loads)]

    def lease_on(self, replica: int, request: LeaseRequest) -> ReplicaLease:
        client = self._clients[replica]
        self._leases[client].add(
            lease := ReplicaLease(client, request, self._leases[client].discard)
        )
        return lease

    def _reachable(self) -> list[ReplicaClient]:
        return [client for client in self._clients if client.node]

    def _note_change(self, client: ReplicaClient) -> None:
        self._changed.set()
        if not client.node:
            self.router.forget(client.number)

    async def _until(self, is_met: Callable[[], bool]) -> None:
        """Waits until the condition is met, or a load would have timed out."""
        timeout = self._load_timeout
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout if timeout < math.inf else None):
                while not is_met():
                    self._changed.clear()
                    await self._changed.wait()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


class _RoutedLease:
    """A job goes to one replica. With no job, all of them load the model."""

    def __init__(self, cluster: ClusterHost, request: LeaseRequest, job: Job | None) -> None:
        self._cluster, self._request, self._job = cluster, request, job
        self._leases: list[ReplicaLease] = []

    async def granted(self) -> LeaseInfo:
        # Nothing has been answered yet, so the loss of a replica need not be the client's.
        for _ in range(_TRIES - 1):
            try:
                return await self._try()
            except LostError:
                self.release()
        return await self._try()

    def submit(
        self, job: Job, sink: Callable[[Event], None], request_id: str, times_kernels: bool
    ) -> None:
        (lease,) = self._leases

        def noting(event: Event) -> None:
            # The next request of such a conversation holds these tokens, and none of the text.
            if isinstance(event, Finished) and isinstance(job, Request) and event.context:
                following = Request(context=event.context, cache_scope=job.cache_scope)
                blocks = blocks_of(self._request.spec.identity, following)
                self._cluster.router.remember(lease.replica, blocks)
            sink(event)

        lease.submit(job, noting, request_id, times_kernels)

    def allow(self, deltas: int) -> None:
        for lease in self._leases:
            lease.allow(deltas)

    def release(self) -> None:
        for lease in self._leases:
            lease.release()

    async def _try(self) -> LeaseInfo:
        cluster, request = self._cluster, self._request
        replicas = await cluster.choose(request, self._job)
        self._leases = [cluster.lease_on(replica, request) for replica in replicas]
        outcomes = await asyncio.gather(
            *(lease.granted() for lease in self._leases), return_exceptions=True
        )
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        assert isinstance(outcomes[0], LeaseInfo)
        return outcomes[0]


async def _statuses(client: ReplicaClient) -> list[ModelStatus]:
    responses = asyncio.Queue[Response | LostError]()
    client.send(Report(id := client.listen(responses.put_nowait)))
    try:
        response = await asyncio.wait_for(responses.get(), _REPORT_SECONDS)
    except TimeoutError:
        _log.warning(
            "replica %d did not report within %d s, so its models are not listed",
            client.number,
            _REPORT_SECONDS,
        )
        return []
    finally:
        client.ignore(id)
    found = response.statuses if isinstance(response, Statuses) else []
    return [replace(status, replica=client.number, node=client.node) for status in found]
