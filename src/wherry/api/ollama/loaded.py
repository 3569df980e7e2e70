"""/api/ps: the loaded models."""

from collections import defaultdict
from datetime import datetime

import msgspec

from wherry.api.exchange import Exchange
from wherry.api.ollama.wire import details
from wherry.engine.status import Status
from wherry.messages import Json
from wherry.residency.hosting import Hosting, Occupant


async def ps(exchange: Exchange) -> Json:
    return {"models": await loaded_models(exchange.hosting)}


async def loaded_models(hosting: Hosting) -> list[Json]:
    """Clients expect a model once, so one that several replicas hold is given as their sum."""
    entries, copies = [], defaultdict(list)
    for occupant in await hosting.occupants():
        if occupant.replica is None:
            entries.append(_entry([occupant]) | _process(occupant))
        else:
            copies[occupant.name, occupant.digest].append(occupant)
    for same in copies.values():
        replicas = [
            {"replica": o.replica, "node": o.node, **_use([o]), **_process(o)} for o in same
        ]
        entries.append(_entry(same) | {"replicas": replicas})
    return entries


def _entry(copies: list[Occupant]) -> Json:
    first = copies[0]
    identity = {"name": first.name, "model": first.name, "digest": first.digest}
    return identity | {"details": details(first.config)} | _use(copies)


def _use(copies: list[Occupant]) -> Json:
    expires = datetime.fromtimestamp(max(copy.expires for copy in copies))
    statuses = [copy.status for copy in copies if copy.status]
    return {
        "size": sum(copy.size for copy in copies),
        "size_vram": sum(copy.size_vram for copy in copies),
        "expires_at": expires.astimezone().isoformat(),
        "context_length": max(copy.context_length for copy in copies),
        **(msgspec.structs.asdict(Status.total(statuses)) if statuses else {}),
    }


def _process(occupant: Occupant) -> Json:
    memory = {"memory": occupant.memory} if occupant.memory else {}
    return {"pid": occupant.pid, "threads": occupant.threads} | memory
