"""The hosting that passes each job to one of several replicas."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from wherry import settings
from wherry.cluster.lease import ReplicaLease
from wherry.cluster.link import Link, LostError, Remote
from wherry.cluster.protocol import Answer, Occupants, Unload
from wherry.cluster.routing import Router, blocks_of
from wherry.errors import BusyError
from wherry.messages import Event, Finished, Job, Request
from wherry.residency.hosting import Claim, Grant, Lease, Occupant, OnLoaded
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


class Cluster:
    def __init__(self, replicas: Replicas, store: Store) -> None:
        self._replicas = replicas
        self._links = [Link(n, remote, store) for n, remote in enumerate(replicas.remotes)]
        self.router = Router(len(self._links))
        # Those that have not been released, by their link.
        self._leases: dict[Link, set[ReplicaLease]] = {link: set() for link in self._links}
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self, on_loaded: OnLoaded) -> None:
        for link in self._links:
            self._spawn(link.keep_up(self._note_change, on_loaded))
        await self._until(lambda: all(link.node for link in self._links))

    def lease(self, claim: Claim, job: Job | None) -> Lease:
        return _RoutedLease(self, claim, job)

    def unload(self, name: ModelName) -> None:
        for link in self._links:
            link.send(Unload(name))
            # It may have been deleted.
            self._spawn(link.prune())

    def require_place(self) -> None:
        if not self._reachable():
            raise BusyError("no replica is running; try again shortly, and see `serve status`")

    def loading(self) -> dict[str, int]:
        leases = (lease for leases in self._leases.values() for lease in leases)
        return Counter(lease.label for lease in leases if not lease.is_granted)

    async def occupants(self) -> list[Occupant]:
        reports = await asyncio.gather(*map(_occupants, self._reachable()))
        return [occupant for report in reports for occupant in report]

    async def close(self) -> None:
        reachable = [link.number for link in self._reachable()]
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._replicas.close(reachable)

    async def choose(self, claim: Claim, job: Job | None) -> list[int]:
        """One replica for a job, and all for none. It waits until one can be reached."""
        await self._until(lambda: bool(self._reachable()))
        self.require_place()
        links = self._reachable()
        if not job:
            return [link.number for link in links]
        # On a quiet one, the job might wait until that is given up.
        links = [link for link in links if not link.is_quiet] or links
        loads = {link.number: len(self._leases[link]) for link in links}
        return [self.router.choose(blocks_of(claim.profile.files, job), loads)]

    def lease_on(self, replica: int, claim: Claim) -> ReplicaLease:
        link = self._links[replica]
        self._leases[link].add(lease := ReplicaLease(link, claim, self._leases[link].discard))
        return lease

    def _reachable(self) -> list[Link]:
        return [link for link in self._links if link.node]

    def _note_change(self, link: Link) -> None:
        self._changed.set()
        if not link.node:
            self.router.forget(link.number)

    async def _until(self, is_met: Callable[[], bool]) -> None:
        """Or until a load would have timed out."""
        timeout = settings.load_timeout()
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

    def __init__(self, cluster: Cluster, claim: Claim, job: Job | None) -> None:
        self._cluster, self._claim, self._job = cluster, claim, job
        self._leases: list[ReplicaLease] = []

    async def granted(self) -> Grant:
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
                blocks = blocks_of(self._claim.profile.files, following)
                self._cluster.router.remember(lease.replica, blocks)
            sink(event)

        lease.submit(job, noting, request_id, times_kernels)

    def pause(self, is_paused: bool) -> None:
        for lease in self._leases:
            lease.pause(is_paused)

    def release(self) -> None:
        for lease in self._leases:
            lease.release()

    async def _try(self) -> Grant:
        cluster, claim = self._cluster, self._claim
        replicas = await cluster.choose(claim, self._job)
        self._leases = [cluster.lease_on(replica, claim) for replica in replicas]
        outcomes = await asyncio.gather(
            *(lease.granted() for lease in self._leases), return_exceptions=True
        )
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        assert isinstance(outcomes[0], Grant)
        return outcomes[0]


async def _occupants(link: Link) -> list[Occupant]:
    answers = asyncio.Queue[Answer | LostError]()
    link.send(Report(id := link.listen(answers.put_nowait)))
    try:
        answer = await asyncio.wait_for(answers.get(), _REPORT_SECONDS)
    except TimeoutError:
        _log.warning(
            "replica %d did not report within %d s, so its models are not listed",
            link.number,
            _REPORT_SECONDS,
        )
        return []
    finally:
        link.ignore(id)
    found = answer.occupants if isinstance(answer, Occupants) else []
    return [replace(occupant, replica=link.number, node=link.node) for occupant in found]
