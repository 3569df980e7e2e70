"""One request's hold on a model in a replica."""

import asyncio
import math
from collections.abc import Callable

from msgspec.structs import replace

from wherry.cluster.link import Link, LostError
from wherry.cluster.protocol import Answer, Ask, Lacking
from wherry.errors import WherryError
from wherry.messages import Event, Failed, Job, is_last
from wherry.residency.hosting import Claim, Grant
from wherry.runner.protocol import Cancel, Pause, Submit


class ReplicaLease:
    def __init__(self, link: Link, claim: Claim, let_go: Callable[["ReplicaLease"], None]) -> None:
        self.replica, self.label, self.is_granted = link.number, claim.profile.label, False
        self._link, self._claim, self._let_go = link, claim, let_go
        self._early = asyncio.Queue[Answer | LostError]()
        self._sink: Callable[[Event], None] | None = None
        self._id, self._is_open = link.listen(self._hear), True

    async def granted(self) -> Grant:
        answer = await self._ask()
        if isinstance(answer, Lacking):
            for digest in answer.digests:
                await self._link.copy(digest)
            answer = await self._ask()
        if not isinstance(answer, Grant):
            raise WherryError(f"{self.label} changed while it was being sent; try again")
        self.is_granted = True
        return replace(answer, replica=self.replica)

    def submit(
        self, job: Job, sink: Callable[[Event], None], request_id: str, times_kernels: bool
    ) -> None:
        self._sink = sink
        if self._early.empty():
            self._link.send(Submit(self._id, job, request_id, times_kernels))
        else:
            self._hear(self._early.get_nowait())

    def pause(self, is_paused: bool) -> None:
        self._link.send(Pause(self._id, is_paused))

    def release(self) -> None:
        if self._is_open:
            self._link.send(Cancel(self._id))
        self._is_open = False
        self._link.ignore(self._id)
        self._let_go(self)

    async def _ask(self) -> Answer:
        model, _, options, keep_alive = self._claim
        seconds = -1 if keep_alive == math.inf else keep_alive
        self._link.send(Ask(self._id, model.name, model.manifest_bytes, options, seconds))
        if isinstance(answer := await self._early.get(), LostError):
            raise answer
        if isinstance(answer, Failed):
            raise answer.error()
        return answer

    def _hear(self, answer: Answer | LostError) -> None:
        if not self._sink:
            self._early.put_nowait(answer)
            return
        event = Failed.of(answer) if isinstance(answer, LostError) else answer
        assert isinstance(event, Event)
        self._is_open = not is_last(event)
        self._sink(event)
