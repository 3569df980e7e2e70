"""Changes to the store: blobs, create, copy, delete, pull and push."""

import asyncio
import hashlib
import threading
from collections.abc import AsyncIterator, Callable
from functools import partial

import msgspec
from starlette.responses import Response

from wherry.api.context import RequestContext
from wherry.api.endpoint import Result, Stream
from wherry.api.ollama.wire import present
from wherry.errors import NotFoundError, RequestError
from wherry.protocol.bodies import ModelBody
from wherry.protocol.messages import Json
from wherry.store.blobs import file_name
from wherry.store.create import CreateRequest
from wherry.store.create import create as create_model
from wherry.store.names import ModelName
from wherry.store.progress import WARNING, Report, Status
from wherry.store.pull import pull as pull_model
from wherry.store.push import push as push_model
from wherry.store.store import Store

# A deletion waits this long for the disk to be free. Open requests may keep the model for longer.
_SECONDS_TO_FREE = 5


class _Create(CreateRequest, kw_only=True):
    model: str = ""
    name: str = ""
    stream: bool = True
    # Older clients' spellings.
    quantization: str | None = None
    modelfile: str = ""


class _Copy(msgspec.Struct):
    source: str
    destination: str


class _Transfer(ModelBody, kw_only=True):
    insecure: bool = False
    stream: bool = True


class _Abandoned(Exception):
    pass


async def blob(context: RequestContext) -> Response:
    blobs, request = context.store.blobs, context.request
    digest = file_name(request.path_params["digest"]).replace("-", ":")
    # A damaged one counts as absent, so that the upload replaces it.
    is_there = await asyncio.to_thread(blobs.is_intact, digest)
    if request.method == "HEAD":
        return Response(status_code=200 if is_there else 404)
    if is_there:
        # A client that is still sending would meet a closed connection, and never see the reply.
        async for _ in request.stream():
            pass
        return Response()
    with blobs.scratch() as path:
        found = hashlib.sha256()
        with path.open("wb") as file:
            async for piece in request.stream():
                found.update(piece)
                file.write(piece)
        if digest != f"sha256:{found.hexdigest()}":
            raise RequestError(
                f"digest mismatch: the upload is sha256:{found.hexdigest()}; send it again"
            )
        await asyncio.to_thread(blobs.add_file, path, digest)
    return Response(status_code=201)


async def create(context: RequestContext) -> Result:
    body = await context.body(_Create)
    name = ModelName.parse(body.model or body.name)
    if body.modelfile and not (body.parent or body.files):
        raise RequestError("the field modelfile is retired; give `from` or `files`, or use the CLI")
    body.quantize = body.quantize or body.quantization
    await asyncio.to_thread(body.check)
    return await _run(context, partial(_create, context.store, name, body), body.stream)


def _create(store: Store, name: ModelName, request: CreateRequest, report: Report) -> None:
    for source in map(ModelName.parse, filter(None, (request.parent, request.draft))):
        try:
            store.get(source)
        except NotFoundError:
            pull_model(store, source, report)
    create_model(store, name, request, report)
    store.tidy()


async def copy(context: RequestContext) -> Response:
    body, store = await context.body(_Copy), context.store
    source, destination = ModelName.parse(body.source), ModelName.parse(body.destination)
    await asyncio.to_thread(store.copy, source, destination)
    context.reclaimer.start(context.service)
    return Response()


async def delete(context: RequestContext) -> Response:
    name = ModelName.parse((await context.body(ModelBody)).model)
    await asyncio.to_thread(context.service.delete, name)
    context.host.unload(name)
    await asyncio.wait([context.reclaimer.start(context.service)], timeout=_SECONDS_TO_FREE)
    return Response()


async def pull(context: RequestContext) -> Result:
    body = await context.body(_Transfer)
    job = partial(pull_model, context.store, ModelName.parse(body.model), insecure=body.insecure)
    return await _run(context, job, body.stream)


async def push(context: RequestContext) -> Result:
    body = await context.body(_Transfer)
    job = partial(push_model, context.store, ModelName.parse(body.model), insecure=body.insecure)
    return await _run(context, job, body.stream)


async def _run(context: RequestContext, job: Callable[[Report], None], stream: bool) -> Result:
    lines = _statuses(context, job)
    if stream:
        return Stream(lines)
    warnings = [line["status"] async for line in lines if line["status"].startswith(WARNING)]
    return {"status": "success", **present(warnings=[w.removeprefix(WARNING) for w in warnings])}


async def _statuses(context: RequestContext, job: Callable[[Report], None]) -> AsyncIterator[Json]:
    """Runs a job on a thread of its own, which stops at a report once the client has left."""
    loop, is_abandoned = asyncio.get_running_loop(), threading.Event()
    reports: asyncio.Queue[Status | Exception | None] = asyncio.Queue()
    context.resources.callback(is_abandoned.set)

    def report(item: Status | Exception | None) -> None:
        if not is_abandoned.is_set():
            loop.call_soon_threadsafe(reports.put_nowait, item)
        elif isinstance(item, Status):
            raise _Abandoned

    def work() -> None:
        try:
            for warning in context.state.warnings:
                report(Status(WARNING + warning))
            job(report)
            report(None)
        except Exception as error:
            report(error)

    threading.Thread(target=work, name="wherry-store").start()
    while item := await reports.get():
        if isinstance(item, Exception):
            raise item
        yield msgspec.to_builtins(item)
    context.reclaimer.start(context.service)
    yield {"status": "success"}
