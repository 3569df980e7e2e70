"""/v1/responses, without stored state."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from wherry.api.asking import Target
from wherry.api.exchange import Dialect, Exchange, Result
from wherry.api.foreign import (
    Format,
    make_request,
    named_event,
    text_of,
    with_thinking,
)
from wherry.api.openai.response_events import ResponseWriter
from wherry.api.openai.wire import error_document, think_for
from wherry.conversation import call_arguments, role_named
from wherry.errors import RequestError
from wherry.messages import Json, Message, ToolCall, join_messages

# One document serves as the body of a refusal and as the last event of a stream that fails.
DIALECT = Dialect(
    "text/event-stream",
    line=named_event,
    error=lambda failure: {"type": "error", "message": failure.message} | error_document(failure),
)
_ECHOED = (
    "model",
    "instructions",
    "max_output_tokens",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
)


class _Item(Struct):
    type: str = "message"
    role: str = "user"
    content: str | list[Json] | None = None
    summary: list[Json] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str | None = None
    output: str | list[Json] | None = None


class _Text(Struct):
    format: Format | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _Body(Struct, kw_only=True):
    model: str = ""
    input: str | list[_Item] = ""
    instructions: str | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    stream: bool = False
    previous_response_id: str = ""
    conversation: str | Json = ""


async def respond(exchange: Exchange) -> Result:
    body = await exchange.body(_Body)
    if body.previous_response_id or body.conversation:
        raise RequestError("wherry stores no responses; send the whole conversation as input")
    functions = [tool for tool in body.tools if tool.get("type") == "function"]
    keys = ("name", "description", "parameters", "strict")
    tools = [{"function": {key: tool[key] for key in keys if tool.get(key)}} for tool in functions]
    request = make_request(_messages(body), tools, body.tool_choice, body.parallel_tool_calls)
    request = replace(request, schema=(body.text.format or Format()).read())
    options = {
        "num_predict": body.max_output_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
    }
    target = await Target.named(exchange, body.model, options)
    if others := [kind for tool in body.tools if (kind := str(tool.get("type"))) != "function"]:
        target.warnings.append(f"only function tools reach the model, not {', '.join(others)}")
    reply = await target.generate(with_thinking(request, target, think_for(body.reasoning.effort)))
    echoed = {name: getattr(body, name) for name in _ECHOED}
    events = ResponseWriter(reply, echoed, body.stream).events()
    if body.stream:
        return events
    response: Json = [event async for event in events][-1]["response"]
    return response


def _messages(body: _Body) -> list[Message]:
    items = body.input if isinstance(body.input, list) else [_Item(content=body.input)]
    turns = [[Message("system", body.instructions)]] if body.instructions else []
    for message in map(_message, items if body.input else []):
        # One turn's reasoning, text and calls come as separate items.
        if turns and turns[-1][0].role == message.role == "assistant" and not message.thinking:
            turns[-1].append(message)
        else:
            turns.append([message])
    return [join_messages(turn, (m.content for m in turn if m.content)) for turn in turns]


def _message(item: _Item) -> Message:
    match item.type:
        case "message":
            return Message(role_named(item.role), text_of(item.content))
        case "reasoning":
            return Message("assistant", thinking=text_of(item.content or item.summary))
        case "function_call":
            call = ToolCall(item.call_id, item.name, call_arguments(item.arguments))
            return Message("assistant", tool_calls=(call,))
        case "function_call_output":
            return Message("tool", text_of(item.output), tool_call_id=item.call_id)
    raise RequestError(
        f"input items of the type {item.type!r} are not supported; send message, reasoning, "
        "function_call and function_call_output items"
    )
