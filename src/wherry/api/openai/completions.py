"""/v1/chat/completions and /v1/completions."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from wherry.api.compat import (
    Format,
    make_request,
    message_of,
    tool_result,
    warnings_field,
)
from wherry.api.context import RequestContext
from wherry.api.endpoint import Result, Stream
from wherry.api.ollama.text import debug_info
from wherry.api.openai.shapes import ChatShape, Shape, TextShape
from wherry.api.openai.toolbox import Toolbox
from wherry.api.openai.wire import SamplingBody, StructuredOutputs, only_format
from wherry.errors import RequestError
from wherry.protocol.conversation import (
    WireCall,
    WireFunction,
    not_supported,
    read,
    read_logprobs,
    role_named,
)
from wherry.protocol.messages import Delta, Json, Message, Request, ToolCall
from wherry.service.handle import ModelHandle
from wherry.service.reply import AsyncReply

MAX_CHOICES = 128
_OPTIONS = ("seed", "stop", "presence_penalty", "frequency_penalty")


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(SamplingBody, kw_only=True):
    stream_options: _StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] = msgspec.field(
        default_factory=dict
    )
    response_format: Format = msgspec.field(default_factory=Format)
    structured_outputs: StructuredOutputs = msgspec.field(default_factory=StructuredOutputs)
    render_only: bool = msgspec.field(default=False, name="_debug_render_only")

    def own_options(self) -> Json:
        limit = self.max_completion_tokens
        given = {name: getattr(self, name) for name in _OPTIONS}
        return given | {"num_predict": self.max_tokens if limit is None else limit}

    def format(self) -> Json | None:
        return only_format(self.response_format.read(), self.structured_outputs)

    def bias(self) -> dict[int, float]:
        if not all(token.isdecimal() and len(token) < 10 for token in self.logit_bias):
            raise RequestError("the keys of logit_bias must be token ids; /api/tokenize gives them")
        return {int(token): bias for token, bias in self.logit_bias.items()}


class _Custom(Struct):
    name: str
    input: str = ""


class _Call(Struct):
    id: str | None = None
    function: WireFunction | None = None
    custom: _Custom | None = None

    def call(self) -> ToolCall:
        if self.custom:
            return ToolCall(self.id or "", self.custom.name, {"input": self.custom.input})
        if not self.function:
            raise RequestError("a tool call lacks its function; send it back as it came")
        return WireCall(self.function, self.id).call()


class _Message(Struct):
    role: str
    content: str | list[Json] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: WireFunction | None = None

    def message(self) -> Message:
        if (role := role_named(self.role)) == "tool":
            return tool_result(self.content, self.tool_call_id or "", self.name or "")
        calls = self.tool_calls or [_Call(function=self.function_call)] * bool(self.function_call)
        return replace(
            message_of(role, self.content or self.refusal),
            thinking=self.reasoning or self.reasoning_content or "",
            tool_calls=tuple(call.call() for call in calls),
        )


class _Chat(_Body, kw_only=True):
    messages: list[_Message] = msgspec.field(default_factory=list)
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    # The older spellings, whose reply has one function_call in place of tool_calls.
    functions: list[Json] = msgspec.field(default_factory=list)
    function_call: str | Json = "auto"
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    modalities: list[str] = msgspec.field(default_factory=list)

    def request(self, toolbox: Toolbox) -> Request:
        messages = [message.message() for message in self.messages]
        if self.functions and not self.tools:
            functions = [{"function": function} for function in self.functions]
            return make_request(messages, functions, self.function_call, parallel=False)
        # Functions reach the template as they were written.
        functions = [tool for tool in self.tools if tool.get("type") != "custom"]
        customs = (tool.get("custom") for tool in self.tools if tool.get("type") == "custom")
        toolbox.add([read(custom, Json, "custom tool") | {"type": "custom"} for custom in customs])
        tools = functions + toolbox.offered
        return make_request(messages, tools, self.tool_choice, self.parallel_tool_calls)


class _Completion(_Body, kw_only=True):
    prompt: str | list[str | int | list[int]] = ""
    suffix: str = ""
    logprobs: int | None = None
    echo: bool = False

    def prompts(self) -> list[str | list[int]]:
        given = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        if not (ids := [item for item in given if isinstance(item, int)]):
            return [item for item in given if not isinstance(item, int)]
        if len(ids) < len(given):
            raise RequestError("prompt mixes token ids with prompts; give each prompt a list")
        return [ids]

    def request(self, common: Request, prompt: str | list[int]) -> tuple[Request, str]:
        """Also gives the text to put before the reply, if the runner does not."""
        if isinstance(prompt, str) and not (self.echo and self.logprobs is not None):
            return replace(common, messages=(Message("user", prompt),)), prompt * self.echo
        if self.suffix:
            raise RequestError("token ids and scored text get no template; leave out suffix")
        bare = replace(common, echo=self.echo, think=False)
        if isinstance(prompt, str):
            return replace(bare, raw=prompt), ""
        if not all(0 <= token < 2**31 for token in prompt):
            raise RequestError("prompt holds a number that is no token; /api/tokenize gives ids")
        return replace(bare, raw="", tokens=prompt), ""


async def chat(context: RequestContext) -> Result:
    body = await context.body(_Chat)
    if "audio" in body.modalities:
        raise not_supported("audio outputs")
    request = replace(
        body.request(toolbox := Toolbox()),
        schema=body.format(),
        top_logprobs=read_logprobs(body.logprobs, body.top_logprobs),
        logit_bias=body.bias(),
    )
    model = await body.open_model(context, **body.own_options())
    request = body.applied(request, model, body.reasoning_effort)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    is_older = bool(body.functions) and not body.tools
    choices = [(request, ChatShape(toolbox, is_older)) for _ in range(body.n)]
    return await _respond(
        context,
        body,
        model,
        list(choices),
        {"id": context.trace.response_id("chatcmpl-"), "object": kind},
    )


async def complete(context: RequestContext) -> Result:
    body = await context.body(_Completion)
    if not 0 < len(prompts := body.prompts()) * body.n <= MAX_CHOICES:
        raise RequestError(f"the number of prompts times n must be from 1 to {MAX_CHOICES}")
    common = Request(
        suffix=body.suffix,
        schema=body.format(),
        top_logprobs=read_logprobs(body.logprobs is not None, body.logprobs or 0),
        logit_bias=body.bias(),
        truncate=False,
    )
    model = await body.open_model(context, **body.own_options())
    common = body.applied(common, model)
    choices: list[tuple[Request, Shape]] = []
    for prompt in prompts:
        request, echo = body.request(common, prompt)
        choices += [(request, TextShape(echo, request.echo)) for _ in range(body.n)]
    head = {"id": context.trace.response_id("cmpl-"), "object": "text_completion"}
    return await _respond(context, body, model, choices, head)


async def _respond(
    context: RequestContext,
    body: _Body,
    model: ModelHandle,
    choices: list[tuple[Request, Shape]],
    head: Json,
) -> Result:
    head |= {"created": int(time.time()), "model": body.model}
    requests, shapes = zip(*choices, strict=True)
    if body.render_only:
        return head | debug_info(await model.render(requests[0]))
    replies = [await model.generate(request, n % body.n) for n, request in enumerate(requests)]

    def choice(index: int, delta: Delta, is_last: bool) -> Json:
        reason = _finish_reason(replies[index], shapes[index]) if is_last else None
        return {"index": index, **shapes[index](delta, not body.stream), "finish_reason": reason}

    async def chunks() -> AsyncIterator[Json]:
        async for index, delta in _interleaved(context, replies):
            warnings = {} if delta else warnings_field(replies[index])
            yield head | {"choices": [choice(index, delta or Delta(), delta is None)], **warnings}
        if body.stream_options and body.stream_options.include_usage:
            yield head | {"choices": [], "usage": _usage(replies, body.n)}

    def heartbeat() -> Json | bytes:
        # Benchmarks take any chunk of a completion for its first token, and skip a comment.
        return (
            head | {"choices": [choice(0, Delta(), False)]} if isinstance(body, _Chat) else b":\n\n"
        )

    if body.stream:
        return Stream(chunks(), heartbeat)
    whole = [choice(index, await reply.whole(), True) for index, reply in enumerate(replies)]
    return head | {"choices": whole, "usage": _usage(replies, body.n), **warnings_field(*replies)}


async def _interleaved(
    context: RequestContext, replies: list[AsyncReply]
) -> AsyncIterator[tuple[int, Delta | None]]:
    """Each reply's deltas as they come, and then None."""
    # It is short, so that the replies run no further ahead of a slow client than a single one.
    arrivals = asyncio.Queue[tuple[int, Delta | None] | Exception](len(replies))

    async def forward(index: int, reply: AsyncReply) -> None:
        try:
            async for delta in reply:
                await arrivals.put((index, delta))
            await arrivals.put((index, None))
        except Exception as error:
            await arrivals.put(error)

    for index, reply in enumerate(replies):
        context.resources.callback(asyncio.create_task(forward(index, reply)).cancel)
    for _ in replies:
        while True:
            if isinstance(arrival := await arrivals.get(), Exception):
                raise arrival
            yield arrival
            if arrival[1] is None:
                break


def _finish_reason(reply: AsyncReply, shape: Shape) -> str:
    reason = reply.finished.reason
    return shape.calls_field if reply.has_calls and reason == "stop" else reason


def _usage(replies: list[AsyncReply], per_prompt: int) -> Json:
    firsts = [reply.finished for reply in replies[::per_prompt]]
    prompt = sum(finished.prompt_tokens for finished in firsts)
    output = sum(reply.finished.output_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": sum(first.cached_tokens for first in firsts)},
    }
