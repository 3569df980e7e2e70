"""Anthropic's routes: /v1/messages and its count_tokens."""

from collections.abc import AsyncIterator, Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from wherry.api.asking import Reply, Target
from wherry.api.exchange import Dialect, Exchange, Result
from wherry.api.foreign import (
    Format,
    make_request,
    named_event,
    new_id,
    part_text,
    pieces,
    text_of,
    warnings_field,
    with_thinking,
)
from wherry.api.openai.wire import error_type
from wherry.conversation import read, role_named
from wherry.errors import RequestError
from wherry.messages import CallPiece, Failed, Json, Message, Request, ToolCall

# Claude Code opens its system prompt with this and a nonce, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"


def _error(failure: Failed) -> Json:
    kind = "overloaded_error" if failure.status == 503 else error_type(failure)
    return {"type": "error", "error": {"type": kind, "message": failure.message}}


DIALECT = Dialect("text/event-stream", named_event, _error, heartbeat={"type": "ping"})


class _Message(Struct):
    role: str
    content: str | list[Json]


class _Block(Struct):
    type: str
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json | None = None
    tool_use_id: str = ""
    content: str | list[Json] | None = None
    is_error: bool | None = None


class _Tool(Struct):
    name: str
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def tool(self) -> Json:
        function = {"name": self.name, "description": self.description or ""}
        strict = {"strict": True} if self.strict else {}
        return {"function": function | {"parameters": self.input_schema} | strict}


class _Typed(Struct):
    type: str = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(Struct):
    format: Format | None = None


class _Body(Struct, kw_only=True):
    model: str = ""
    max_tokens: int | None = None
    messages: list[_Message] = []
    system: str | list[Json] = ""
    tools: list[_Tool] = []
    tool_choice: _Typed = msgspec.field(default_factory=_Typed)
    thinking: _Typed | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False


async def count_tokens(exchange: Exchange) -> Json:
    target, request = await _translated(exchange, await exchange.body(_Body))
    return {"input_tokens": len((await target.render(request)).tokens)}


async def messages(exchange: Exchange) -> Result:
    body = await exchange.body(_Body)
    if body.max_tokens is None or body.max_tokens < 0:
        raise RequestError("max_tokens is required, and cannot be negative")
    target, request = await _translated(exchange, body)
    reply = await target.generate(request)
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": body.model}
    if body.stream:
        return _events(reply, body, head)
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


async def _translated(exchange: Exchange, body: _Body) -> tuple[Target, Request]:
    if not body.messages:
        raise RequestError("there are no messages; give at least one")
    system = text_of(body.system)
    if system.startswith(_BILLING_HEADER):
        system = system.partition("\n")[2].lstrip()
    history = [Message("system", system)] if system else []
    history += [message for entry in body.messages for message in _messages(entry)]
    tools = [tool.tool() for tool in body.tools if tool.input_schema is not None]
    choice = body.tool_choice
    spellings: dict[str, str | Json] = {"any": "required", "tool": {"name": choice.name}}
    request = make_request(
        history,
        tools,
        spellings.get(choice.type, choice.type),
        not choice.disable_parallel_tool_use,
    )
    if body.output_config.format:
        request = replace(request, schema=body.output_config.format.read())
    options = {name: getattr(body, name) for name in ("temperature", "top_p", "top_k")}
    options |= {"num_predict": body.max_tokens, "stop": body.stop_sequences}
    target = await Target.named(exchange, body.model, options)
    if hosted := [tool.name for tool in body.tools if tool.input_schema is None]:
        target.warnings.append(
            f"tools with no input_schema do not reach the model: {', '.join(hosted)}"
        )
    think = None if body.thinking is None else body.thinking.type != "disabled"
    return target, with_thinking(request, target, think)


def _messages(entry: _Message) -> Iterator[Message]:
    """Tool results, which come inside a user's message here, become messages of their own."""
    role = role_named(entry.role)
    if isinstance(entry.content, str):
        yield Message(role, entry.content)
        return
    texts, thoughts, calls = [], [], []
    for part in entry.content:
        match block := read(part, _Block, "content block"):
            case _Block(type="tool_result"):
                text = ("Error: " if block.is_error else "") + text_of(block.content)
                yield Message("tool", text, tool_call_id=block.tool_use_id)
            case _Block(type="tool_use"):
                calls.append(ToolCall(block.id, block.name, block.input or {}))
            case _Block(type="thinking" | "redacted_thinking"):
                thoughts.append(block.thinking)
            case _:
                texts.append(part_text(part))
    if texts or thoughts or calls or not entry.content:
        yield Message(role, "\n\n".join(texts), "\n\n".join(thoughts), tuple(calls))


async def _events(reply: Reply, body: _Body, head: Json) -> AsyncIterator[Json]:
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


def _ending(reply: Reply, body: _Body) -> Json:
    finished = reply.finished
    if finished.reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if reply.has_calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    # A stop string of the model's own is how its turn ends.
    if finished.stop_string in (body.stop_sequences or ()):
        return {"stop_reason": "stop_sequence", "stop_sequence": finished.stop_string}
    return {"stop_reason": "end_turn", "stop_sequence": None}


def _usage(reply: Reply) -> Json:
    finished = reply.finished
    return {
        "input_tokens": finished.prompt_tokens - finished.cached_tokens,
        "cache_read_input_tokens": finished.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": finished.output_tokens,
    }
