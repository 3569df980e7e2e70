"""Replaces a conversation by a summary that the model writes, in an item of Ollama's format."""

import base64
import hashlib
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec.structs import replace

from wherry.api.compat import json_text, make_request, new_id
from wherry.api.ollama.wire import present
from wherry.errors import TOO_LONG, BadOutputError, RequestError
from wherry.protocol.conversation import read_messages, within_depth
from wherry.protocol.messages import Delta, Finished, Json, Message, ToolCall
from wherry.protocol.pictures import split_at
from wherry.service.handle import ModelHandle
from wherry.service.reply import AsyncReply

MAX_SUMMARY_TOKENS = 4096
_TASK = (
    "This conversation is about to be replaced by a summary, from which you will go on working. "
    "Write that summary now. Keep the user's goal and rules, what was decided, which files were "
    "changed, what worked and what failed, and what is still to do."
)
_TOOL = {
    "function": {
        "name": "create_summary",
        "description": "Records the summary of the conversation.",
        "parameters": {
            "type": "object",
            "properties": {"summary": {"type": "string"}},
            "required": ["summary"],
            "additionalProperties": True,
        },
    }
}


class _Payload(msgspec.Struct):
    type: Literal["ollama_compaction"]
    version: Literal[1]
    summary: str
    retained: list[Json] | None = None


def is_ours(item: Json) -> bool:
    return _payload(item) is not None


def expanded(item: Json) -> list[Message]:
    """The summary as the result of a call, and the messages that were kept."""
    payload = _payload(item)
    assert payload
    id = "call_ollama_compaction_" + hashlib.sha256(payload.summary.encode()).hexdigest()[:12]
    call = ToolCall(id, "ollama_compaction_summary", {"version": 1})
    return [
        Message("assistant", tool_calls=(call,)),
        Message("tool", payload.summary, tool_name=call.name, tool_call_id=id),
        *read_messages(within_depth(payload.retained or [])),
    ]


def _payload(item: Json) -> _Payload | None:
    if item.get("type") == "compaction" and isinstance(text := item.get("encrypted_content"), str):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(text, type=_Payload)
    return None


class Compaction:
    """A summary under way. `finished` and `warnings` tell of all the replies that it took."""

    def __init__(self, model: ModelHandle, messages: list[Message]) -> None:
        if not messages:
            raise RequestError("there is nothing to compact; give the conversation as input")
        self._model, self._messages = model, messages
        self.finished: list[Finished] = []
        self.warnings: list[str] = []
        if not 0 <= model.options.num_predict < MAX_SUMMARY_TOKENS:
            model.options = replace(model.options, num_predict=MAX_SUMMARY_TOKENS)

    async def item(self) -> Json:
        retained = _in_progress(self._messages)
        summary = await self._summary(_without_open_calls(self._messages))
        payload = _Payload("ollama_compaction", 1, summary, list(map(_as_ollamas, retained)))
        return {"type": "compaction", "id": new_id("cmp_"), "encrypted_content": json_text(payload)}

    async def _summary(self, messages: list[Message]) -> str:
        """Summarizes the messages. If they leave no room for that, their first half goes first."""
        cuts = [n for n in range(2, len(messages)) if messages[n].role != "tool"]
        if (summary := await self._written(messages, may_cut=not cuts)) is not None:
            return summary
        cut = cuts[len(cuts) // 2]
        earlier = Message("user", f"A summary of the start:\n{await self._summary(messages[:cut])}")
        return await self._summary([earlier, *messages[cut:]])

    async def _written(self, messages: list[Message], may_cut: bool) -> str | None:
        """The summary that the model writes, or None if the context is too small."""
        capabilities, asked = self._model.spec.capabilities, [*messages, Message("user", _TASK)]
        requests = [make_request(asked, [])]
        if "tools" in capabilities:
            choices: list[str | Json] = [{"name": "create_summary"}, "auto"]
            requests = [make_request(asked, [_TOOL], choice, parallel=False) for choice in choices]
        for request in requests:
            think = False if "thinking" in capabilities else None
            try:
                reply = await self._model.generate(replace(request, think=think, truncate=may_cut))
            except RequestError as error:
                if TOO_LONG in str(error) and not may_cut:
                    return None
                raise
            whole = await reply.whole()
            self.finished.append(reply.finished)
            if reply.finished.is_context_full and not may_cut:
                return None
            if summary := self._read(reply, whole, takes_text=not request.must_call):
                return summary
        raise BadOutputError("the model wrote no summary; ask again, or choose a larger model")

    def _read(self, reply: AsyncReply, whole: Delta, takes_text: bool) -> str:
        warnings = reply.warnings
        summary = "".join(str(call.arguments.get("summary", "")) for call in whole.tool_calls)
        if takes_text and not summary.strip():
            summary = whole.text
            warnings.append("the model made no valid call for its summary, so its text was taken")
        if reply.finished.reason == "length":
            warnings.append("the summary was cut off at its limit of tokens")
        if summary.strip():
            self.warnings += [warning for warning in warnings if warning not in self.warnings]
        return summary.strip()


def _in_progress(messages: list[Message]) -> list[Message]:
    """The calls that have no result yet, or whose result the model has not yet seen."""
    last_turn = max((n for n, m in enumerate(messages) if m.role == "assistant"), default=0)
    done = {m.tool_call_id for m in messages[:last_turn] if m.role == "tool"}
    kept = []
    for place, message in enumerate(messages):
        if calls := tuple(call for call in message.tool_calls if call.id not in done):
            kept.append(Message("assistant", tool_calls=calls))
        elif message.role == "tool" and (place > last_turn or not message.tool_call_id):
            kept.append(message)
    return kept


def _without_open_calls(messages: list[Message]) -> list[Message]:
    """The messages without calls that have no result, which some templates refuse."""
    answered = {message.tool_call_id for message in messages if message.role == "tool"}
    closed = (
        replace(m, tool_calls=tuple(c for c in m.tool_calls if c.id in answered)) for m in messages
    )
    return [m for m in closed if m.role != "assistant" or m.content or m.tool_calls]


def _as_ollamas(message: Message) -> Json:
    calls = [
        {"id": c.id, "function": {"name": c.name, "arguments": c.broken_arguments or c.arguments}}
        for c in message.tool_calls
    ]
    optional = {
        "images": [base64.b64encode(picture.data).decode() for picture in message.pictures],
        "tool_calls": calls,
        "tool_name": message.tool_name,
        "tool_call_id": message.tool_call_id,
    }
    content = "".join(split_at((p.mark for p in message.pictures), message.content)[::2])
    return {"role": message.role, "content": content} | present(**optional)
