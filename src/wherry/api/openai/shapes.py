"""Writes one choice of a completion, whole or in pieces."""

from typing import Protocol

from wherry.api.foreign import streamed_calls, whole_calls
from wherry.api.logprobs import logprob_entries
from wherry.messages import CallPiece, Delta, Json


class Shape(Protocol):
    def __call__(self, delta: Delta, is_whole: bool) -> Json: ...


class ChatShape:
    def __init__(self) -> None:
        self._indexes: dict[str, int] = {}
        self._opening = {"role": "assistant"}

    def __call__(self, delta: Delta, is_whole: bool) -> Json:
        message: Json = {**self._opening, "content": delta.text}
        self._opening = {}
        if delta.thinking:
            message["reasoning"] = delta.thinking
        if pieces := whole_calls(delta) if is_whole else streamed_calls(delta):
            message["tool_calls"] = list(map(self._call, pieces))
        logprobs = {"content": logprob_entries(delta.logprobs)} if delta.logprobs else None
        return {"message" if is_whole else "delta": message, "logprobs": logprobs}

    def _call(self, piece: CallPiece) -> Json:
        """Clients join every text of a call's entries, so its id and name come only once."""
        if piece.id in self._indexes:
            return {"index": self._indexes[piece.id], "function": {"arguments": piece.text}}
        index = self._indexes[piece.id] = len(self._indexes)
        function = {"name": piece.name, "arguments": piece.text}
        return {"index": index, "id": piece.id, "type": "function", "function": function}


class TextShape:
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
            "top_logprobs": [{x.token: x.logprob for x in e.alternatives} for e in delta.logprobs],
            "text_offset": offsets,
        }
        text, self._echo = self._echo + delta.text, ""
        thinking = {"reasoning": delta.thinking} if delta.thinking else {}
        return {"text": text, **thinking, "logprobs": logprobs if offsets else None}
