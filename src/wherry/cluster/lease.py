"""One request's hold on a model in a replica."""

import asyncio
import math
from collections.abc import Callable

from msgspec.structs import replace

from wherry.cluster.protocol import Ask, MissingBlobs, Response
from wherry.cluster.replica_client import LostError, ReplicaClient
from wherry.errors import WherryError
from wherry.hosting.host import LeaseInfo, LeaseRequest
from wherry.protocol.messages import Event, Failed, Job, is_last
from wherry.runner.protocol import Allow, Cancel, Submit


class ReplicaLease:
    def __init__(
        self, client: ReplicaClient, request: LeaseRequest, let_go: Callable[["ReplicaLease"], None]
    ) -> None:
        self.replica, self.label, self.is_granted = client.number, request.spec.label, False
        self._client, self._request, self._let_go = client, request, let_go
        self._early = asyncio.Queue[Response | LostError]()
        self._sink: Callable[[Event], None] | None = None
        self._id, self._is_open = client.listen(self._hear), True

    async def granted(self) -> LeaseInfo:
        response = await self._ask()
        if isinstance(response, MissingBlobs):
            for digest in response.digests:
                await self._client.copy(digest)
            response = await self._ask()
        if not isinstance(response, LeaseInfo):
            raise WherryError(f"{self.label} changed while it was being sent; try again")
        self.is_granted = True
        return replace(response, replica=self.replica)

    def submit(
        self, job: Job, sink: Callable[[Event], None], request_id: str, times_kernels: bool
    ) -> None:
        self._sink = sink
        if self._early.empty():
            self._client.send(Submit(self._id, job, request_id, times_kernels))
        else:
            self._hear(self._early.get_nowait())

    def allow(self, deltas: int) -> None:
        if self._is_open:
            self._client.send(Allow(self._id, deltas))

    def release(self) -> None:
        if self._is_open:
            self._client.send(Cancel(self._id))
        self._is_open = False
        self._client.ignore(self._id)
        self._let_go(self)

    async def _ask(self) -> Response:
        model, (_, options, keep_alive) = self._request.model, self._request
        seconds = -1 if keep_alive == math.inf else keep_alive
        self._client.send(Ask(self._id, model.name, model.manifest_bytes, options, seconds))
        if isinstance(response := await self._early.get(), LostError):
            raise response
        if isinstance(response, Failed):
            raise response.error()
        return response

    def _hear(self, response: Response | LostError) -> None:
        if not self._sink:
            self._early.put_nowait(response)
            return
        event = Failed.of(response) if isinstance(response, LostError) else response
        assert isinstance(event, Event)
        self._is_open = not is_last(event)
        self._sink(event)
