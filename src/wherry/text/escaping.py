"""Keeps text that looks like a control token from becoming one.

A marker is put inside each such text before the template runs. The tokenizer then finds whole
control tokens only where the template wrote them, and takes the markers out again.
"""

import re
from dataclasses import replace
from typing import Any

import msgspec

from wherry.errors import RequestError
from wherry.protocol.messages import Message, ToolCall
from wherry.text.template import Conversation
from wherry.text.tokenizer import any_of
from wherry.text.vocabulary import Vocabulary

_PRIVATE_USE = range(0xF0000, 0x110000)


class ControlTokenEscaper:
    def __init__(self, vocabulary: Vocabulary) -> None:
        # Some vocabularies add runs of spaces as tokens. Those are ordinary text.
        markup = [text for text in vocabulary.added if len(text.strip()) > 1]
        control = [text for text in markup if vocabulary.is_control(vocabulary.added[text])]
        self._markup, self._control = (_inside(texts) for texts in (markup, control))

    def apply(self, conversation: Conversation) -> tuple[Conversation, str]:
        """Returns the marked conversation, and a marker that was nowhere in it."""
        everything = msgspec.json.encode(conversation).decode()
        taken = set(re.findall("[\U000f0000-\U0010ffff]", everything))
        if not (marker := next((c for c in map(chr, _PRIVATE_USE) if c not in taken), "")):
            raise RequestError("the messages hold every private-use character; leave one out")
        marked = replace(
            conversation,
            messages=tuple(self._message(message, marker) for message in conversation.messages),
            tools=tuple(_marked(tool, self._markup, marker) for tool in conversation.tools),
            suffix=_marked(conversation.suffix, self._markup, marker),
            variables=_marked(conversation.variables, self._markup, marker),
        )
        return marked, marker

    def _message(self, message: Message, marker: str) -> Message:
        if message.is_stored:
            return message

        def mark(value: Any, pattern: re.Pattern[str] = self._markup) -> Any:
            return _marked(value, pattern, marker)

        calls = (ToolCall(*map(mark, msgspec.structs.astuple(c))) for c in message.tool_calls)
        return Message(
            mark(message.role),
            # The model wrote tags such as <think> as tokens, and should read them so again.
            mark(message.content, self._control if message.role == "assistant" else self._markup),
            mark(message.thinking),
            tuple(calls),
            mark(message.tool_name),
            mark(message.tool_call_id),
        )


def _inside(texts: list[str]) -> re.Pattern[str]:
    """Matches the first character of each of the texts, even where they overlap."""
    return re.compile(f"(?=(?:{any_of(texts).pattern})).", re.DOTALL)


def _marked(value: Any, pattern: re.Pattern[str], marker: str) -> Any:
    if isinstance(value, str):
        return pattern.sub(lambda match: match[0] + marker, value)
    if isinstance(value, list):
        return [_marked(item, pattern, marker) for item in value]
    if isinstance(value, dict):
        return {_marked(k, pattern, marker): _marked(v, pattern, marker) for k, v in value.items()}
    return value
