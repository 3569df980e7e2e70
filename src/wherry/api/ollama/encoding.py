"""Text to numbers and back: /api/embed, /api/embeddings, /api/tokenize and /api/detokenize."""

from wherry.api.asking import Target
from wherry.api.exchange import Exchange
from wherry.api.ollama.wire import RunBody, present
from wherry.messages import Detokenize, Embedded, Json, Tokenize
from wherry.vectors import unit_vectors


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


async def embed(exchange: Exchange) -> Json:
    body = await exchange.body(_Embed)
    target = await _target(exchange, body)
    texts = body.input if isinstance(body.input, list) else [body.input] if body.input else []
    result = await target.embed(texts, body.truncate)
    return {
        "model": body.model,
        "embeddings": unit_vectors(result.vectors, body.dimensions),
        "total_duration": target.total_ns,
        "load_duration": target.load_ns,
        "prompt_eval_count": result.prompt_tokens,
        **_losses(result),
    }


async def embeddings(exchange: Exchange) -> Json:
    body = await exchange.body(_OlderEmbed)
    target = await _target(exchange, body)
    result = await target.embed([body.prompt] if body.prompt else [], body.truncate)
    return {"embedding": next(iter(result.vectors), []), **_losses(result)}


async def tokenize(exchange: Exchange) -> Json:
    body = await exchange.body(_Tokenize)
    result = await (await _target(exchange, body)).convert(Tokenize(body.text, body.add_special))
    return {"model": body.model, "tokens": result.tokens}


async def detokenize(exchange: Exchange) -> Json:
    body = await exchange.body(_Detokenize)
    result = await (await _target(exchange, body)).convert(Detokenize(body.tokens))
    return {"model": body.model, "text": result.text}


async def _target(exchange: Exchange, body: RunBody) -> Target:
    return await Target.named(exchange, body.model, body.options, body.keep_alive)


def _losses(result: Embedded) -> Json:
    return present(prompt_truncated_count=result.truncated_tokens, warnings=result.warnings)
