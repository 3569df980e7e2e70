"""A handler's context: the request, its body, and the server's parts."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
from starlette.requests import Request

from wherry.api import callers
from wherry.api.body import Bodies
from wherry.api.observability.trace import HttpTrace
from wherry.api.observability.tracer import Tracer
from wherry.api.reclaiming import Reclaimer
from wherry.api.shutdown import Shutdown
from wherry.hosting.host import ServerHost
from wherry.protocol.conversation import read, read_priority
from wherry.protocol.messages import Json
from wherry.service.handle import ModelHandle
from wherry.service.service import Service
from wherry.service.state import RequestState
from wherry.service.trace import EXTRAS

T = TypeVar("T", bound=msgspec.Struct)

# Agents send these in every turn, and they change no result.
_WITHOUT_EFFECT = (
    *("include", "client_metadata", "store", "service_tier", "stream_options", "cache_control"),
    *("prompt_cache_retention", "prompt_cache_options", "prediction", "inference_geo", "speed"),
)
_MODEL_PATHS = ("/api/generate", "/api/chat", "/api/embed", "/api/rerank", "/v1/")
_MOST_NAME = 200


@dataclass(frozen=True)
class ServerState:
    """The parts that all of a server's requests share."""

    service: Service
    host: ServerHost
    tracer: Tracer
    shutdown: Shutdown = field(default_factory=Shutdown)
    bodies: Bodies = field(default_factory=Bodies)
    reclaimer: Reclaimer = field(default_factory=Reclaimer)


class RequestContext:
    def __init__(self, request: Request, server: ServerState) -> None:
        self.request, self._bodies = request, server.bodies
        self.service, self.host, self.tracer = server.service, server.host, server.tracer
        self.store, self.reclaimer = server.service.store, server.reclaimer
        self.trace: HttpTrace = request.scope["trace"]
        is_model_route = self.trace.path.startswith(_MODEL_PATHS)
        self.trace.is_for_model = is_model_route and self.trace.method == "POST"
        self.state = RequestState(self.trace, on_gap=server.tracer.metrics.count_gap)
        # It is closed when the reply has been sent, or the client has left.
        self.resources = AsyncExitStack()
        self.resources.callback(self.state.release)
        self.is_read = asyncio.Event()

    async def model(
        self, name: str, options: Json | None = None, keep_alive: float | str | None = None
    ) -> ModelHandle:
        return await self.service.model(name, self.state, options, keep_alive)

    async def body(self, type: type[T]) -> T:
        """Reads JSON, whatever the Content-Type.

        As in Go, keys ignore case and a null is no value.
        """
        parsed = await self._bodies.read(self.request, until=self.resources)
        self.is_read.set()
        self.state.warnings += [
            f"{extra[:40]!r} in X-Wherry-Trace was not used; it takes {' and '.join(EXTRAS)}"
            for extra in self.trace.extras.difference(EXTRAS)
        ]
        document = read(parsed, Json)
        given = {key.lower(): value for key, value in document.items() if value is not None}
        if self.trace.is_for_model and isinstance(name := given.get("model"), str):
            self.trace.named_model = name[:_MOST_NAME]
        unknown = (
            key
            for key, value in given.items()
            if value
            and key
            not in (*type.__struct_encode_fields__, *callers.FIELDS, *_WITHOUT_EFFECT, "priority")
        )
        self.state.warnings += [f"field {key} was not used" for key in unknown]
        self.state.cache_scope = callers.cache_scope(self.request.headers, given)
        self.state.priority = read_priority(given.get("priority", 0))
        return read(given, type)
