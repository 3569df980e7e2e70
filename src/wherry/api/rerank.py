"""/api/rerank and /v1/rerank, in the shape that Cohere's and Jina's clients use."""

import math
from typing import Annotated

import msgspec

from wherry.api.context import RequestContext
from wherry.api.ollama.wire import RunBody, present
from wherry.errors import RequestError
from wherry.protocol.messages import Json
from wherry.service.handle import ModelHandle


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
    if not body.query:
        raise RequestError("query is empty; give the text to rank the documents by")
    texts = [item if isinstance(item, str) else item.text for item in body.documents]
    model = await ModelHandle.named(context, body.model, body.options, body.keep_alive)
    found = await model.embed(texts, body.truncate, body.query)
    logits = [logit for (logit,) in found.vectors]
    results = [
        {
            "index": index,
            "relevance_score": (1 + math.tanh(logits[index] / 2)) / 2,
            "logit": logits[index],
            **({"document": {"text": texts[index]}} if body.return_documents else {}),
        }
        for index in sorted(range(len(texts)), key=lambda index: -logits[index])
    ]
    return {
        "model": body.model,
        "results": results[: body.top_n or None],
        "usage": {"prompt_tokens": found.prompt_tokens, "total_tokens": found.prompt_tokens},
        "total_duration": model.total_ns,
        "load_duration": model.load_ns,
        **present(prompt_truncated_count=found.truncated_tokens, warnings=found.warnings),
    }
