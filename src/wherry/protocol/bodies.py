"""The bodies of Ollama's requests. The library reads its arguments as these too."""

from typing import Any

import msgspec

from wherry.errors import RequestError
from wherry.protocol.conversation import (
    read_format,
    read_logprobs,
    read_messages,
    read_think,
    read_tools,
    with_tool_choice,
)
from wherry.protocol.messages import Json, Message, Request
from wherry.protocol.pictures import read_picture, with_marks


class ModelBody(msgspec.Struct, kw_only=True):
    model: str = ""
    # The older spelling.
    name: str = ""

    def __post_init__(self) -> None:
        self.model = self.model or self.name


class RunBody(ModelBody, kw_only=True):
    options: Json = {}
    keep_alive: float | str | None = None


class TextBody(RunBody, kw_only=True):
    stream: bool = True
    format: Any = None
    think: bool | str | None = None
    truncate: bool | None = None
    shift: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    render_only: bool = msgspec.field(default=False, name="_debug_render_only")

    def request(self) -> Request:
        return Request(
            schema=read_format(self.format),
            think=read_think(self.think),
            top_logprobs=read_logprobs(self.logprobs, self.top_logprobs),
            truncate=self.truncate,
            shift=self.shift,
        )


class GenerateBody(TextBody, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: list[int] = msgspec.field(default_factory=list)
    raw: bool = False
    images: list[Any] = msgspec.field(default_factory=list)

    def request(self) -> Request:
        pictures = tuple(map(read_picture, self.images))
        prompt = with_marks(self.prompt, pictures)
        if self.raw and (self.system or self.template or self.context or self.suffix):
            raise RequestError(
                "raw mode takes no system, template, suffix or context; leave them out"
            )
        system = (Message("system", self.system),) if self.system else ()
        return msgspec.structs.replace(
            super().request(),
            messages=(*system, Message("user", prompt, pictures=pictures)),
            raw=prompt if self.raw else None,
            go_template=self.template,
            suffix=self.suffix,
            context=None if self.raw else self.context,
        )


class ChatBody(TextBody, kw_only=True):
    messages: list[Any] = msgspec.field(default_factory=list)
    tools: list[Json] = msgspec.field(default_factory=list)
    # OpenAI's fields, for what this dialect has no word for.
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True

    def request(self) -> Request:
        request = msgspec.structs.replace(
            super().request(), messages=read_messages(self.messages), tools=read_tools(self.tools)
        )
        return with_tool_choice(request, self.tool_choice, self.parallel_tool_calls)
