"""Writes one choice of a completion, whole or in pieces."""

from typing import Protocol

from wherry.api.compat import streamed_calls, whole_calls
from wherry.api.logprobs import logprob_entries
from wherry.api.openai.toolbox import Toolbox
from wherry.protocol.messages import CallPiece, Delta, Json, ToolCall


class Shape(Protocol):
    # It is also the reason for which a reply with calls finishes.
    calls_field: str

    def __call__(self, delta: Delta, is_whole: bool) -> Json: ...


class ChatShape:
    def __init__(self, toolbox: Toolbox, is_older: bool) -> None:
        self._toolbox, self.calls_field = toolbox, "function_call" if is_older else "tool_calls"
        self._indexes: dict[str, int] = {}
        self._opening = {"role": "assistant"}

    def __call__(self, delta: Delta, is_whole: bool) -> Json:
        message: Json = {**self._opening, "content": delta.text}
        self._opening = {}
        if delta.thinking:
            message["reasoning"] = delta.thinking
        pieces = whole_calls(delta) if is_whole else streamed_calls(delta)
        calls = [self._call(piece) for piece in pieces if not self._is_custom(piece.name)]
        calls += [self._custom(call) for call in delta.tool_calls if self._is_custom(call.name)]
        if calls:
            is_older = self.calls_field == "function_call"
            message[self.calls_field] = calls[0]["function"] if is_older else calls
        logprobs = {"content": logprob_entries(delta.logprobs)} if delta.logprobs else None
        return {"message" if is_whole else "delta": message, "logprobs": logprobs}

    def _is_custom(self, name: str) -> bool:
        return self._toolbox.origin(name).kind == "custom"

    def _custom(self, call: ToolCall) -> Json:
        """A custom tool's call, whose text is read out of the whole arguments."""
        index = self._indexes[call.id] = len(self._indexes)
        custom = {
            "name": call.name,
            **(self._toolbox.origin(call.name).fields(call.arguments) or {}),
        }
        return {"index": index, "id": call.id, "type": "custom", "custom": custom}

    def _call(self, piece: CallPiece) -> Json:
        """Clients join every text of a call's entries, so its id and name come only once."""
        if piece.id in self._indexes:
            return {"index": self._indexes[piece.id], "function": {"arguments": piece.text}}
        index = self._indexes[piece.id] = len(self._indexes)
        function = {"name": piece.name, "arguments": piece.text}
        return {"index": index, "id": piece.id, "type": "function", "function": function}


class TextShape:
    calls_field = "tool_calls"

    def __init__(self, echo: str) -> None:
        self._echo, self._offset = echo, len(echo)

    def __call__(self, delta: Delta, is_whole: bool) -> Json:
        offsets = []
        for entry in delta.logprobs:
            offsets.append(self._offset)
            self._offset += len(entry.token)
        logprobs = {
            "tokens": [entry.token for entry in delta.logprobs],
            "token_logprobs": [entry.logprob for entry in delta.logprobs],
            "top_logprobs": [{x.token: x.logprob for x in e.top_logprobs} for e in delta.logprobs],
            "text_offset": offsets,
        }
        text, self._echo = self._echo + delta.text, ""
        thinking = {"reasoning": delta.thinking} if delta.thinking else {}
        return {"text": text, **thinking, "logprobs": logprobs if offsets else None}
