"""A replica: a residency on some node, which obeys the server. It knows nothing of Ray."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from datetime import datetime
from functools import partial

from wherry.cluster.copies import Copies
from wherry.cluster.outbox import Outbox
from wherry.cluster.protocol import (
    BATCHES_PER_RECEIPT,
    UNASKED,
    Answer,
    Ask,
    Greeting,
    Keep,
    Lacking,
    LoadTimed,
    Occupants,
    Order,
    Receipt,
    Unload,
    decode_orders,
)
from wherry.errors import WherryError
from wherry.messages import Event, Failed, is_last
from wherry.residency.hosting import Claim, Lease
from wherry.residency.residency import Residency
from wherry.runner.profile import Profile
from wherry.runner.protocol import Cancel, Pause, Report, Submit
from wherry.store.stored import StoredModel
from wherry.units import parse_keep_alive

_log = logging.getLogger(__name__)
# Without it, a small model would spend its cores on sending a batch for each token.
_LEAST_GAP_SECONDS = 0.005


class Replica:
    """The server reaches it through one line at a time. Its models outlast a line."""

    def __init__(self, copies: Copies, node: str) -> None:
        self._copies, self._node = copies, node
        self._residency = Residency()
        self._line: _Line | None = None

    async def answers(self, token: str) -> AsyncIterator[bytes]:
        if self._line:
            self._line.close()
        line = self._line = _Line(token, self._residency, self._copies)
        try:
            await self._residency.open(lambda *load: line.answer(UNASKED, LoadTimed(*load)))
            line.answer(UNASKED, Greeting(self._node))
            while await line.may_send():
                yield await line.outbox.batch()
                await asyncio.sleep(_LEAST_GAP_SECONDS)
        finally:
            line.close()

    def obey(self, token: str, orders: bytes) -> None:
        if not self._line or self._line.token != token:
            raise WherryError("these orders are for a line that has ended")
        for order in decode_orders(orders):
            self._line.obey(order)

    async def receive(self, digest: str, offset: int, piece: bytes) -> str:
        """Gives the reason, if the piece could not be kept."""
        try:
            await asyncio.to_thread(self._copies.receive, digest, offset, piece)
        except WherryError as error:
            return str(error)
        return ""

    async def close(self) -> None:
        if self._line:
            self._line.close()
        await self._residency.close()


class _Line:
    def __init__(self, token: str, residency: Residency, copies: Copies) -> None:
        self.token, self.outbox = token, Outbox[tuple[int, Answer]]()
        self._residency, self._blobs = residency, copies.blobs
        self._leases: dict[int, Lease] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._allowance = asyncio.Semaphore(2 * BATCHES_PER_RECEIPT)

    async def may_send(self) -> bool:
        """Waits until the server is ready for another batch, or the line is closed."""
        await self._allowance.acquire()
        return bool(self.token)

    def answer(self, id: int, answer: Answer) -> None:
        self.outbox.put((id, answer))

    def obey(self, order: Order) -> None:
        match order:
            case Ask():
                self._answer_later(order.id, partial(self._grant, order))
            case Report():
                self._answer_later(order.id, self._occupants)
            case Submit():
                sink = partial(self._pass_on, order.id)
                self._leases[order.id].submit(
                    order.job, sink, order.request_id, order.times_kernels
                )
            case Pause():
                if lease := self._leases.get(order.id):
                    lease.pause(order.is_paused)
            case Cancel():
                self._end(order.id)
            case Unload():
                self._residency.unload(order.name)
            case Keep():
                self._blobs.keep_only(order.digests)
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
        self.answer(id, event)
        if is_last(event):
            self._end(id)

    def _answer_later(self, id: int, work: Callable[[], Coroutine[None, None, Answer]]) -> None:
        async def run() -> None:
            try:
                self.answer(id, await work())
            except Exception as error:
                if not isinstance(error, WherryError):
                    _log.exception("a request failed")
                self.answer(id, Failed.of(error))
            self._tasks.pop(id, None)

        self._tasks[id] = asyncio.create_task(run())

    async def _occupants(self) -> Answer:
        return Occupants(await self._residency.occupants())

    async def _grant(self, ask: Ask) -> Answer:
        if isinstance(claim := await asyncio.to_thread(self._claim, ask), Lacking):
            return claim
        lease = self._leases[ask.id] = self._residency.lease(claim)
        return await lease.granted()

    def _claim(self, ask: Ask) -> Claim | Lacking:
        model = StoredModel(ask.name, ask.manifest, datetime.now(), self._blobs)
        digests = {layer.digest for layer in model.manifest.blobs}
        if lacking := [digest for digest in digests if not self._blobs.find(digest)]:
            return Lacking(lacking)
        profile = Profile.of(model)
        profile.require_runnable()
        keep_alive = None if ask.keep_alive is None else parse_keep_alive(ask.keep_alive)
        return Claim(model, profile, ask.options, keep_alive)
