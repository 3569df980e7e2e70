"""Reads messages, tools and formats in Ollama's JSON, which the library and the API both take."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from wherry.errors import RequestError
from wherry.messages import MAX_TOP_LOGPROBS, Json, Message, Think, ToolCall

T = TypeVar("T")

MAX_DEPTH = 100
_ROLES = {"developer": "system", "function": "tool"}
_THINK_LEVELS = {"minimal": "low", "xhigh": "max", "ultra": "max"} | {
    level: level for level in ("low", "medium", "high", "max")
}


class _Function(msgspec.Struct):
    name: str
    arguments: Json | str | None = None


class WireCall(msgspec.Struct):
    function: _Function
    id: str | None = None

    def call(self) -> ToolCall:
        return ToolCall(self.id or "", self.function.name, call_arguments(self.function.arguments))


class _Message(msgspec.Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[WireCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Signature(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(msgspec.Struct):
    function: _Signature


def read(value: object, type: type[T], thing: str = "request") -> T:
    try:
        return msgspec.convert(value, type)
    except msgspec.ValidationError as error:
        raise RequestError(f"the {thing} is not valid: {error}") from None


def within_depth(document: T) -> T:
    """Templates, grammars and the runner's protocol all walk a document by recursion."""
    level: list[object] = [document]
    for _ in range(MAX_DEPTH):
        inner = (
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        )
        if not (level := [item for items in inner for item in items]):
            return document
    raise RequestError(f"the JSON is nested more than {MAX_DEPTH} deep; flatten it")


def not_supported(things: str) -> RequestError:
    return RequestError(f"{things} are not supported yet; send text alone")


def role_named(name: str) -> str:
    return _ROLES.get(name.lower(), name.lower())


def call_arguments(arguments: Json | str | None) -> Json:
    if not isinstance(arguments, str) or not arguments.strip():
        return arguments if isinstance(arguments, dict) else {}
    try:
        return within_depth(msgspec.json.decode(arguments, type=Json))
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"a tool call's arguments are not a JSON object: {error}") from None


def read_messages(entries: object) -> tuple[Message, ...]:
    messages = read(entries, list[_Message], "list of messages")
    if any(message.images for message in messages):
        raise not_supported("images")
    return with_tool_names(
        Message(
            role_named(m.role),
            m.content or "",
            m.thinking or "",
            tuple(call.call() for call in m.tool_calls or ()),
            m.tool_name or "",
            m.tool_call_id or "",
        )
        for m in messages
    )


def with_tool_names(messages: Iterable[Message]) -> tuple[Message, ...]:
    """A result that gives only its call's id gets the tool's name too."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {call.id: call.name for call in message.tool_calls if call.id}
        name = message.tool_name or names.get(message.tool_call_id, "")
        named.append(msgspec.structs.replace(message, tool_name=name))
    return tuple(named)


def read_tools(tools: list[Json]) -> tuple[Json, ...]:
    """They are checked, and otherwise reach the template as they were written."""
    read(tools, list[_Tool], "list of tools")
    return tuple({"type": "function"} | tool for tool in tools)


def read_think(think: Think) -> Think:
    if not isinstance(think, str):
        return think
    if think not in _THINK_LEVELS:
        raise RequestError(f"think cannot be {think!r}; use true, false, low, medium, high or max")
    return _THINK_LEVELS[think]


def read_format(format: object) -> Json | None:
    if format in (None, ""):
        return None
    if format == "json" or format == {}:
        return {"type": "object"}
    if isinstance(format, dict):
        return format
    raise RequestError(f'format cannot be {format!r}; use "json" or a JSON schema')


def read_logprobs(is_wanted: bool, alternatives: int) -> int | None:
    if not 0 <= alternatives <= MAX_TOP_LOGPROBS:
        raise RequestError(f"top_logprobs must be from 0 to {MAX_TOP_LOGPROBS}")
    return alternatives if is_wanted or alternatives else None
