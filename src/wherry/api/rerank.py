"""/api/rerank and /v1/rerank, in the shape that Cohere's and Jina's clients use."""

from dataclasses import asdict
from typing import Annotated

import msgspec

from wherry.api.context import RequestContext
from wherry.api.ollama.wire import present
from wherry.protocol.bodies import RunBody
from wherry.protocol.messages import Json
from wherry.service.vectors import ranked


class _Document(msgspec.Struct):
    text: str


class _Rerank(RunBody, kw_only=True):
    query: str = ""
    documents: list[str | _Document] = msgspec.field(default_factory=list)
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0
    return_documents: bool = True
    truncate: bool | None = None


async def rerank(context: RequestContext) -> Json:
    body = await context.body(_Rerank)
    texts = [item if isinstance(item, str) else item.text for item in body.documents]
    model = await context.model(body.model, body.options, body.keep_alive)
    found = await model.embed(texts, body.truncate, body.query)
    results = [
        asdict(each) | ({"document": {"text": texts[each.index]}} if body.return_documents else {})
        for each in ranked(found.vectors, body.top_n)
    ]
    return {
        "model": body.model,
        "results": results,
        "usage": {"prompt_tokens": found.prompt_tokens, "total_tokens": found.prompt_tokens},
        "total_duration": model.total_ns,
        "load_duration": model.load_ns,
        **present(prompt_truncated_count=found.truncated_tokens, warnings=found.warnings),
    }
