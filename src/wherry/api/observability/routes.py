"""The routes that show the server's inside."""

import asyncio
import json
import os
import re
import sys
from datetime import datetime

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from wherry.api.context import RequestContext
from wherry.api.observability.page import page_file
from wherry.api.observability.tracer import KEPT
from wherry.api.ollama.loaded import loaded_models
from wherry.errors import BusyError, NotFoundError, RequestError, WherryError
from wherry.protocol.messages import Json
from wherry.runner.planning import Planner, PlanRequest
from wherry.store.names import ModelName

# Two measurements at once would halve each other.
_measuring = asyncio.Lock()


class _Plan(PlanRequest, kw_only=True):
    model: str = ""
    # Whether to read its registry's header, and not the store's.
    remote: bool = False
    insecure: bool = False


async def traces(context: RequestContext) -> Json:
    limit = context.request.query_params.get("limit", str(KEPT))
    if not re.fullmatch("[0-9]{1,9}", limit):
        raise RequestError(f"limit cannot be {limit[:40]!r}; give a number of requests")
    listed = [trace.as_json() for trace in context.tracer.recent(int(limit))]
    return {"traces": listed, "now": datetime.now().astimezone().isoformat()}


async def trace(context: RequestContext) -> Json:
    if found := context.tracer.find(id := context.request.path_params["id"]):
        return found.as_json(for_caller=id.endswith(found.callers_id))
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

    def make() -> Json:
        planner = Planner(context.service.config, body, cached)
        if not body.remote:
            return planner.of_spec(context.service.find(body.model))
        from wherry.store.remote import remote_variants  # Its libraries are slow to import.

        name = ModelName.parse(body.model)
        with remote_variants(context.store.config, name, body.insecure) as variants:
            return planner.of_variants(str(name), variants)

    return await asyncio.to_thread(make)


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
    return page_file(context.request.path_params.get("name", ""))
