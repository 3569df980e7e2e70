"""Anthropic's routes: /v1/messages and its count_tokens."""

from collections.abc import AsyncIterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from wherry.api.anthropic.history import Entry, History, OutputConfig
from wherry.api.anthropic.tools import Tools
from wherry.api.compat import (
    Format,
    make_request,
    named_event,
    pieces,
    text_of,
    warnings_field,
    with_effort,
    with_thinking,
)
from wherry.api.context import RequestContext
from wherry.api.endpoint import Dialect, Result, Stream
from wherry.api.openai.wire import error_type
from wherry.api.statuses import Failure
from wherry.errors import RequestError
from wherry.protocol.messages import CallPiece, Json, Message, Request, ToolCall
from wherry.service.handle import ModelHandle
from wherry.service.reply import AsyncReply

# Claude Code opens its system prompt with this and a nonce, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"


def _error(failure: Failure) -> Json:
    kind = "overloaded_error" if failure.status == 503 else error_type(failure)
    return {"type": "error", "error": {"type": kind, "message": failure.message}}


DIALECT = Dialect("text/event-stream", named_event, _error)


class _Choice(Struct):
    type: str = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str = ""
    budget_tokens: int | None = None


class _ContextManagement(Struct):
    edits: list[Json] = []


class _Body(Struct, kw_only=True):
    model: str = ""
    max_tokens: int | None = None
    messages: list[Entry] = []
    system: str | list[Json] = ""
    tools: list[Json] = []
    tool_choice: _Choice = msgspec.field(default_factory=_Choice)
    thinking: _Thinking = msgspec.field(default_factory=_Thinking)
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: Format | None = None
    context_management: _ContextManagement = msgspec.field(default_factory=_ContextManagement)
    temperature: float | None = None
    top_p: float | None = None
    top_k: float | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False


async def count_tokens(context: RequestContext) -> Json:
    model, request = await _translated(context, await context.body(_Body))
    return {"input_tokens": len((await model.render(request)).tokens)}


async def messages(context: RequestContext) -> Result:
    body = await context.body(_Body)
    if body.max_tokens is None or body.max_tokens < 0:
        raise RequestError("max_tokens is required, and cannot be negative")
    model, request = await _translated(context, body)
    reply = await model.generate(request)
    head = {
        "id": context.trace.response_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": body.model,
    }
    if body.stream:
        return Stream(_events(reply, body, head), lambda: {"type": "ping"})
    whole = await reply.whole()
    blocks = [
        _block(kind, text)
        for kind, text in (("thinking", whole.thinking), ("text", whole.text))
        if text
    ]
    blocks += [_call_block(call) | {"input": call.arguments} for call in whole.tool_calls]
    return head | {
        "content": blocks,
        **_ending(reply, body),
        "usage": _usage(reply),
        **warnings_field(reply),
    }


async def _translated(context: RequestContext, body: _Body) -> tuple[ModelHandle, Request]:
    if not body.messages:
        raise RequestError("there are no messages; give at least one")
    system = text_of(body.system)
    if system.startswith(_BILLING_HEADER):
        system = system.partition("\n")[2].lstrip()
    tools, choice = Tools(body.tools), body.tool_choice
    history = History(body.messages, tools)
    tools.offer(choice.name or "")
    spellings: dict[str, str | Json] = {"any": "required", "tool": {"name": choice.name}}
    request = make_request(
        [Message("system", system)] * bool(system) + history.messages,
        tools.offered,
        spellings.get(choice.type, choice.type),
        not choice.disable_parallel_tool_use,
    )
    if format := body.output_config.format or body.output_format:
        request = replace(request, schema=format.read())
    options = {name: getattr(body, name) for name in ("temperature", "top_p", "top_k")}
    options |= {"num_predict": body.max_tokens, "stop": body.stop_sequences}
    options |= {"thinking_budget": body.thinking.budget_tokens}
    model = await context.model(body.model, options)
    model.warnings += tools.warnings
    # Claude Code asks in every turn that all thinking be kept, which is no edit.
    if any(edit.get("keep") != "all" for edit in body.context_management.edits):
        model.warnings.append("the edits of context_management were not made")
    if body.thinking.type in ("enabled", "disabled"):
        return model, with_thinking(request, model, body.thinking.type == "enabled")
    effort = history.effort or body.output_config.effort
    if effort and "thinking" in model.spec.capabilities:
        request = with_effort(request, model, "high" if effort == "xhigh" else effort)
    return model, request


async def _events(reply: AsyncReply, body: _Body, head: Json) -> AsyncIterator[Json]:
    usage = {"input_tokens": reply.prompt_tokens, "output_tokens": 0}
    opening: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
    yield {"type": "message_start", "message": head | opening}
    # The block that is being written, known by its kind or its call's id.
    index, current = -1, ""
    async for kind, piece in pieces(reply):
        if (name := piece.id if isinstance(piece, CallPiece) else kind) != current:
            if current:
                yield {"type": "content_block_stop", "index": index}
            index, current = index + 1, name
            block = _call_block(piece) if isinstance(piece, CallPiece) else _block(kind, "")
            yield {"type": "content_block_start", "index": index, "content_block": block}
        if isinstance(piece, CallPiece):
            delta = {"type": "input_json_delta", "partial_json": piece.text}
        else:
            delta = {"type": f"{kind}_delta", kind: piece}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    if current:
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": _ending(reply, body),
        "usage": _usage(reply),
        **warnings_field(reply),
    }
    yield {"type": "message_stop"}


def _block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _call_block(call: ToolCall | CallPiece) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}


def _ending(reply: AsyncReply, body: _Body) -> Json:
    finished = reply.finished
    if finished.reason == "length":
        reason = "model_context_window_exceeded" if finished.is_context_full else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": None}
    if reply.has_calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    # A stop string of the model's own is how its turn ends.
    if finished.stop_string in (body.stop_sequences or ()):
        return {"stop_reason": "stop_sequence", "stop_sequence": finished.stop_string}
    return {"stop_reason": "end_turn", "stop_sequence": None}


def _usage(reply: AsyncReply) -> Json:
    finished = reply.finished
    return {
        "input_tokens": finished.prompt_tokens - finished.cached_tokens,
        "cache_read_input_tokens": finished.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": finished.output_tokens,
    }
