"""Text to numbers and back: /api/embed, /api/embeddings, /api/tokenize and /api/detokenize."""

from wherry.api.context import RequestContext
from wherry.api.endpoint import encoded
from wherry.api.ollama.wire import present
from wherry.protocol.bodies import RunBody
from wherry.protocol.messages import Detokenize, Embedded, Json, Tokenize
from wherry.service.handle import ModelHandle
from wherry.service.vectors import floats_of, unit_vectors


class _Embed(RunBody, kw_only=True):
    input: str | list[str] = ""
    truncate: bool | None = None
    dimensions: int = 0


class _OlderEmbed(RunBody, kw_only=True):
    prompt: str = ""
    truncate: bool | None = None


class _Tokenize(RunBody, kw_only=True):
    text: str
    add_special: bool = False


class _Detokenize(RunBody, kw_only=True):
    tokens: list[int]


async def embed(context: RequestContext) -> Json:
    body = await context.body(_Embed)
    model = await _model(context, body)
    texts = body.input if isinstance(body.input, list) else [body.input] if body.input else []
    result = await model.embed(texts, body.truncate)
    return {
        "model": body.model,
        "embeddings": await unit_vectors(result.vectors, body.dimensions, encoded),
        "total_duration": model.total_ns,
        "load_duration": model.load_ns,
        "prompt_eval_count": result.prompt_tokens,
        **_losses(result),
    }


async def embeddings(context: RequestContext) -> Json:
    body = await context.body(_OlderEmbed)
    model = await _model(context, body)
    result = await model.embed([body.prompt] if body.prompt else [], body.truncate)
    return {"embedding": floats_of(b"".join(result.vectors)), **_losses(result)}


async def tokenize(context: RequestContext) -> Json:
    body = await context.body(_Tokenize)
    result = await (await _model(context, body)).convert(Tokenize(body.text, body.add_special))
    return {"model": body.model, "tokens": result.tokens}


async def detokenize(context: RequestContext) -> Json:
    body = await context.body(_Detokenize)
    result = await (await _model(context, body)).convert(Detokenize(body.tokens))
    return {"model": body.model, "text": result.text}


async def _model(context: RequestContext, body: RunBody) -> ModelHandle:
    return await context.model(body.model, body.options, body.keep_alive)


def _losses(result: Embedded) -> Json:
    return present(prompt_truncated_count=result.truncated_tokens, warnings=result.warnings)
