"""/v1/chat/completions and /v1/completions."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from wherry.api.asking import Reply, Target
from wherry.api.exchange import Exchange, Result
from wherry.api.foreign import (
    Format,
    make_request,
    new_id,
    text_of,
    warnings_field,
    with_thinking,
)
from wherry.api.ollama.text import debug_info
from wherry.api.openai.shapes import ChatShape, Shape, TextShape
from wherry.api.openai.wire import StructuredOutputs, only_format, think_for
from wherry.conversation import WireCall, not_supported, read_logprobs, role_named
from wherry.errors import RequestError
from wherry.messages import Delta, Json, Message, Request

MAX_CHOICES = 128
_SAMPLING = ("temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty")


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] = {}
    response_format: Format = msgspec.field(default_factory=Format)
    structured_outputs: StructuredOutputs = msgspec.field(default_factory=StructuredOutputs)
    # Ollama's own fields, for what this dialect has no word for, such as num_ctx.
    options: Json = {}
    keep_alive: float | str | None = None
    render_only: bool = msgspec.field(default=False, name="_debug_render_only")

    async def target(self, exchange: Exchange) -> Target:
        given = {name: getattr(self, name) for name in _SAMPLING}
        limit = self.max_completion_tokens
        given["num_predict"] = self.max_tokens if limit is None else limit
        options = self.options | {name: value for name, value in given.items() if value is not None}
        return await Target.named(exchange, self.model, options, self.keep_alive)

    def format(self) -> Json | None:
        return only_format(self.response_format.read(), self.structured_outputs)

    def bias(self) -> dict[int, float]:
        if not all(token.isdecimal() and len(token) < 10 for token in self.logit_bias):
            raise RequestError("the keys of logit_bias must be token ids; /api/tokenize gives them")
        return {int(token): bias for token, bias in self.logit_bias.items()}


class _Message(Struct):
    role: str
    content: str | list[Json] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[WireCall] | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        role = role_named(self.role)
        return Message(
            role,
            text_of(self.content),
            self.reasoning or self.reasoning_content or "",
            tuple(call.call() for call in self.tool_calls or ()),
            (self.name or "") if role == "tool" else "",
            self.tool_call_id or "",
        )


class _Reasoning(Struct):
    effort: str | None = None


class _Chat(_Body, kw_only=True):
    messages: list[_Message] = []
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: _Reasoning | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    modalities: list[str] = []


class _Completion(_Body, kw_only=True):
    prompt: str | list[str] = ""
    suffix: str = ""
    logprobs: int | None = None
    echo: bool = False


async def chat(exchange: Exchange) -> Result:
    body = await exchange.body(_Chat)
    if "audio" in body.modalities:
        raise not_supported("audio outputs")
    messages = [message.message() for message in body.messages]
    request = replace(
        make_request(messages, body.tools, body.tool_choice, body.parallel_tool_calls),
        schema=body.format(),
        top_logprobs=read_logprobs(body.logprobs, body.top_logprobs),
        logit_bias=body.bias(),
    )
    target = await body.target(exchange)
    effort = body.reasoning_effort or (body.reasoning.effort if body.reasoning else None)
    request = with_thinking(request, target, think_for(effort))
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    choices = [(request, ChatShape()) for _ in range(body.n)]
    return await _respond(
        exchange, body, target, list(choices), {"id": new_id("chatcmpl-"), "object": kind}
    )


async def complete(exchange: Exchange) -> Result:
    body = await exchange.body(_Completion)
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if not 0 < len(prompts) * body.n <= MAX_CHOICES:
        raise RequestError(f"the number of prompts times n must be from 1 to {MAX_CHOICES}")
    if body.echo and body.logprobs is not None:
        raise RequestError("a prompt's own logprobs are not supported yet; leave out echo")
    top_logprobs = read_logprobs(body.logprobs is not None, body.logprobs or 0)
    choices: list[tuple[Request, Shape]] = []
    for prompt in prompts:
        request = replace(
            make_request([Message("user", prompt)], []),
            suffix=body.suffix,
            schema=body.format(),
            top_logprobs=top_logprobs,
            logit_bias=body.bias(),
        )
        choices += [(request, TextShape(prompt if body.echo else "")) for _ in range(body.n)]
    head = {"id": new_id("cmpl-"), "object": "text_completion"}
    return await _respond(exchange, body, await body.target(exchange), choices, head)


async def _respond(
    exchange: Exchange,
    body: _Body,
    target: Target,
    choices: list[tuple[Request, Shape]],
    head: Json,
) -> Result:
    head |= {"created": int(time.time()), "model": body.model}
    requests, shapes = zip(*choices, strict=True)
    if body.render_only:
        return head | debug_info(await target.render(requests[0]))
    replies = [await target.generate(request, n % body.n) for n, request in enumerate(requests)]

    def choice(index: int, delta: Delta, is_last: bool) -> Json:
        reason = _finish_reason(replies[index]) if is_last else None
        return {"index": index, **shapes[index](delta, not body.stream), "finish_reason": reason}

    async def chunks() -> AsyncIterator[Json]:
        async for index, delta in _interleaved(exchange, replies):
            warnings = {} if delta else warnings_field(replies[index])
            yield head | {"choices": [choice(index, delta or Delta(), not delta)], **warnings}
        if body.stream_options and body.stream_options.include_usage:
            yield head | {"choices": [], "usage": _usage(replies, body.n)}

    if body.stream:
        return chunks()
    whole = [choice(index, await reply.whole(), True) for index, reply in enumerate(replies)]
    return head | {"choices": whole, "usage": _usage(replies, body.n), **warnings_field(replies[0])}


async def _interleaved(
    exchange: Exchange, replies: list[Reply]
) -> AsyncIterator[tuple[int, Delta | None]]:
    """Each reply's deltas as they come, and then None."""
    arrivals: asyncio.Queue[tuple[int, Delta | None] | Exception] = asyncio.Queue()

    async def forward(index: int, reply: Reply) -> None:
        try:
            async for delta in reply:
                arrivals.put_nowait((index, delta))
            arrivals.put_nowait((index, None))
        except Exception as error:
            arrivals.put_nowait(error)

    for index, reply in enumerate(replies):
        exchange.resources.callback(asyncio.create_task(forward(index, reply)).cancel)
    for _ in replies:
        while True:
            if isinstance(arrival := await arrivals.get(), Exception):
                raise arrival
            yield arrival
            if arrival[1] is None:
                break


def _finish_reason(reply: Reply) -> str:
    reason = reply.finished.reason
    return "tool_calls" if reply.has_calls and reason == "stop" else reason


def _usage(replies: list[Reply], per_prompt: int) -> Json:
    firsts = [reply.finished for reply in replies[::per_prompt]]
    prompt = sum(finished.prompt_tokens for finished in firsts)
    output = sum(reply.finished.output_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": sum(first.cached_tokens for first in firsts)},
    }
