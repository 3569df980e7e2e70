"""The routes that show the server's inside."""

import asyncio
import json
import os
import sys
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from wherry.api.asking import read_model
from wherry.api.exchange import Exchange
from wherry.api.ollama.loaded import loaded_models
from wherry.api.watching.watcher import KEPT
from wherry.errors import BusyError, NotFoundError, WherryError
from wherry.messages import Json
from wherry.runner.planning import Question, make_plan

_PAGE_FILES = {"": "text/html", "page.css": "text/css", "page.js": "text/javascript"}
# Whatever a model writes, the page runs no script but its own, and reaches no other server.
_PAGE_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
# Two measurements at once would halve each other.
_measuring = asyncio.Lock()


class _Plan(Question, kw_only=True):
    model: str = ""


async def traces(exchange: Exchange) -> Json:
    return {"traces": [trace.as_json() for trace in exchange.watcher.recent()]}


async def trace(exchange: Exchange) -> Json:
    if found := exchange.watcher.find(id := exchange.request.path_params["id"]):
        return found.as_json(for_caller=id == found.callers_id)
    raise NotFoundError(
        f"there is no trace {id[:40]!r}; the server keeps its last {KEPT}, which /api/traces lists"
    )


async def metrics(exchange: Exchange) -> Response:
    hosting = exchange.hosting
    text = exchange.watcher.metrics.text(await loaded_models(hosting), hosting.loading())
    return Response(text, media_type=CONTENT_TYPE_LATEST)


async def health(_: Exchange) -> Json:
    return {"status": "ok"}


async def readiness(exchange: Exchange) -> Json:
    exchange.hosting.require_place()
    root = exchange.store.root
    if root.exists() and not os.access(root, os.R_OK | os.X_OK):
        raise BusyError(f"the store {root} cannot be read; check its permissions")
    return {"status": "ok"}


async def plan(exchange: Exchange) -> Json:
    body = await exchange.body(_Plan)
    return await asyncio.to_thread(
        lambda: make_plan(read_model(exchange.store, body.model)[1], body)
    )


async def limits(exchange: Exchange) -> Json:
    """In a process of its own, so that the server keeps neither a compiler nor a card's context."""
    async with _measuring:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "wherry.backends.ceilings"),
            stdout=asyncio.subprocess.PIPE,
        )
        output, _ = await process.communicate()
    if process.returncode:
        raise WherryError("this machine's limits could not be measured; see the server's log")
    is_busy = any(model.get("running") for model in await loaded_models(exchange.hosting))
    return dict(json.loads(output)) | {"was_busy": is_busy}


async def page(exchange: Exchange) -> Response:
    if (name := exchange.request.path_params.get("name", "")) not in _PAGE_FILES:
        raise NotFoundError("the page has no such file; open /ui")
    content = files("wherry.api.watching").joinpath("page", name or "index.html").read_bytes()
    headers = {"Content-Security-Policy": _PAGE_POLICY, "Cache-Control": "no-cache"}
    return Response(content, headers=headers, media_type=_PAGE_FILES[name])
