"""The server's end of one replica."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Protocol

from wherry.cluster.outbox import Outbox
from wherry.cluster.protocol import (
    BATCHES_PER_RECEIPT,
    SILENCE_SECONDS,
    UNASKED,
    Command,
    Greeting,
    Keep,
    LoadTimed,
    Receipt,
    Response,
    decode_responses,
)
from wherry.errors import WherryError
from wherry.hosting.host import OnLoaded
from wherry.store.store import Store

_log = logging.getLogger(__name__)
_PIECE_BYTES = 16 << 20
_RETRY_SECONDS = 1
# Two beats have been missed.
_QUIET_SECONDS = 5


class Remote(Protocol):
    """The methods of a `Replica`, wherever it is."""

    def responses(self, token: str) -> AsyncGenerator[bytes, None]: ...

    async def handle(self, token: str, commands: bytes) -> None: ...

    async def receive(self, digest: str, offset: int, piece: bytes) -> str: ...


class LostError(WherryError):
    """The replica has gone. Another may do."""


class ReplicaClient:
    """Finds its replica again whenever that is lost. Until then, `node` is None."""

    def __init__(self, number: int, remote: Remote, store: Store) -> None:
        self.number, self._remote, self._store = number, remote, store
        self.node: str | None = None
        self._heard_at = 0.0
        self._outbox = Outbox[Command]()
        self._ids = itertools.count(UNASKED + 1)
        self._sinks: dict[int, Callable[[Response | LostError], None]] = {}
        self._transfers: dict[str, asyncio.Task[None]] = {}

    @property
    def is_quiet(self) -> bool:
        return time.perf_counter() - self._heard_at > _QUIET_SECONDS

    def send(self, command: Command) -> None:
        if self.node:
            self._outbox.put(command)

    def listen(self, sink: Callable[[Response | LostError], None]) -> int:
        """Gives the id for commands whose responses go to `sink`."""
        self._sinks[id := next(self._ids)] = sink
        if not self.node:
            self._sinks.pop(id)(self._loss())
        return id

    def ignore(self, id: int) -> None:
        self._sinks.pop(id, None)

    async def prune(self) -> None:
        """Has the node remove its copies of blobs that are no longer in the store."""
        models = await asyncio.to_thread(self._store.all)
        self.send(Keep({layer.digest for model in models for layer in model.manifest.blobs}))

    async def copy(self, digest: str) -> None:
        """Requests that need the same blob share one transfer, which outlasts them."""
        if not self.node:
            raise self._loss()
        if not (transfer := self._transfers.get(digest)) or transfer.done():
            transfer = self._transfers[digest] = asyncio.create_task(self._copy(digest))
        await asyncio.wait((transfer,))
        if transfer.cancelled():
            raise self._loss()
        transfer.result()

    async def keep_up(
        self, on_change: Callable[["ReplicaClient"], None], on_loaded: OnLoaded
    ) -> None:
        while True:
            token, self._outbox = secrets.token_hex(8), Outbox()
            try:
                async with asyncio.TaskGroup() as tasks:
                    await self._read(token, tasks, on_change, on_loaded)
            except ExceptionGroup as group:
                if self.node:
                    cause = _cause(group.exceptions[0])
                    _log.error("replica %d on %s was lost: %s", self.number, self.node, cause)
            finally:
                self._drop()
            on_change(self)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _read(
        self,
        token: str,
        tasks: asyncio.TaskGroup,
        on_change: Callable[["ReplicaClient"], None],
        on_loaded: OnLoaded,
    ) -> None:
        async with aclosing(self._remote.responses(token)) as batches:
            for count in itertools.count(1):
                async with asyncio.timeout(SILENCE_SECONDS):
                    batch = await anext(batches)
                self._heard_at = time.perf_counter()
                if count % BATCHES_PER_RECEIPT == 0:
                    self.send(Receipt())
                for id, response in decode_responses(batch):
                    if isinstance(response, Greeting):
                        self.node = response.node
                        tasks.create_task(self._write(token))
                        tasks.create_task(self.prune())
                        _log.info("replica %d is ready on %s", self.number, self.node)
                        on_change(self)
                    elif isinstance(response, LoadTimed):
                        on_loaded(response.model, response.seconds)
                    elif sink := self._sinks.get(id):
                        sink(response)

    async def _write(self, token: str) -> None:
        """Sends one call at a time, since Ray Serve does not keep calls in order."""
        while True:
            await self._remote.handle(token, await self._outbox.batch())

    def _drop(self) -> None:
        self.node = None
        for transfer in self._transfers.values():
            transfer.cancel()
        sinks, self._sinks, self._transfers = self._sinks, {}, {}
        for sink in sinks.values():
            sink(self._loss())

    async def _copy(self, digest: str) -> None:
        _log.debug("sending %s to replica %d", digest, self.number)
        await self.prune()
        with self._store.blobs.path(digest).open("rb") as file:
            while True:
                offset, piece = file.tell(), await asyncio.to_thread(file.read, _PIECE_BYTES)
                try:
                    problem = await self._remote.receive(digest, offset, piece)
                except Exception as error:
                    raise self._loss() from error
                if problem:
                    raise WherryError(f"replica {self.number} on {self.node}: {problem}")
                if not piece:
                    return

    def _loss(self) -> LostError:
        return LostError(f"replica {self.number} was lost; try again, and another will answer")


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"it was silent for {SILENCE_SECONDS} s"
    return repr(error).partition("\\n")[0][:200]
