"""Reads messages, tools and formats in Ollama's JSON, which the library and the API both take."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from wherry.errors import RequestError
from wherry.protocol.key_case import with_keys_of, with_tool_keys
from wherry.protocol.messages import (
    MAX_TOP_LOGPROBS,
    Json,
    Message,
    Picture,
    Request,
    Think,
    ToolCall,
)
from wherry.protocol.options import whole_if_possible
from wherry.protocol.pictures import paragraphs, read_picture, with_marks

T = TypeVar("T")

MAX_DEPTH = 100
_CONTAINERS = (dict, list)
_ROLES = {"developer": "system", "function": "tool"}
_SHORT_FORMS = ({"regex"}, {"lark"})
_THINK_LEVELS = {"minimal": "low", "xhigh": "max", "ultra": "max"} | {
    level: level for level in ("low", "medium", "high", "max")
}


class WireFunction(msgspec.Struct):
    name: str
    arguments: Json | str | None = None


class WireCall(msgspec.Struct):
    function: WireFunction
    id: str | None = None

    def call(self) -> ToolCall:
        return past_call(self.id or "", self.function.name, self.function.arguments)


class Media:
    """Collects the parts of a message that are no text, and gives the text to stand for each.

    Whatever a tool returned, it must not end the agent's run, so it leaves a remark and no error.
    """

    def __init__(self, is_result: bool = False) -> None:
        self.is_result = is_result
        self.pictures: list[Picture] = []
        self.unread: list[str] = []

    def picture(self, encoded: object) -> str:
        try:
            self.pictures.append(read_picture(encoded, self.is_result))
        except RequestError:
            if not self.is_result:
                raise
            return self.other("image")
        return self.pictures[-1].mark

    def other(self, kind: str) -> str:
        if not self.is_result:
            raise not_supported("audio inputs" if kind == "audio clip" else f"{kind}s")
        self.unread.append(kind)
        return in_place_of(kind)

    def within(self, message: Message) -> Message:
        unread, pictures = tuple(self.unread), tuple(self.pictures)
        return msgspec.structs.replace(message, unread=unread, pictures=pictures)


class _Message(msgspec.Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[WireCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        role = role_named(self.role)
        media = Media(is_result=role == "tool")
        marks = [media.picture(image) for image in self.images or ()]
        text = self.content or ""
        message = Message(
            role,
            paragraphs(filter(None, (text, *marks)))
            if media.is_result
            else with_marks(text, media.pictures),
            self.thinking or "",
            tuple(call.call() for call in self.tool_calls or ()),
            self.tool_name or "",
            self.tool_call_id or "",
        )
        return media.within(message)


class _Signature(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct):
    function: _Signature


class _Choice(msgspec.Struct):
    """Chat completions nest the fields that responses write flat."""

    name: str = ""
    function: "_Choice | None" = None
    custom: "_Choice | None" = None
    mode: str = "auto"
    tools: "list[_Choice] | None" = None
    allowed_tools: "_Choice | None" = None


def read(value: object, type: type[T], thing: str = "request") -> T:
    """Converts JSON to the type. As in Go, the keys of its fields ignore case."""
    try:
        return msgspec.convert(with_keys_of(type, value), type)
    except msgspec.ValidationError as error:
        raise RequestError(f"the {thing} is not valid: {error}") from None


def is_deeper(document: object, depth: int) -> bool:
    level = [document] if isinstance(document, _CONTAINERS) else []
    for _ in range(depth - 1):
        inner = (x.values() if isinstance(x, dict) else x for x in level)
        if not (level := [x for items in inner for x in items if isinstance(x, _CONTAINERS)]):
            return False
    return any(level)


def within_depth(document: T) -> T:
    """Refuses a deep document, since templates, grammars and protocols walk one by recursion."""
    if is_deeper(document, MAX_DEPTH):
        raise too_deep()
    return document


def too_deep() -> RequestError:
    return RequestError(f"the JSON is nested more than {MAX_DEPTH} deep; flatten it")


def as_json(value: object) -> Any:
    """A copy of the value that holds only what JSON can, and no half of a surrogate pair.

    Clients send strings that were cut in the middle of an emoji's escapes.
    """
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_builtin)
    return json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _as_builtin(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Collection) and not isinstance(value, bytes):
        return list(value)
    raise ValueError(f"it holds a value of the type {type(value).__name__}")


def not_supported(things: str) -> RequestError:
    return RequestError(f"{things} are not supported yet; send text and pictures alone")


def role_named(name: str) -> str:
    return _ROLES.get(name.lower(), name.lower())


def past_call(id: str, name: str, arguments: Json | str | None) -> ToolCall:
    """A call in the history. One whose arguments were cut off must not fail every later turn."""
    if not isinstance(arguments, str) or not arguments.strip():
        return ToolCall(id, name, arguments if isinstance(arguments, dict) else {})
    try:
        return ToolCall(id, name, within_depth(msgspec.json.decode(arguments, type=Json)))
    except (msgspec.DecodeError, RecursionError):
        return ToolCall(id, name, {}, arguments)


def in_place_of(kind: str) -> str:
    """The text that a model reads in place of a part of a tool's result that is no text."""
    return (
        f"[The tool returned {'an' if kind[0] in 'aeiou' else 'a'} {kind}, which you cannot see.]"
    )


