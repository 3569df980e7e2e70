"""Writes a reply as the events of /v1/responses. The last of them holds the whole response."""

import time
from collections.abc import AsyncIterator, Iterator
from itertools import count

from wherry.api.asking import Reply
from wherry.api.foreign import new_id, pieces, warnings_field
from wherry.messages import CallPiece, Json

_THINKING = {"prefix": "rs_", "part": "reasoning_summary_part", "text": "reasoning_summary_text"}
_ANSWER = {"prefix": "msg_", "part": "content_part", "text": "output_text"}


class ResponseWriter:
    def __init__(self, reply: Reply, echoed: Json, is_streamed: bool) -> None:
        """`echoed` are the request's fields that a response repeats."""
        self._reply, self._numbers = reply, count()
        self._output: list[Json] = []
        # The item that is being written: its kind, its id and its text so far.
        self._open: tuple[str, str, list[str]] | None = None
        # The same for a call.
        self._open_call: tuple[str, list[str]] | None = None
        self._is_streamed = is_streamed
        self._fields = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            **echoed,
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
            yield self._event("function_call_arguments.done", **place, **whole)
            yield self._finish_item(item | whole | {"status": "completed"})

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
