"""/api/generate and /api/chat."""

from collections.abc import AsyncIterator, Callable
from itertools import count

from wherry.api.context import RequestContext
from wherry.api.endpoint import Result, Stream
from wherry.api.logprobs import logprob_entries
from wherry.api.ollama.wire import now, present
from wherry.protocol.bodies import ChatBody, GenerateBody, TextBody
from wherry.protocol.messages import Delta, Json, Tokenized
from wherry.service.handle import ModelHandle
from wherry.service.reply import AsyncReply
from wherry.store.names import ModelName


async def generate(context: RequestContext) -> Result:
    body = await context.body(GenerateBody)

    def shape(delta: Delta) -> Json:
        return {"response": delta.text, **present(thinking=delta.thinking)}

    return await _respond(context, body, bool(body.prompt or body.suffix or body.images), shape)


async def chat(context: RequestContext) -> Result:
    body = await context.body(ChatBody)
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

    return await _respond(context, body, bool(body.messages), shape)


def debug_info(rendered: Tokenized) -> Json:
    return {"_debug_info": {"rendered_template": rendered.text}}


async def _respond(
    context: RequestContext,
    body: TextBody,
    has_input: bool,
    shape: Callable[[Delta], Json],
) -> Result:
    """Answers a request. With no input, the model is only loaded or unloaded."""
    model = await context.model(body.model, body.options, body.keep_alive)
    request = body.request()

    def line(delta: Delta, **fields: object) -> Json:
        logprobs = present(logprobs=logprob_entries(delta.logprobs))
        return {"model": body.model, "created_at": now(), **shape(delta), **logprobs, **fields}

    if not has_input and model.keep_alive == 0:
        context.host.unload(ModelName.parse(model.spec.label))
        return line(Delta(), done=True, done_reason="unload")
    if not has_input:
        await model.load()
        return line(Delta(), done=True, done_reason="load", **present(warnings=model.warnings))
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
    return Stream(
        lines(), lambda: line(Delta(), done=False) if isinstance(body, ChatBody) else b" "
    )


def _summary(model: ModelHandle, reply: AsyncReply) -> Json:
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
