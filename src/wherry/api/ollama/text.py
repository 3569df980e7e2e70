"""/api/generate and /api/chat."""

from collections.abc import AsyncIterator, Callable
from itertools import count
from typing import Any

import msgspec
from msgspec.structs import replace

from wherry.api.context import RequestContext, Result, Stream
from wherry.api.logprobs import logprob_entries
from wherry.api.ollama.wire import RunBody, now, present
from wherry.errors import RequestError
from wherry.protocol.conversation import (
    not_supported,
    read_format,
    read_logprobs,
    read_messages,
    read_think,
    read_tools,
    with_tool_choice,
)
from wherry.protocol.messages import Delta, Json, Message, Request, Tokenized
from wherry.service.handle import ModelHandle, Reply


class _TextBody(RunBody, kw_only=True):
    stream: bool = True
    format: Any = None
    think: bool | str | None = None
    truncate: bool | None = None
    shift: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    render_only: bool = msgspec.field(default=False, name="_debug_render_only")


class _Generate(_TextBody, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: list[int] = msgspec.field(default_factory=list)
    raw: bool = False
    images: list[Any] = msgspec.field(default_factory=list)


class _Chat(_TextBody, kw_only=True):
    messages: list[Any] = msgspec.field(default_factory=list)
    tools: list[Json] = msgspec.field(default_factory=list)
    # OpenAI's fields, for what this dialect has no word for.
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True


async def generate(context: RequestContext) -> Result:
    body = await context.body(_Generate)
    if body.images:
        raise not_supported("images")
    if body.raw and (body.system or body.template or body.context or body.suffix):
        raise RequestError("raw mode takes no system, template, suffix or context; leave them out")
    system = (Message("system", body.system),) if body.system else ()
    request = Request(
        messages=(*system, Message("user", body.prompt)),
        raw=body.prompt if body.raw else None,
        template=body.template or None,
        suffix=body.suffix,
        context=None if body.raw else body.context,
    )

    def shape(delta: Delta) -> Json:
        return {"response": delta.text, **present(thinking=delta.thinking)}

    return await _respond(context, body, request if body.prompt or body.suffix else None, shape)


async def chat(context: RequestContext) -> Result:
    body = await context.body(_Chat)
    request = Request(messages=read_messages(body.messages), tools=read_tools(body.tools))
    request = with_tool_choice(request, body.tool_choice, body.parallel_tool_calls)
    indexes = count()

    def shape(delta: Delta) -> Json:
        calls = [
            {
                "id": c.id,
                "function": {"index": next(indexes), "name": c.name, "arguments": c.arguments},
            }
            for c in delta.tool_calls
        ]
        extras = present(thinking=delta.thinking, tool_calls=calls)
        return {"message": {"role": "assistant", "content": delta.text, **extras}}

    return await _respond(context, body, request if body.messages else None, shape)


def debug_info(rendered: Tokenized) -> Json:
    return {"_debug_info": {"rendered_template": rendered.text}}


async def _respond(
    context: RequestContext,
    body: _TextBody,
    request: Request | None,
    shape: Callable[[Delta], Json],
) -> Result:
    """With no request, the model is only loaded or unloaded."""
    model = await ModelHandle.named(context, body.model, body.options, body.keep_alive)

    def line(delta: Delta, **fields: object) -> Json:
        logprobs = present(logprobs=logprob_entries(delta.logprobs))
        return {"model": body.model, "created_at": now(), **shape(delta), **logprobs, **fields}

    if request is None and model.keep_alive == 0:
        context.host.unload(model.model.name)
        return line(Delta(), done=True, done_reason="unload")
    if request is None:
        await model.load()
        return line(Delta(), done=True, done_reason="load", **present(warnings=model.warnings))
    request = replace(
        request,
        schema=read_format(body.format),
        think=read_think(body.think),
        top_logprobs=read_logprobs(body.logprobs, body.top_logprobs),
        truncate=body.truncate,
        shift=body.shift,
    )
    if body.render_only:
        return line(Delta(), done=True, **debug_info(await model.render(request)))
    reply = await model.generate(request)
    if not body.stream:
        return line(await reply.whole(), **_summary(model, reply))

    async def lines() -> AsyncIterator[Json]:
        async for delta in reply:
            # Here a call is sent whole, so its pieces show nothing.
            if delta.tool_calls or delta.logprobs or not delta.call_pieces:
                yield line(delta, done=False)
        yield line(Delta(), **_summary(model, reply))

    # Benchmarks take each line of /api/generate for a token, so there a space leads the next one.
    return Stream(lines(), lambda: line(Delta(), done=False) if isinstance(body, _Chat) else b" ")


def _summary(model: ModelHandle, reply: Reply) -> Json:
    finished = reply.finished
    return {
        "done": True,
        "done_reason": finished.reason,
        **present(context=finished.context),
        "total_duration": model.total_ns,
        "load_duration": model.load_ns,
        "prompt_eval_count": finished.prompt_tokens,
        "prompt_eval_cached_count": finished.cached_tokens,
        "prompt_eval_duration": finished.prompt_ns,
        "eval_count": finished.output_tokens,
        "eval_duration": finished.output_ns,
        **present(draft_count=finished.draft_tokens, draft_accepted_count=finished.accepted_tokens),
        **present(prompt_truncated_count=finished.truncated_tokens, warnings=reply.warnings),
    }
