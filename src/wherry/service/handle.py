"""Asks a model for something. Every dialect, and the library, come through here."""

import asyncio
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from wherry.errors import RequestError
from wherry.hosting.host import Lease, LeaseRequest, ModelHost
from wherry.protocol.messages import (
    Detokenize,
    Embedded,
    EmbedRequest,
    Job,
    Request,
    Started,
    Tokenize,
    Tokenized,
)
from wherry.runner.model_spec import ModelSpec
from wherry.service.reply import AsyncReply, Events
from wherry.service.state import RequestState
from wherry.service.trace import JobTrace
from wherry.service.vendors import VendorFetcher
from wherry.units import parse_keep_alive


class ModelHandle:
    """A model, with one request's options."""

    def __init__(
        self,
        host: ModelHost,
        vendors: VendorFetcher,
        spec: ModelSpec,
        state: RequestState,
        options: Mapping[str, object],
        keep_alive: float | str | None,
    ) -> None:
        self.spec = spec
        self.options, warnings = spec.options(options)
        self.warnings = state.warnings + warnings
        self.keep_alive = None if keep_alive is None else parse_keep_alive(keep_alive)
        self.load_ns = 0
        self._host, self._vendors, self._state, self._trace = host, vendors, state, state.trace
        self._trace.model, self._phases_before = spec.label, 0

    @property
    def total_ns(self) -> int:
        """The request's time up to the end of its last job."""
        return self._trace.duration

    async def load(self) -> None:
        (await self._lease(None)).release()

    async def generate(self, request: Request, seed_step: int = 0) -> AsyncReply:
        """`seed_step` tells apart several replies to one seeded request."""
        seed = self.options.seed
        options = (
            self.options if seed == -1 else replace(self.options, seed=(seed + seed_step) % 2**63)
        )
        request = replace(
            request,
            options=options,
            shows_prompt="prompt" in self._trace.extras,
            cache_scope=self._state.cache_scope,
            priority=self._state.priority,
        )
        events = await self._submit(await self._with_defaults(request))
        return AsyncReply(events, await events.expect(Started), self.warnings)

    async def render(self, request: Request) -> Tokenized:
        request = replace(request, options=self.options, render_only=True)
        return await (await self._submit(await self._with_defaults(request))).expect(Tokenized)

    async def embed(
        self, texts: list[str], truncate: bool | None, query: str | None = None
    ) -> Embedded:
        if query == "":
            raise RequestError("query is empty; give the text to rank the documents by")
        self.spec.require("embedding" if query is None else "rerank")
        if not texts:
            await self.load()
            return Embedded([], 0, 0, self.warnings)
        state = self._state
        job = EmbedRequest(texts, self.options, truncate, query, state.cache_scope, state.priority)
        result = await (await self._submit(job)).expect(Embedded)
        return replace(result, warnings=self.warnings + result.warnings)

    async def convert(self, job: Tokenize | Detokenize) -> Tokenized:
        return await (await self._submit(job)).expect(Tokenized)

    async def _with_defaults(self, request: Request) -> Request:
        if request.tools and (self.spec.renderer or self.spec.parser):
            ready = self._vendors.ready_for_tools
            self.spec, notes = await asyncio.to_thread(ready, self.spec, not request.render_only)
            self.warnings += notes
        if request.go_template:
            # Learning what a new template can do means running it.
            request = await asyncio.to_thread(self.spec.apply_defaults, request)
        else:
            request = self.spec.apply_defaults(request)
        chosen = request.template
        source = chosen.source if chosen and chosen.kind in ("jinja", "vendor") else ""
        for key in sorted(key for key in request.template_variables if key not in source):
            if (warning := f"{key} in chat_template_kwargs was not used") not in self.warnings:
                self.warnings.append(warning)
        return request

    async def _lease(self, job: Job | None) -> Lease:
        self.spec.require_runnable()
        lease = self._host.lease(LeaseRequest(self.spec, self.options, self.keep_alive), job)
        self._state.leases.append(lease)
        if not (trace := self._trace).phases:
            trace.mark("parse")
        info = await lease.granted()
        # A request may have several jobs.
        if not self._phases_before:
            if info.load_phases:
                trace.mark("load", info.load_phases)
            self._phases_before, self.load_ns = len(trace.phases), trace.duration
            trace.devices, trace.replica = info.devices, info.replica
        self.warnings += [warning for warning in info.warnings if warning not in self.warnings]
        return lease

    async def _submit(self, job: Job) -> Events:
        lease = await self._lease(job)
        trace, on_gap = self._trace, partial(self._state.on_gap, self.spec.label)
        echoes = isinstance(job, Request) and job.echo
        events = Events(lease, JobTrace(trace, self._phases_before, echoes), on_gap)
        lease.submit(job, events.put, trace.id, "kernels" in trace.extras)
        self._state.add_job(events)
        return events
