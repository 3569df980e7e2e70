"""/v1/models and /v1/embeddings, and the routes for what wherry cannot do."""

import asyncio
import base64
import struct
from collections.abc import Callable
from typing import Literal

import msgspec

from wherry.api.context import RequestContext
from wherry.api.endpoint import encoded
from wherry.errors import RequestError
from wherry.protocol.messages import Json
from wherry.service.vectors import unit_vectors
from wherry.store.names import ModelName
from wherry.store.stored import StoredModel


class _Embeddings(msgspec.Struct):
    model: str = ""
    input: str | list[str | int | list[int]] = ""
    dimensions: int = 0
    encoding_format: Literal["float", "base64"] = "float"
    # Ollama's field.
    truncate: bool | None = None


async def listing(context: RequestContext) -> Json:
    """Anthropic's client asks at the same path, so the reply has its fields too."""
    data = list(map(_entry, await asyncio.to_thread(context.store.all)))
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "has_more": False, "first_id": first, "last_id": last}


async def one(context: RequestContext) -> Json:
    name = ModelName.parse(context.request.path_params["name"])
    return _entry(await asyncio.to_thread(context.store.get, name))


def _entry(model: StoredModel) -> Json:
    created, owner = int(model.modified.timestamp()), model.name.namespace
    return {
        "id": str(model.name),
        "object": "model",
        "created": created,
        "owned_by": owner,
        "type": "model",
        "display_name": str(model.name),
        "lifecycle": "active",
        "created_at": model.modified.isoformat(),
    }


async def embeddings(context: RequestContext) -> Json:
    body = await context.body(_Embeddings)
    inputs = [body.input] if isinstance(body.input, str) else body.input
    texts = [text for text in inputs if isinstance(text, str)]
    if len(texts) < len(inputs):
        raise RequestError(
            "input holds token ids, which belong to another model's vocabulary; send text "
            "(in LangChain, set check_embedding_ctx_length=False)"
        )
    if not body.input:
        raise RequestError("input is empty; give a text or a list of texts")
    result = await (await context.model(body.model)).embed(texts, body.truncate)
    form: Callable[[list[float]], object] = encoded if body.encoding_format == "float" else _packed
    vectors = enumerate(await unit_vectors(result.vectors, body.dimensions, form))
    data = [{"object": "embedding", "index": n, "embedding": vector} for n, vector in vectors]
    usage = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
    warnings = {"warnings": result.warnings} if result.warnings else {}
    return {"object": "list", "data": data, "model": body.model, "usage": usage, **warnings}


def _packed(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


async def media(_: RequestContext) -> Json:
    raise RequestError("wherry makes no images and no audio; use a server that does")
