"""A replica: a process host on some node, which serves the server. It knows nothing of Ray."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from datetime import datetime
from functools import partial

from wherry.cluster.blob_cache import BlobCache
from wherry.cluster.outbox import Outbox
from wherry.cluster.protocol import (
    BATCHES_PER_RECEIPT,
    UNASKED,
    Ask,
    Command,
    Greeting,
    Keep,
    LoadTimed,
    MissingBlobs,
    Receipt,
    Response,
    Statuses,
    Unload,
    decode_commands,
)
from wherry.config import Config, EngineConfig
from wherry.errors import WherryError
from wherry.hosting.host import Lease, LeaseRequest
from wherry.hosting.process_host import ProcessHost
from wherry.protocol.messages import Event, Failed, is_last
from wherry.runner.model_spec import ModelSpec
from wherry.runner.protocol import Allow, Cancel, Report, Submit
from wherry.store.stored import StoredModel
from wherry.units import parse_keep_alive

_log = logging.getLogger(__name__)
# Without it, a small model would spend its cores on sending a batch for each token.
_LEAST_GAP_SECONDS = 0.005


class Replica:
    """The server reaches a replica through one connection at a time, which its models outlast."""

    def __init__(self, config: Config, blob_cache: BlobCache, node: str) -> None:
        self._blob_cache, self._node = blob_cache, node
        self._host = ProcessHost(config.hosting)
        self._config = config.engine
        self._connection: _Connection | None = None

    async def responses(self, token: str) -> AsyncIterator[bytes]:
        if self._connection:
            self._connection.close()
        connection = self._connection = _Connection(
            token, self._host, self._blob_cache, self._config
        )
        try:
            await self._host.open(lambda *load: connection.response(UNASKED, LoadTimed(*load)))
            connection.response(UNASKED, Greeting(self._node))
            while await connection.may_send():
                yield await connection.outbox.batch()
                await asyncio.sleep(_LEAST_GAP_SECONDS)
        finally:
            connection.close()

    def handle(self, token: str, commands: bytes) -> None:
        if not self._connection or self._connection.token != token:
            raise WherryError("these orders are for a connection that has ended")
        for command in decode_commands(commands):
            self._connection.handle(command)

    async def receive(self, digest: str, offset: int, piece: bytes) -> str:
        """Gives the reason, if the piece could not be kept."""
        try:
            await asyncio.to_thread(self._blob_cache.receive, digest, offset, piece)
        except WherryError as error:
            return str(error)
        return ""

    async def close(self) -> None:
        if self._connection:
            self._connection.close()
        await self._host.close()


class _Connection:
    def __init__(
        self, token: str, host: ProcessHost, blob_cache: BlobCache, config: EngineConfig
    ) -> None:
        self._config = config
        self.token, self.outbox = token, Outbox[tuple[int, Response]]()
        self._host, self._blobs = host, blob_cache.blobs
        self._leases: dict[int, Lease] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._allowance = asyncio.Semaphore(2 * BATCHES_PER_RECEIPT)

    async def may_send(self) -> bool:
        """Waits until the server is ready for another batch, or the connection is closed."""
        await self._allowance.acquire()
        return bool(self.token)

    def response(self, id: int, response: Response) -> None:
        self.outbox.put((id, response))

    def handle(self, command: Command) -> None:
        match command:
            case Ask():
                self._respond_later(command.id, partial(self._grant, command))
            case Report():
                self._respond_later(command.id, self._statuses)
            case Submit():
                sink = partial(self._pass_on, command.id)
                self._leases[command.id].submit(
                    command.job, sink, command.request_id, command.times_kernels
                )
            case Allow():
                if lease := self._leases.get(command.id):
                    lease.allow(command.deltas)
            case Cancel():
                self._end(command.id)
            case Unload():
                self._host.unload(command.name)
            case Keep():
                self._blobs.keep_only(command.digests)
            case Receipt():
                for _ in range(BATCHES_PER_RECEIPT):
                    self._allowance.release()

    def close(self) -> None:
        self.token = ""
        self._allowance.release()
        for id in {*self._tasks, *self._leases}:
            self._end(id)

    def _end(self, id: int) -> None:
        if task := self._tasks.pop(id, None):
            task.cancel()
        if lease := self._leases.pop(id, None):
            lease.release()

    def _pass_on(self, id: int, event: Event) -> None:
        self.response(id, event)
        if is_last(event):
            self._end(id)

    def _respond_later(self, id: int, work: Callable[[], Coroutine[None, None, Response]]) -> None:
        async def run() -> None:
            try:
                self.response(id, await work())
            except Exception as error:
                if not isinstance(error, WherryError):
                    _log.exception("a request failed")
                self.response(id, Failed.of(error))
            self._tasks.pop(id, None)

        self._tasks[id] = asyncio.create_task(run())

    async def _statuses(self) -> Response:
        return Statuses(await self._host.statuses())

    async def _grant(self, ask: Ask) -> Response:
        if isinstance(request := await asyncio.to_thread(self._request, ask), MissingBlobs):
            return request
        lease = self._leases[ask.id] = self._host.lease(request)
        return await lease.granted()

    def _request(self, ask: Ask) -> LeaseRequest | MissingBlobs:
        model = StoredModel(ask.name, ask.manifest, datetime.now(), self._blobs)
        digests = {layer.digest for layer in model.manifest.blobs}
        if missing := [digest for digest in digests if not self._blobs.find(digest)]:
            return MissingBlobs(missing)
        spec = ModelSpec.of(model, self._config)
        spec.require_runnable()
        keep_alive = None if ask.keep_alive is None else parse_keep_alive(ask.keep_alive)
        return LeaseRequest(spec, ask.options, keep_alive)
