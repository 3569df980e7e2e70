"""The parts that the OpenAI and Anthropic dialects have in common."""

import secrets
from collections.abc import AsyncIterator
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from wherry.errors import BadOutputError, RequestError
from wherry.protocol.conversation import (
    Media,
    grammar_format,
    read,
    read_format,
    read_think,
    read_tools,
    with_tool_choice,
    with_tool_names,
)
from wherry.protocol.messages import CallPiece, Delta, Json, Message, Request, Think
from wherry.protocol.pictures import paragraphs
from wherry.service.handle import ModelHandle
from wherry.service.reply import AsyncReply

_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
# By a word of a part's type.
_MEDIA = {
    **{word: word for word in ("image", "video", "file", "document")},
    "screenshot": "image",
    "audio": "audio clip",
    "upload": "file",
}
_Content: Any = str | list[Json] | None

# A reply as these dialects tell it: runs of thinking and of text, and pieces of calls.
Piece = tuple[Literal["thinking", "text"], str] | tuple[Literal["call"], CallPiece]


class _Document(msgspec.Struct):
    title: str | None = None
    context: str | None = None
    data: str | None = None
    content: str | list[Json] | None = None


class _Schema(msgspec.Struct):
    schema: Json | None = None


class Format(msgspec.Struct):
    """An output format. Chat completions nest the schema, which the other routes write flat."""

    type: str = "text"
    schema: Json | None = None
    json_schema: _Schema | None = None
    syntax: str = ""
    definition: str | None = None

    def read(self) -> Json | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        match self.type:
            case "text" if schema is None:
                return None
            case "grammar":
                return grammar_format(self.syntax, self.definition)
            case "json_schema" if schema is None:
                raise RequestError("the format json_schema lacks its schema; add one")
            case "json_schema" | "json_object":
                return read_format(schema or "json")
        raise RequestError(
            f"the format's type cannot be {self.type!r} here; "
            "use text, json_object, json_schema with a schema, or grammar"
        )


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def named_event(document: Json) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (document["type"].encode(), msgspec.json.encode(document))


def text_of(content: str | list[Json] | None, media: Media | None = None) -> str:
    """A content's text. Without `media`, all of its parts must be text."""
    if not isinstance(content, list):
        return content or ""
    return paragraphs(part_text(part, media) for part in content)


def message_of(role: str, content: str | list[Json] | None) -> Message:
    media = Media()
    return media.within(Message(role, text_of(content, media)))


def part_text(part: Json, media: Media | None = None) -> str:
    kind, source = str(part.get("type", "text")), part.get("source")
    text = part.get("refusal" if kind == "refusal" else "text")
    if kind in _TEXT_PARTS and isinstance(text, str):
        return text
    if kind == "search_result" or (
        kind == "document"
        and isinstance(source, dict)
        and source.get("type") in ("text", "content")
    ):
        document = read(part | source if isinstance(source, dict) else part, _Document, kind)
        body = document.data or text_of(document.content, media)
        heading = (document.title, source if isinstance(source, str) else None, document.context)
        return "\n".join(filter(None, (*heading, body)))
    medium = next((medium for word, medium in _MEDIA.items() if word in kind), None)
    if media and medium == "image":
        return media.picture(_picture_in(part))
    if media and medium:
        return media.other(medium)
    if media and media.is_result:
        return json_text(part)
    raise RequestError(f"a content part of the type {kind!r} has no text; send text parts")


def _picture_in(part: Json) -> object:
    """Chat completions nest a URL, responses write it flat, and Anthropic's blocks have sources."""
    holder = part.get("image_url") or part.get("source") or part
    return holder.get("data") or holder.get("url") if isinstance(holder, dict) else holder


def tool_result(content: object, call_id: str, name: str = "", prefix: str = "") -> Message:
    media, parts = Media(is_result=True), [content] if isinstance(content, dict) else content
    text = prefix + text_of(read(parts, _Content, "tool's result"), media)
    return media.within(Message("tool", text, tool_name=name, tool_call_id=call_id))


def json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()


def make_request(
    messages: list[Message], tools: list[Json], choice: str | Json = "auto", parallel: bool = True
) -> Request:
    if not messages:
        raise RequestError("there are no messages; give at least one")
    # These APIs refuse a prompt that is too long, and their agents then compact it.
    request = Request(messages=with_tool_names(messages), tools=read_tools(tools), truncate=False)
    return with_tool_choice(request, choice, parallel)


def with_thinking(request: Request, model: ModelHandle, think: Think) -> Request:
    """Coding tools ask every model to think, so one that cannot is no error here."""
    if think and "thinking" not in model.spec.capabilities:
        model.warnings.append(f"{model.spec.label} does not support thinking")
        return request
    return replace(request, think=think)


def with_effort(request: Request, model: ModelHandle, effort: str | None) -> Request:
    """A level that wherry does not know leaves the model's usual one."""
    try:
        return with_thinking(request, model, False if effort == "none" else read_think(effort))
    except RequestError:
        model.warnings.append(f"the reasoning effort {effort!r:.40} is unknown, and was not used")
        return request


def warnings_field(*replies: AsyncReply) -> Json:
    warnings = list(dict.fromkeys(warning for reply in replies for warning in reply.warnings))
    return {"warnings": warnings} if warnings else {}


def whole_calls(delta: Delta) -> list[CallPiece]:
    return [CallPiece(c.id, c.name, json_text(c.arguments), "whole") for c in delta.tool_calls]


def streamed_calls(delta: Delta) -> list[CallPiece]:
    """The pieces of calls to stream. A broken call raises, since clients would close and run it."""
    for piece in delta.call_pieces:
        if piece.state == "broken":
            raise BadOutputError(
                f"the model's call of {piece.name} broke off before its arguments were whole, and "
                "must not be run; ask again, and allow more tokens if the call is a long one"
            )
    return list(delta.call_pieces)


async def pieces(reply: AsyncReply, is_streamed: bool = True) -> AsyncIterator[Piece]:
    """A reply's pieces. Unless it is streamed, a call is one piece, and a broken one only text."""
    async for delta in reply:
        if delta.thinking:
            yield "thinking", delta.thinking
        if delta.text:
            yield "text", delta.text
        for piece in streamed_calls(delta) if is_streamed else whole_calls(delta):
            yield "call", piece
