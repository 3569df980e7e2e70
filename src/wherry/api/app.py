"""The table of routes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from wherry.api import rerank
from wherry.api.anthropic import messages as anthropic
from wherry.api.context import ServerState
from wherry.api.endpoint import Dialect, Endpoint, Handler, json_response
from wherry.api.observability import routes as observability
from wherry.api.ollama import catalog, encoding, loaded, manage, text
from wherry.api.ollama.wire import DIALECT as OLLAMA
from wherry.api.openai import completions, models, responses
from wherry.api.openai.wire import DIALECT as OPENAI
from wherry.api.statuses import Failure
from wherry.errors import WherryError

_log = logging.getLogger(__name__)

_ROUTES: list[tuple[str, str, Handler, Dialect]] = [
    ("GET", "/", catalog.root, OLLAMA),
    ("GET", "/api/version", catalog.version, OLLAMA),
    ("GET", "/api/status", catalog.status, OLLAMA),
    ("GET", "/api/tags", catalog.tags, OLLAMA),
    ("GET", "/api/ps", loaded.ps, OLLAMA),
    ("POST", "/api/show", catalog.show, OLLAMA),
    ("POST", "/api/generate", text.generate, OLLAMA),
    ("POST", "/api/chat", text.chat, OLLAMA),
    ("POST", "/api/embed", encoding.embed, OLLAMA),
    ("POST", "/api/embeddings", encoding.embeddings, OLLAMA),
    ("POST", "/api/rerank", rerank.rerank, OLLAMA),
    ("POST", "/api/tokenize", encoding.tokenize, OLLAMA),
    ("POST", "/api/detokenize", encoding.detokenize, OLLAMA),
    ("HEAD POST", "/api/blobs/{digest}", manage.blob, OLLAMA),
    ("POST", "/api/create", manage.create, OLLAMA),
    ("POST", "/api/copy", manage.copy, OLLAMA),
    ("DELETE", "/api/delete", manage.delete, OLLAMA),
    ("POST", "/api/pull", manage.pull, OLLAMA),
    ("POST", "/api/push", manage.push, OLLAMA),
    ("GET", "/api/traces", observability.traces, OLLAMA),
    ("GET", "/api/traces/{id}", observability.trace, OLLAMA),
    ("POST", "/api/plan", observability.plan, OLLAMA),
    ("GET", "/api/limits", observability.limits, OLLAMA),
    ("GET", "/metrics", observability.metrics, OLLAMA),
    ("GET", "/healthz", observability.health, OLLAMA),
    ("GET", "/readyz", observability.readiness, OLLAMA),
    ("GET", "/ui", observability.page, OLLAMA),
    ("GET", "/ui/{name}", observability.page, OLLAMA),
    ("POST", "/v1/chat/completions", completions.chat, OPENAI),
    ("POST", "/v1/completions", completions.complete, OPENAI),
    ("POST", "/v1/embeddings", models.embeddings, OPENAI),
    ("POST", "/v1/rerank", rerank.rerank, OPENAI),
    ("GET", "/v1/models", models.listing, OPENAI),
    ("GET", "/v1/models/{name:path}", models.one, OPENAI),
    ("POST", "/v1/audio/{task}", models.media, OPENAI),
    ("POST", "/v1/images/{task}", models.media, OPENAI),
    ("POST", "/v1/responses", responses.respond, responses.DIALECT),
    ("POST", "/v1/responses/compact", responses.compact, responses.DIALECT),
    ("POST", "/v1/messages", anthropic.messages, anthropic.DIALECT),
    ("POST", "/v1/messages/count_tokens", anthropic.count_tokens, anthropic.DIALECT),
]


def make_app(server: ServerState) -> Starlette:
    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        await server.host.open(server.tracer.metrics.count_load)
        try:
            await asyncio.to_thread(server.service.store.tidy)
        except WherryError as error:
            _log.warning("%s", error)
        yield
        await server.host.close()
        await asyncio.to_thread(server.tracer.close)

    routes = [
        Route(path, Endpoint(handler, dialect, server), methods=methods.split())
        for methods, path, handler, dialect in _ROUTES
    ]
    return Starlette(
        routes=routes, lifespan=lifespan, exception_handlers={HTTPException: _no_route}
    )


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path, allowed = request.url.path, (error.headers or {}).get("Allow")
    message = (
        f"{path} takes {allowed}, not {request.method}" if allowed else f"route {path} not found"
    )
    response = refusal(path, Failure(message, error.status_code))
    response.headers.update(error.headers or {})
    return response


def refusal(path: str, failure: Failure) -> Response:
    """The error response for a request that reaches no handler, in the dialect of its path."""
    dialect = OPENAI if path.startswith("/v1/") else OLLAMA
    if path.startswith("/v1/messages"):
        dialect = anthropic.DIALECT
    return json_response(dialect.error(failure), failure.status)
