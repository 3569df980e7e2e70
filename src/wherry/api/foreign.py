"""What the OpenAI and Anthropic dialects have in common."""

import secrets
from collections.abc import AsyncIterator
from typing import Literal

import msgspec
from msgspec.structs import replace

from wherry.api.asking import Reply, Target
from wherry.conversation import not_supported, read_tools, with_tool_names
from wherry.errors import RequestError
from wherry.messages import Json, Message, Request, Think, ToolCall

_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_MEDIA = {"image": "images", "audio": "audio inputs", "file": "files", "document": "documents"}

# A reply as these dialects tell it: runs of thinking and of text, and whole calls.
Piece = tuple[Literal["thinking", "text"], str] | tuple[Literal["call"], ToolCall]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def named_event(document: Json) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (document["type"].encode(), msgspec.json.encode(document))


def arguments_text(call: ToolCall) -> str:
    return msgspec.json.encode(call.arguments).decode()


def text_of(content: str | list[Json] | None) -> str:
    """Parts are joined as Ollama joins neighbouring messages."""
    if not isinstance(content, list):
        return content or ""
    return "\n\n".join(map(part_text, content))


def part_text(part: Json) -> str:
    kind = str(part.get("type", "text"))
    text = part.get("refusal" if kind == "refusal" else "text")
    if kind in _TEXT_PARTS and isinstance(text, str):
        return text
    for word, things in _MEDIA.items():
        if word in kind:
            raise not_supported(things)
    raise RequestError(f"a content part of the type {kind!r} has no text; send text parts")


def make_request(
    messages: list[Message], tools: list[Json], choice: str, chosen: str | None = None
) -> Request:
    """`choice` is auto, none or required. `chosen` names the one tool that must be called."""
    if not messages:
        raise RequestError("there are no messages; give at least one")
    if choice not in ("auto", "none", "required"):
        raise RequestError(f"tool_choice cannot be {choice!r}; use auto, none, required or a tool")
    offered = read_tools(tools)
    names = tuple(tool["function"]["name"] for tool in offered)
    required = (chosen,) if chosen else names if choice == "required" else ()
    if (chosen and chosen not in names) or (choice == "required" and not names):
        raise RequestError("tool_choice asks for a tool that is not in tools; add it there")
    return Request(
        messages=with_tool_names(messages),
        tools=() if choice == "none" else offered,
        required_tools=required,
        # These APIs refuse a prompt that is too long, and end a reply that fills the context.
        truncate=False,
        shift=False,
    )


def with_thinking(request: Request, target: Target, think: Think) -> Request:
    """Coding tools ask every model to think, so one that cannot is no error here."""
    if think and "thinking" not in target.profile.capabilities:
        target.warnings.append(f"{target.profile.label} does not support thinking")
        return request
    return replace(request, think=think)


def warnings_field(reply: Reply) -> Json:
    return {"warnings": reply.warnings} if reply.warnings else {}


async def pieces(reply: Reply) -> AsyncIterator[Piece]:
    async for delta in reply:
        if delta.thinking:
            yield "thinking", delta.thinking
        if delta.text:
            yield "text", delta.text
        for call in delta.tool_calls:
            yield "call", call