def read_messages(entries: object) -> tuple[Message, ...]:
    return with_tool_names(m.message() for m in read(entries, list[_Message], "list of messages"))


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
    """The tools are checked, and otherwise reach the template as they were written."""
    read(tools, list[_Tool], "list of tools")
    return tuple({"type": "function"} | with_tool_keys(tool) for tool in tools)


def with_tool_choice(request: Request, choice: str | Json, parallel: bool) -> Request:
    """`choice` is OpenAI's `tool_choice`: a word, one tool, or a list of allowed tools."""
    given = (
        _Choice(mode=choice) if isinstance(choice, str) else read(choice, _Choice, "tool_choice")
    )
    given = given.allowed_tools or given.function or given.custom or given
    if given.name:
        given, parallel = _Choice(mode="required", tools=[given]), False
    if given.mode not in ("auto", "none", "required") or (
        isinstance(choice, dict) and given.tools is None
    ):
        raise RequestError(f"tool_choice cannot be {choice!r}; use auto, none, required or a tool")
    names = (
        None
        if given.tools is None
        else tuple((t.function or t.custom or t).name for t in given.tools)
    )
    offered = {tool["function"]["name"] for tool in request.tools}
    allowed = offered if names is None else set(names)
    if not allowed <= offered or (given.mode == "required" and not allowed):
        raise RequestError("tool_choice asks for a tool that is not in tools; add it there")
    return msgspec.structs.replace(
        request,
        callable_tools=() if given.mode == "none" else names,
        must_call=given.mode == "required",
        one_call=not parallel,
    )


def read_think(think: Think) -> Think:
    if not isinstance(think, str):
        return think
    if think not in _THINK_LEVELS:
        raise RequestError(f"think cannot be {think!r}; use true, false, low, medium, high or max")
    return _THINK_LEVELS[think]


def grammar_format(syntax: str, definition: object) -> Json:
    """OpenAI's spelling of a grammar. No JSON schema has this type."""
    format = {"type": "grammar", "syntax": syntax, "definition": definition}
    if syntax not in ("regex", "lark") or not isinstance(definition, str):
        raise RequestError("a grammar needs a syntax, regex or lark, and a text as its definition")
    return format


def read_format(format: object) -> Json | None:
    if format in (None, ""):
        return None
    if format == "json" or format == {}:
        return {"type": "object"}
    if not isinstance(format, dict):
        raise RequestError(
            f'format cannot be {format!r}; use "json", a JSON schema, '
            '{"regex": ...} or {"lark": ...}'
        )
    if format.get("type") == "grammar":
        return grammar_format(format.get("syntax", ""), format.get("definition"))
    return grammar_format(*next(iter(format.items()))) if set(format) in _SHORT_FORMS else format


def read_priority(priority: object) -> int:
    if type(priority := whole_if_possible(priority)) is not int or abs(priority) >= 2**63:
        raise RequestError(
            f"priority cannot be {priority!r}; give a whole number, which is lower for sooner"
        )
    return priority


def read_logprobs(is_wanted: bool, alternatives: int) -> int | None:
    if not 0 <= alternatives <= MAX_TOP_LOGPROBS:
        raise RequestError(f"top_logprobs must be from 0 to {MAX_TOP_LOGPROBS}")
    return alternatives if is_wanted or alternatives else None
