"""Asks a stored model for something. Every dialect comes through here."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from wherry.api.context import RequestContext
from wherry.api.observability.trace import JobTrace
from wherry.errors import WherryError
from wherry.hosting.host import Lease, LeaseRequest
from wherry.protocol.messages import (
    Delta,
    Detokenize,
    Embedded,
    EmbedRequest,
    Event,
    Failed,
    Finished,
    Job,
    Request,
    Started,
    Timed,
    Tokenize,
    Tokenized,
    is_last,
    join_deltas,
)
from wherry.runner.model_spec import ModelSpec
from wherry.store.names import ModelName
from wherry.store.store import Store
from wherry.store.stored import StoredModel
from wherry.units import parse_keep_alive

E = TypeVar("E", Started, Embedded, Tokenized)


class Events:
    def __init__(self, lease: Lease, job: JobTrace, note_gap: Callable[[float], None]) -> None:
        self._lease, self._job, self._note_gap = lease, job, note_gap
        self._queue: asyncio.Queue[Event] = asyncio.Queue()

    def put(self, event: Event) -> None:
        if (gap := self._job.see(event)) is not None:
            self._note_gap(gap / 1e9)
        if not isinstance(event, Timed):
            self._queue.put_nowait(event)
        # The model is free from here on, however slowly the client reads.
        if is_last(event):
            self._lease.release()

    async def next(self) -> Event:
        if self._queue.qsize() > 1:
            # A backlog would otherwise be written out with no turn for other requests.
            await asyncio.sleep(0)
        if isinstance(event := await self._queue.get(), Failed):
            raise event.error()
        return event

    async def expect(self, kind: type[E]) -> E:
        event = await self.next()
        assert isinstance(event, kind)
        return event


class Reply:
    """A generation that has been accepted. `finished` is set once its deltas have been read."""

    finished: Finished

    def __init__(self, events: Events, started: Started, warnings: list[str]) -> None:
        self.prompt_tokens = started.prompt_tokens
        self.has_calls = False
        self._events, self._warnings = events, warnings

    @property
    def warnings(self) -> list[str]:
        return self._warnings + self.finished.warnings

    async def __aiter__(self) -> AsyncIterator[Delta]:
        while isinstance(event := await self._events.next(), Delta):
            self.has_calls = self.has_calls or bool(event.tool_calls)
            if broken := [piece.name for piece in event.call_pieces if piece.state == "broken"]:
                warning = f"a call of {broken[0]} broke off, and is given only as text"
                self._warnings = [*self._warnings, warning]
            yield event
        assert isinstance(event, Finished)
        self.finished = event

    async def whole(self) -> Delta:
        return join_deltas([delta async for delta in self])


class ModelHandle:
    """A model, with one request's options."""

    def __init__(
        self,
        context: RequestContext,
        model: StoredModel,
        spec: ModelSpec,
        options: Mapping[str, object],
        keep_alive: float | str | None,
    ) -> None:
        self.model, self.spec = model, spec
        self.options, warnings = spec.options(options)
        self.warnings = context.warnings + warnings
        self.keep_alive = None if keep_alive is None else parse_keep_alive(keep_alive)
        self.load_ns = 0
        self._context, self._trace = context, context.trace
        self._trace.model, self._phases_before = spec.label, 0

    @classmethod
    async def named(
        cls,
        context: RequestContext,
        name: str,
        options: Mapping[str, object] | None = None,
        keep_alive: float | str | None = None,
    ) -> "ModelHandle":
        model, spec = await asyncio.to_thread(read_model, context.store, name)
        return cls(context, model, spec, options or {}, keep_alive)

    @property
    def total_ns(self) -> int:
        """Up to the end of the last job."""
        return self._trace.duration

    async def load(self) -> None:
        (await self._lease(None)).release()

    async def generate(self, request: Request, seed_step: int = 0) -> Reply:
        """`seed_step` tells apart several replies to one seeded request."""
        seed = self.options.seed
        options = (
            self.options if seed == -1 else replace(self.options, seed=(seed + seed_step) % 2**63)
        )
        request = replace(
            request,
            options=options,
            shows_prompt="prompt" in self._trace.extras,
            cache_scope=self._context.cache_scope,
        )
        events = await self._submit(await self._completed(request))
        return Reply(events, await events.expect(Started), self.warnings)

    async def render(self, request: Request) -> Tokenized:
        request = replace(request, options=self.options, render_only=True)
        return await (await self._submit(await self._completed(request))).expect(Tokenized)

    async def embed(
        self, texts: list[str], truncate: bool | None, query: str | None = None
    ) -> Embedded:
        self.spec.require("embedding" if query is None else "rerank")
        if not texts:
            await self.load()
            return Embedded([], 0, 0, self.warnings)
        job = EmbedRequest(texts, self.options, truncate, query, self._context.cache_scope)
        result = await (await self._submit(job)).expect(Embedded)
        return replace(result, warnings=self.warnings + result.warnings)

    async def convert(self, job: Tokenize | Detokenize) -> Tokenized:
        return await (await self._submit(job)).expect(Tokenized)

    async def _completed(self, request: Request) -> Request:
        if request.tools and (self.spec.renderer or self.spec.parser):
            ready = self.spec.ready_for_tools
            self.spec, notes = await asyncio.to_thread(ready, not request.render_only)
            self.warnings += notes
        if request.template:
            # Learning what a new template can do means running it.
            return await asyncio.to_thread(self.spec.complete, request)
        return self.spec.complete(request)

    async def _lease(self, job: Job | None) -> Lease:
        request = LeaseRequest(self.model, self.spec, self.options, self.keep_alive)
        lease = self._context.host.lease(request, job)
        self._context.resources.callback(lease.release)
        self._context.leases.append(lease)
        if not (trace := self._trace).phases:
            trace.mark("parse")
        grant = await lease.granted()
        # A request may have several jobs.
        if not self._phases_before:
            if grant.load_phases:
                trace.mark("load", grant.load_phases)
            self._phases_before, self.load_ns = len(trace.phases), trace.duration
            trace.devices, trace.replica = grant.devices, grant.replica
        self.warnings += [warning for warning in grant.warnings if warning not in self.warnings]
        return lease

    async def _submit(self, job: Job) -> Events:
        lease = await self._lease(job)
        trace, gaps = self._trace, self._context.tracer.metrics.gaps
        events = Events(
            lease, JobTrace(trace, self._phases_before), gaps.labels(trace.model).observe
        )
        lease.submit(job, events.put, trace.id, "kernels" in trace.extras)
        return events


def read_model(store: Store, name: str) -> tuple[StoredModel, ModelSpec]:
    """Reads files, so it is called off the event loop."""
    model = store.get(ModelName.parse(name))
    spec = ModelSpec.of(model)
    _ = spec.capabilities
    with suppress(WherryError):  # A request that would load it is told.
        spec.require_runnable()
    return model, spec
