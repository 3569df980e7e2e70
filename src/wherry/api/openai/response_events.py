"""Writes a reply as the events of /v1/responses. The last of them holds the whole response."""

import time
from collections.abc import AsyncIterator, Iterator
from itertools import count

import msgspec

from wherry.api.compat import new_id, pieces
from wherry.api.ollama.wire import present
from wherry.api.openai.compaction import Compaction
from wherry.api.openai.toolbox import Toolbox
from wherry.api.openai.wire import error_document
from wherry.api.statuses import Failure
from wherry.protocol.messages import CallPiece, Finished, Json
from wherry.service.reply import AsyncReply

_THINKING = {"prefix": "rs_", "part": "reasoning_summary_part", "text": "reasoning_summary_text"}
_ANSWER = {"prefix": "msg_", "part": "content_part", "text": "output_text"}


def error_event(failure: Failure) -> Json:
    """A failure as an event, which serves as the body of a refusal too."""
    document = error_document(failure)
    return {
        "type": "error",
        "message": failure.message,
        "code": document["error"]["code"],
    } | document


def usage(replies: list[Finished]) -> Json:
    prompt, cached, output, thinking = (
        sum(getattr(finished, f"{kind}_tokens") for finished in replies)
        for kind in ("prompt", "cached", "output", "thinking")
    )
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": thinking},
        "total_tokens": prompt + output,
    }


class ResponseWriter:
    def __init__(self, id: str, echoed: Json, toolbox: Toolbox) -> None:
        """`echoed` are the request's fields that a response repeats."""
        self._toolbox, self._numbers = toolbox, count()
        self._output: list[Json] = []
        # The item that is being written: its kind, its id and its text so far.
        self._open: tuple[str, str, list[str]] | None = None
        # The same for a call.
        self._open_call: tuple[str, list[str]] | None = None
        self._fields = {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            **echoed,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "status": "in_progress",
            "output": [],
        }

    def heartbeat(self) -> Json:
        """A heartbeat is an event, since Codex takes no comment for a sign of life."""
        return self._event(
            "in_progress", response=self._fields | {"instructions": None, "tools": []}
        )

    def error(self, failure: Failure) -> Json:
        return error_event(failure) | {"sequence_number": next(self._numbers)}

    async def of_reply(self, reply: AsyncReply, is_streamed: bool) -> AsyncIterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._fields)
        async for kind, piece in pieces(reply, is_streamed):
            for event in (
                self._call(piece) if isinstance(piece, CallPiece) else self._text(kind, piece)
            ):
                yield event
        for event in self._close():
            yield event
        yield self._ending([reply.finished], reply.warnings, reply.finished.reason == "length")

    async def of_compaction(self, compaction: Compaction) -> AsyncIterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._fields)
        yield self._item_event("added", item := await compaction.item())
        yield self._finish_item(item)
        yield self._ending(compaction.finished, compaction.warnings, is_cut=False)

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
        origin, is_first = self._toolbox.origin(piece.name), not self._open_call
        id, texts = self._open_call or (new_id("fc_"), [])
        texts.append(piece.text)
        self._open_call = (id, texts) if piece.state == "open" else None
        item = {
            "id": id,
            "call_id": piece.id,
            "name": origin.name,
            **present(namespace=origin.namespace),
        }
        if origin.kind == "function":
            yield from self._function_call(item, piece.text, texts, is_first)
        elif not self._open_call:
            # The other kinds are read out of the whole arguments.
            text = "".join(texts)
            if (fields := origin.fields(msgspec.json.decode(text))) is None:
                yield from self._function_call(item, text, texts, is_first=True)
            else:
                yield from self._other_call(origin.kind, item | fields)

    def _function_call(
        self, item: Json, text: str, texts: list[str], is_first: bool
    ) -> Iterator[Json]:
        item = {"type": "function_call"} | item
        if is_first:
            yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        place = {"item_id": item["id"], "output_index": len(self._output)}
        yield self._event("function_call_arguments.delta", **place, delta=text)
        if not self._open_call:
            whole = {"name": item["name"], "arguments": "".join(texts)}
            yield self._event("function_call_arguments.done", **place, **whole)
            yield self._finish_item(item | whole | {"status": "completed"})

    def _other_call(self, kind: str, item: Json) -> Iterator[Json]:
        item = {"type": "custom_tool_call" if kind == "custom" else f"{kind}_call"} | item
        begun = {"status": "in_progress"} | ({"input": ""} if kind == "custom" else {})
        yield self._item_event("added", item | begun)
        if kind == "custom":
            place = {"item_id": item["id"], "output_index": len(self._output)}
            yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
            yield self._event("custom_tool_call_input.done", **place, input=item["input"])
        yield self._finish_item(item | {"status": "completed"})

    def _ending(self, replies: list[Finished], warnings: list[str], is_cut: bool) -> Json:
        fields = {
            "status": (status := "incomplete" if is_cut else "completed"),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output,
            "usage": usage(replies),
        }
        return self._event(status, response=self._fields | fields | present(warnings=warnings))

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


def _part(kind: str, text: str) -> Json:
    if kind == "thinking":
        return {"type": "summary_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _item(kind: str, id: str, text: str | None) -> Json:
    """An output item. With no text, it is as it is first announced."""
    parts = [] if text is None else [_part(kind, text)]
    if kind == "thinking":
        return {"type": "reasoning", "id": id, "summary": parts}
    status = "in_progress" if text is None else "completed"
    return {"type": "message", "id": id, "role": "assistant", "status": status, "content": parts}
