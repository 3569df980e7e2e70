"""Changes to the store: blobs, create, copy, delete, pull and push."""

import asyncio
import hashlib
import threading
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import msgspec
from starlette.responses import Response

from wherry.api.exchange import Exchange, Result, Stream
from wherry.api.ollama.wire import ModelBody, present
from wherry.errors import NotFoundError, RequestError
from wherry.messages import Json
from wherry.store.blobs import file_name
from wherry.store.create import Blueprint
from wherry.store.create import create as create_model
from wherry.store.names import ModelName
from wherry.store.progress import WARNING, Report, Status
from wherry.store.pull import pull as pull_model
from wherry.store.push import push as push_model
from wherry.store.store import Store


class _Create(Blueprint, kw_only=True):
    model: str = ""
    name: str = ""
    stream: bool = True
    adapters: Any = None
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


async def blob(exchange: Exchange) -> Response:
    blobs, request = exchange.store.blobs, exchange.request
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


async def create(exchange: Exchange) -> Result:
    body = await exchange.body(_Create)
    name = ModelName.parse(body.model or body.name)
    if body.adapters:
        raise RequestError("adapters are not supported yet; leave them out")
    if body.modelfile and not (body.parent or body.files):
        raise RequestError("the field modelfile is retired; give `from` or `files`, or use the CLI")
    body.quantize = body.quantize or body.quantization
    await asyncio.to_thread(body.check)
    return await _run(exchange, partial(_create, exchange.store, name, body), body.stream)


def _create(store: Store, name: ModelName, blueprint: Blueprint, report: Report) -> None:
    for source in map(ModelName.parse, filter(None, (blueprint.parent, blueprint.draft))):
        try:
            store.get(source)
        except NotFoundError:
            pull_model(store, source, report)
    create_model(store, name, blueprint, report)
    store.tidy()


async def copy(exchange: Exchange) -> Response:
    body, store = await exchange.body(_Copy), exchange.store
    source, destination = ModelName.parse(body.source), ModelName.parse(body.destination)
    await asyncio.to_thread(store.copy, source, destination)
    return Response()


async def delete(exchange: Exchange) -> Response:
    name = ModelName.parse((await exchange.body(ModelBody)).model)
    await asyncio.to_thread(exchange.store.delete, name)
    exchange.hosting.unload(name)
    return Response()


async def pull(exchange: Exchange) -> Result:
    body = await exchange.body(_Transfer)
    job = partial(pull_model, exchange.store, ModelName.parse(body.model), insecure=body.insecure)
    return await _run(exchange, job, body.stream)


async def push(exchange: Exchange) -> Result:
    body = await exchange.body(_Transfer)
    job = partial(push_model, exchange.store, ModelName.parse(body.model), insecure=body.insecure)
    return await _run(exchange, job, body.stream)


async def _run(exchange: Exchange, job: Callable[[Report], None], stream: bool) -> Result:
    lines = _statuses(exchange, job)
    if stream:
        return Stream(lines)
    warnings = [line["status"] async for line in lines if line["status"].startswith(WARNING)]
    return {"status": "success", **present(warnings=[w.removeprefix(WARNING) for w in warnings])}


async def _statuses(exchange: Exchange, job: Callable[[Report], None]) -> AsyncIterator[Json]:
    """The job has a thread of its own, and stops at its next report once the client has left."""
    loop, is_abandoned = asyncio.get_running_loop(), threading.Event()
    reports: asyncio.Queue[Status | Exception | None] = asyncio.Queue()
    exchange.resources.callback(is_abandoned.set)

    def report(item: Status | Exception | None) -> None:
        if not is_abandoned.is_set():
            loop.call_soon_threadsafe(reports.put_nowait, item)
        elif isinstance(item, Status):
            raise _Abandoned

    def work() -> None:
        try:
            for warning in exchange.warnings:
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
    yield {"status": "success"}
