"""Answers one HTTP request from start to end: its reply, its errors, and a client that leaves."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from wherry.api.backpressure import backpressure
from wherry.api.context import RequestContext, ServerState
from wherry.api.statuses import STATUSES, Failure
from wherry.errors import WherryError, out_of_files
from wherry.protocol.messages import Failed, Json

_log = logging.getLogger(__name__)
HEARTBEAT_SECONDS = 5.0
# The SDKs would otherwise try any status from 500 on again.
_HEADERS = {
    STATUSES["busy"]: {"Retry-After": "1"},
    STATUSES["no_room"]: {"x-should-retry": "false"},
}


@dataclass(frozen=True)
class Dialect:
    """The way in which one family of routes writes streams and errors."""

    media_type: str
    line: Callable[[Json], bytes]
    error: Callable[[Failure], Json]
    ending: bytes = b""


@dataclass(frozen=True)
class Stream:
    lines: AsyncIterator[Json]
    # For a request that has been accepted: a line that says nothing, so that its client waits on.
    heartbeat: Callable[[], Json | bytes] | None = None
    # The last line after a failure, if it is not the dialect's usual error.
    error: Callable[[Failure], Json] | None = None


Result = Json | Response | Stream
Handler = Callable[[RequestContext], Awaitable[Result]]


def encoded(value: object) -> msgspec.Raw:
    """A part of a document, encoded ahead so that a large document is not encoded all at once."""
    return msgspec.Raw(msgspec.json.encode(value))


def json_response(document: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(document), status, _HEADERS.get(status), "application/json")


@dataclass(frozen=True)
class Endpoint:
    handler: Handler
    dialect: Dialect
    server: ServerState

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        context = RequestContext(request, self.server)
        handling = asyncio.create_task(self._answer(context, send))
        watching = asyncio.create_task(_until_gone(context))
        try:
            await asyncio.wait((handling, watching), return_when=asyncio.FIRST_COMPLETED)
        finally:
            handling.cancel()
            watching.cancel()
            await asyncio.wait((handling,))
            await context.resources.aclose()

    async def _answer(self, context: RequestContext, send: Send) -> None:
        request = context.request
        try:
            async with self.server.shutdown.until_closed():
                result = await self.handler(context)
                if isinstance(result, Stream):
                    result = await _once_begun(result, context)
            if isinstance(result, Stream):
                await self._stream(result, send, context)
                return
        except ClientDisconnect:
            return
        except Exception as error:
            failure = _failure(error)
            _log.info("%s failed: %s", context.trace.id, failure.message)
            context.trace.fail(failure)
            result = json_response(self.dialect.error(failure), failure.status)
        response = result if isinstance(result, Response) else json_response(result)
        await response(request.scope, request.receive, send)

    async def _stream(self, stream: Stream, send: Send, context: RequestContext) -> None:
        dialect, is_quiet = self.dialect, True

        async def write(data: bytes, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": not is_last})

        async def keep_awake(heartbeat: Callable[[], Json | bytes]) -> None:
            nonlocal is_quiet
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                if is_quiet:
                    beat = heartbeat()
                    await write(beat if isinstance(beat, bytes) else dialect.line(beat))
                is_quiet = True

        headers = [(b"content-type", dialect.media_type.encode()), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        beating = stream.heartbeat and asyncio.create_task(keep_awake(stream.heartbeat))
        try:
            async with self.server.shutdown.until_closed(), backpressure(context.state) as pressure:
                async for item in stream.lines:
                    is_quiet = False
                    await pressure.give(write(dialect.line(item)))
            last = dialect.ending
        except Exception as error:
            failure = _failure(error)
            last = dialect.line((stream.error or dialect.error)(failure))
            context.trace.fail(failure)
        finally:
            if beating:
                beating.cancel()
        await write(last, is_last=True)


async def _once_begun(stream: Stream, context: RequestContext) -> Stream:
    """Waits for a stream's first line, until which a failure can still have its own status.

    A stream that has heartbeats waits only briefly for that.
    """
    first = asyncio.ensure_future(anext(stream.lines))
    context.resources.callback(first.cancel)
    await asyncio.wait((first,), timeout=HEARTBEAT_SECONDS / 5 if stream.heartbeat else None)
    if first.done():
        first.result()

    async def lines() -> AsyncIterator[Json]:
        yield await first
        async for line in stream.lines:
            yield line

    return replace(stream, lines=lines())


async def _until_gone(context: RequestContext) -> None:
    await context.is_read.wait()
    while (await context.request.receive())["type"] != "http.disconnect":
        pass


def _failure(error: Exception) -> Failure:
    if not isinstance(error, WherryError) and not out_of_files(error):
        _log.error("a request failed", exc_info=error)
    failed = Failed.of(error)
    return Failure(failed.message, STATUSES[failed.code])
