"""/v1/responses, without stored state."""

import time
from collections.abc import AsyncIterator, Iterator
from itertools import count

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
    pieces,
    text_of,
    warnings_field,
    with_thinking,
)
from wherry.api.openai.wire import error_document, think_for
from wherry.conversation import call_arguments, role_named
from wherry.errors import RequestError
from wherry.messages import CallPiece, Json, Message, ToolCall

# One document serves as the body of a refusal and as the last event of a stream that fails.
DIALECT = Dialect(
    "text/event-stream",
    line=named_event,
    error=lambda failure: {"type": "error", "message": failure.message} | error_document(failure),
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
    if others := [str(tool.get("type")) for tool in body.tools if tool not in functions]:
        target.warnings.append(f"only function tools reach the model, not {', '.join(others)}")
    reply = await target.generate(with_thinking(request, target, think_for(body.reasoning.effort)))
    events = _Response(body, reply).events()
    if body.stream:
        return events
    response: Json = [event async for event in events][-1]["response"]
    return response


def _messages(body: _Body) -> list[Message]:
    items = body.input if isinstance(body.input, list) else [_Item(content=body.input)]
    messages = [Message("system", body.instructions)] if body.instructions else []
    for message in map(_message, items if body.input else []):
        last = messages[-1] if messages else None
        # One turn's reasoning, text and calls come as separate items.
        if last and last.role == message.role == "assistant" and not message.thinking:
            content = "\n\n".join(filter(None, (last.content, message.content)))
            messages[-1] = replace(
                last, content=content, tool_calls=last.tool_calls + message.tool_calls
            )
        else:
            messages.append(message)
    return messages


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


class _Response:
    def __init__(self, body: _Body, reply: Reply) -> None:
        self._reply, self._numbers = reply, count()
        self._output: list[Json] = []
        # The item that is being written: its kind, its id and its text so far.
        self._open: tuple[str, str, list[str]] | None = None
        # The same for a call.
        self._open_call: tuple[str, list[str]] | None = None
        self._is_streamed = body.stream
        self._fields = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    async def events(self) -> AsyncIterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._fields | {"status": "in_progress", "output": []})
        async for kind, piece in pieces(self._reply, self._is_streamed):
            for event in (
                self._call(piece) if isinstance(piece, CallPiece) else self._text(kind, piece)
            ):
                yield event
        for event in self._close():
            yield event
        summary = self._summary()
        yield self._event(summary["status"], response=self._fields | summary)

    def _text(self, kind: str, text: str) -> Iterator[Json]:
        names = _THINKING if kind == "thinking" else _ANSWER
        if not self._open or self._open[0] != kind:
            yield from self._close()
            self._open = kind, new_id(names["prefix"]), []
            yield self._item_event("added", _item(kind, self._open[1], None))
            yield self._part_event(f"{names['part']}.added", part=_part(kind, ""))
        self._open[2].append(text)
        yield self._part_event(f"{names['text']}.delta", delta=text, logprobs=[])

    def _close(self) -> Iterator[Json]:
        if self._open:
            kind, id, texts = self._open
            names, text = _THINKING if kind == "thinking" else _ANSWER, "".join(texts)
            yield self._part_event(f"{names['text']}.done", text=text, logprobs=[])
            yield self._part_event(f"{names['part']}.done", part=_part(kind, text))
            self._open = None
            yield self._finish_item(_item(kind, id, text))

    def _call(self, piece: CallPiece) -> Iterator[Json]:
        yield from self._close()
        id, texts = self._open_call or (new_id("fc_"), [])
        item = {"type": "function_call", "id": id, "call_id": piece.id, "name": piece.name}
        if not self._open_call:
            yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        texts.append(piece.text)
        self._open_call = (id, texts) if piece.state == "open" else None
        place = {"item_id": id, "output_index": len(self._output)}
        yield self._event("function_call_arguments.delta", **place, delta=piece.text)
        if not self._open_call:
            whole = {"name": piece.name, "arguments": "".join(texts)}
            status = "completed" if piece.state == "whole" else "incomplete"
            yield self._event("function_call_arguments.done", **place, **whole)
            yield self._finish_item(item | whole | {"status": status})

    def _summary(self) -> Json:
        finished = self._reply.finished
        is_cut = finished.reason == "length"
        return {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output,
            "usage": {
                "input_tokens": finished.prompt_tokens,
                "input_tokens_details": {"cached_tokens": finished.cached_tokens},
                "output_tokens": finished.output_tokens,
                "output_tokens_details": {"reasoning_tokens": finished.thinking_tokens},
                "total_tokens": finished.prompt_tokens + finished.output_tokens,
            },
            **warnings_field(self._reply),
        }

    def _finish_item(self, item: Json) -> Json:
        event = self._item_event("done", item)
        self._output.append(item)
        return event

    def _item_event(self, name: str, item: Json) -> Json:
        return self._event(f"output_item.{name}", output_index=len(self._output), item=item)

    def _part_event(self, name: str, **fields: object) -> Json:
        assert self._open
        index = "summary_index" if self._open[0] == "thinking" else "content_index"
        place = {"item_id": self._open[1], "output_index": len(self._output), index: 0}
        return self._event(name, **place, **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


_THINKING = {"prefix": "rs_", "part": "reasoning_summary_part", "text": "reasoning_summary_text"}
_ANSWER = {"prefix": "msg_", "part": "content_part", "text": "output_text"}


def _part(kind: str, text: str) -> Json:
    if kind == "thinking":
        return {"type": "summary_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _item(kind: str, id: str, text: str | None) -> Json:
    """With no text, the item as it is first announced."""
    parts = [] if text is None else [_part(kind, text)]
    if kind == "thinking":
        return {"type": "reasoning", "id": id, "summary": parts}
    status = "in_progress" if text is None else "completed"
    return {"type": "message", "id": id, "role": "assistant", "status": status, "content": parts}
