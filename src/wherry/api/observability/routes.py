"""The routes that show the server's inside."""

import asyncio
import json
import os
import sys
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from wherry.api.context import RequestContext
from wherry.api.observability.tracer import KEPT
from wherry.api.ollama.loaded import loaded_models
from wherry.errors import BusyError, NotFoundError, WherryError
from wherry.protocol.messages import Json
from wherry.runner.planning import PlanRequest, make_plan

_PAGE_FILES = {"": "text/html", "page.css": "text/css", "page.js": "text/javascript"}
# Whatever a model writes, the page runs no script but its own, and reaches no other server.
_PAGE_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
# Two measurements at once would halve each other.
_measuring = asyncio.Lock()


class _Plan(PlanRequest, kw_only=True):
    model: str = ""


async def traces(context: RequestContext) -> Json:
    return {"traces": [trace.as_json() for trace in context.tracer.recent()]}


async def trace(context: RequestContext) -> Json:
    if found := context.tracer.find(id := context.request.path_params["id"]):
        return found.as_json(for_caller=id == found.callers_id)
    raise NotFoundError(
        f"there is no trace {id[:40]!r}; the server keeps its last {KEPT}, which /api/traces lists"
    )


async def metrics(context: RequestContext) -> Response:
    host = context.host
    text = context.tracer.metrics.text(await loaded_models(host), host.loading())
    return Response(text, media_type=CONTENT_TYPE_LATEST)


async def health(_: RequestContext) -> Json:
    return {"status": "ok"}


async def readiness(context: RequestContext) -> Json:
    context.host.require_place()
    root = context.store.root
    if root.exists() and not os.access(root, os.R_OK | os.X_OK):
        raise BusyError(f"the store {root} cannot be read; check its permissions")
    return {"status": "ok"}


async def plan(context: RequestContext) -> Json:
    body = await context.body(_Plan)
    local = (m for m in await context.host.statuses() if m.replica is None and not m.size_vram)
    cached = sum({m.pid: m.status.pages.cached for m in local if m.status}.values())
    return await asyncio.to_thread(
        lambda: make_plan(context.service.find(body.model), body, cached)
    )


async def limits(context: RequestContext) -> Json:
    """Measures in another process, so that the server keeps no compiler and no GPU context."""
    async with _measuring:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "wherry.backends.roofline"),
            stdout=asyncio.subprocess.PIPE,
        )
        output, _ = await process.communicate()
    if process.returncode:
        raise WherryError("this machine's limits could not be measured; see the server's log")
    is_busy = any(model.get("running") for model in await loaded_models(context.host))
    return dict(json.loads(output)) | {"was_busy": is_busy}


async def page(context: RequestContext) -> Response:
    if (name := context.request.path_params.get("name", "")) not in _PAGE_FILES:
        raise NotFoundError("the page has no such file; open /ui")
    content = files("wherry.api.observability").joinpath("page", name or "index.html").read_bytes()
    headers = {"Content-Security-Policy": _PAGE_POLICY, "Cache-Control": "no-cache"}
    return Response(content, headers=headers, media_type=_PAGE_FILES[name])
