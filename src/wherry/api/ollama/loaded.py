"""/api/ps: the loaded models."""

from collections import defaultdict
from datetime import datetime

import msgspec

from wherry.api.context import RequestContext
from wherry.api.ollama.wire import details
from wherry.engine.status import Status
from wherry.hosting.host import ModelStatus, ServerHost
from wherry.protocol.messages import Json


async def ps(context: RequestContext) -> Json:
    return {"models": await loaded_models(context.host)}


async def loaded_models(host: ServerHost) -> list[Json]:
    """Clients expect a model once, so one that several replicas hold is given as their sum."""
    entries, copies = [], defaultdict(list)
    for status in await host.statuses():
        if status.replica is None:
            entries.append(_entry([status]) | _process(status))
        else:
            copies[status.name, status.digest].append(status)
    for same in copies.values():
        replicas = [
            {"replica": o.replica, "node": o.node, **_use([o]), **_process(o)} for o in same
        ]
        entries.append(_entry(same) | {"replicas": replicas})
    return entries


def _entry(copies: list[ModelStatus]) -> Json:
    first = copies[0]
    identity = {"name": first.name, "model": first.name, "digest": first.digest}
    return identity | {"details": details(first.config)} | _use(copies)


def _use(copies: list[ModelStatus]) -> Json:
    expires = datetime.fromtimestamp(max(copy.expires for copy in copies))
    statuses = [copy.status for copy in copies if copy.status]
    return {
        "size": sum(copy.size for copy in copies),
        "size_vram": sum(copy.size_vram for copy in copies),
        "expires_at": expires.astimezone().isoformat(),
        "context_length": max(copy.context_length for copy in copies),
        **(msgspec.structs.asdict(Status.total(statuses)) if statuses else {}),
    }


def _process(status: ModelStatus) -> Json:
    memory = {"memory": status.memory} if status.memory else {}
    return {"pid": status.pid, "threads": status.threads} | memory
