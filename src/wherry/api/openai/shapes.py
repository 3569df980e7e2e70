"""Writes one choice of a completion, whole or in pieces."""

import codecs
from typing import Protocol

from wherry.api.compat import streamed_calls, whole_calls
from wherry.api.logprobs import logprob_entries
from wherry.api.openai.toolbox import Toolbox
from wherry.protocol.messages import CallPiece, Delta, Json, Logprob, ToolCall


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

    def __init__(self, lead: str, has_prompt: bool) -> None:
        """`lead` goes before the text. With `has_prompt`, the first delta's text holds that."""
        self._lead, self._offset = lead, len(lead)
        self._prompt, self._is_prompt_next = "", has_prompt
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, delta: Delta, is_whole: bool) -> Json:
        if self._is_prompt_next and delta.text:
            self._prompt = delta.text
        tokens, scores, alternatives, offsets = [], list[float | None](), list[Json | None](), []
        for entry in delta.logprobs:
            # Nothing predicts a prompt's first token.
            is_first, self._is_prompt_next = self._is_prompt_next, False
            tokens.append(entry.token)
            scores.append(None if is_first else entry.logprob)
            alternatives.append(None if is_first else _alternatives(entry))
            offsets.append(self._offset_of(entry, is_first))
        logprobs = {
            "tokens": tokens,
            "token_logprobs": scores,
            "top_logprobs": alternatives,
            "text_offset": offsets,
        }
        text, self._lead = self._lead + delta.text, ""
        thinking = {"reasoning": delta.thinking} if delta.thinking else {}
        return {"text": text, **thinking, "logprobs": logprobs if tokens else None}

    def _offset_of(self, entry: Logprob, is_first: bool) -> int:
        offset, text = self._offset, self._decoder.decode(entry.piece)
        if offset < len(self._prompt) and not self._prompt.startswith(text, offset):
            # A tokenizer adds a space, or a start token, that the text lacks.
            text = text[1:] if text[0] == " " else "" if is_first else text
        self._offset += len(text)
        return offset


def _alternatives(entry: Logprob) -> Json:
    """The chosen token is always among them. Of two that read alike, the likelier is given."""
    found: Json = {}
    for each in (*entry.top_logprobs, entry):
        found.setdefault(each.token, each.logprob)
    return found
