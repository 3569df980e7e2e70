"""Gives every request an id and a trace, and keeps the recent ones."""

import json
import logging
import re
from collections import OrderedDict
from itertools import islice
from typing import TYPE_CHECKING

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wherry.api.observability.metrics import Metrics
from wherry.api.observability.trace import HEADER, HttpTrace

if TYPE_CHECKING:
    from wherry.api.observability.otel import SpanSender

_log = logging.getLogger("wherry.requests")
# Of each kind: requests to models, and others, which polling would soon push them out with.
KEPT = 256
_MOST_PATH = 200
_POLLED = ("/api/ps", "/api/traces", "/metrics", "/healthz", "/readyz", "/ui")


class Tracer:
    def __init__(self, sends_spans: bool) -> None:
        self.metrics = Metrics()
        self._open: dict[str, HttpTrace] = {}
        self._ended: dict[bool, OrderedDict[str, HttpTrace]] = {
            True: OrderedDict(),
            False: OrderedDict(),
        }
        self._sender = _span_sender() if sends_spans else None

    def find(self, id: str) -> HttpTrace | None:
        """A response's id, such as chatcmpl-ID, will do too."""
        id = re.split("[-_]", id)[-1]
        traces = (trace for kept in (self._open, *self._ended.values()) for trace in kept.values())
        return next((trace for trace in traces if id in (trace.id, trace.callers_id)), None)

    def recent(self, limit: int) -> list[HttpTrace]:
        """The requests to models that are open, and the last so many to end, the newest first."""
        ended = islice(reversed(self._ended[True].values()), limit)
        traces = [*ended, *(trace for trace in self._open.values() if trace.is_listed)]
        return sorted(traces, key=lambda trace: -trace.arrived_ns)

    def close(self) -> None:
        if self._sender:
            self._sender.close()

    def around(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await self._watch(app, scope, receive, send)
            else:
                await app(scope, receive, send)

        return watched

    async def _watch(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        extras = frozenset(headers.get(HEADER, "").lower().replace(",", " ").split())
        trace = scope["trace"] = HttpTrace(scope["method"], scope["path"][:_MOST_PATH], extras)
        self._open[trace.id], status = trace, 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                # OpenAI's client reads the first, and Anthropic's the second.
                for name in ("X-Request-Id", "Request-Id"):
                    MutableHeaders(scope=message)[name] = trace.callers_id
                status = message["status"]
            elif not message.get("more_body"):
                # Before the client can ask for it. A stream's failure comes after its status.
                trace.status = status if status >= 400 or trace.status == 499 else trace.status
                self._end(trace, headers)
            await send(message)

        try:
            await app(scope, receive, send_with_id)
        finally:
            self._end(trace, headers)

    def _end(self, trace: HttpTrace, headers: Headers) -> None:
        if not self._open.pop(trace.id, None):
            return
        trace.close()
        kept = self._ended[trace.is_listed]
        kept[trace.id] = trace
        if len(kept) > KEPT:
            kept.popitem(last=False)
        self.metrics.count(trace)
        is_polled = trace.method in ("GET", "HEAD") and trace.path.startswith(_POLLED)
        if _log.isEnabledFor(level := logging.DEBUG if is_polled else logging.INFO):
            phases = {"phases": {phase.name: phase.duration for phase in trace.phases}}
            _log.log(level, "%s", json.dumps(trace.summary() | phases))
        if self._sender and not is_polled:
            self._sender.send(trace, headers)


def _span_sender() -> "SpanSender | None":
    try:
        from wherry.api.observability.otel import SpanSender
    except ImportError:
        _log.warning('an OTLP endpoint is set, but spans are not sent; run pip install ".[otel]"')
        return None
    return SpanSender()
