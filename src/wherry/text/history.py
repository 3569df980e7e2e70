"""Reshapes a conversation for templates that take only some shapes. No text is lost."""

import base64
import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace as with_fields
from itertools import groupby

from msgspec.structs import replace

from wherry.protocol.messages import Message, Think, ToolCall, join_messages
from wherry.text.template import Conversation

Messages = tuple[Message, ...]
# An id and a name, where None stands for any.
_Fit = tuple[str | None, str | None]

# Stands for the text after a last assistant message, which the model is to continue.
_CONTINUE_HERE = "\ufdef"


def is_unfinished(last: Message) -> bool:
    return last.role == "assistant" and not last.tool_calls


def continued(write: Callable[[Conversation], str], conversation: Conversation) -> str:
    *earlier, last = conversation.messages
    if not is_unfinished(last):
        return write(conversation)
    marked = (*earlier, replace(last, content=last.content + _CONTINUE_HERE))
    return write(with_fields(conversation, messages=marked)).rsplit(_CONTINUE_HERE, 1)[0]


def reasoning_effort(think: Think) -> str:
    return "medium" if not isinstance(think, str) else "high" if think == "max" else think


def paired(messages: Messages) -> Messages:
    """Every call has an id, and every result its call's id and name. Ollama's clients omit them."""
    result, waiting = [], _Unanswered([])
    for place, message in enumerate(messages):
        if message.tool_calls:
            numbered = enumerate(message.tool_calls)
            calls = [replace(call, id=call.id or f"call_{place}_{n}") for n, call in numbered]
            message, waiting = replace(message, tool_calls=tuple(calls)), _Unanswered(calls)
        elif message.role == "tool" and (call := waiting.take(message)):
            message = replace(
                message, tool_call_id=call.id, tool_name=message.tool_name or call.name
            )
        result.append(message)
    return tuple(result)


class _Unanswered:
    """One turn's calls. A result answers the first of those that it fits best."""

    def __init__(self, calls: list[ToolCall]) -> None:
        self._calls = dict(enumerate(calls))
        self._places: dict[_Fit, deque[int]] = defaultdict(deque)
        for place, call in self._calls.items():
            for fit in _fits(call.id, call.name):
                self._places[fit].append(place)

    def take(self, result: Message) -> ToolCall | None:
        for fit in _fits(result.tool_call_id, result.tool_name):
            while places := self._places[fit]:
                if call := self._calls.pop(places.popleft(), None):
                    return call
        return None


def _fits(id: str, name: str) -> list[_Fit]:
    return [(id, name), (id, None), (None, name), (None, None)]


def one_call_a_turn(messages: Messages) -> Messages:
    """Calls made together become turns of their own, each before its result. They are `paired`."""

    def turns() -> Iterator[Message]:
        later: dict[str, Message] = {}
        for message in messages:
            if message.role != "tool":
                yield from later.values()
                later = {
                    c.id: Message("assistant", tool_calls=(c,)) for c in message.tool_calls[1:]
                }
            elif message.tool_call_id in later:
                yield later.pop(message.tool_call_id)
            yield replace(message, tool_calls=message.tool_calls[:1])
        yield from later.values()

    return tuple(turns())


def with_short_ids(messages: Messages) -> Messages:
    """Mistral's ids are nine letters or digits."""

    def short(id: str) -> str:
        digest = base64.b32encode(hashlib.sha256(id.encode()).digest()).decode()
        return id if len(id) == 9 and id.isalnum() else digest[:9]

    return tuple(
        replace(
            m,
            tool_calls=tuple(replace(call, id=short(call.id)) for call in m.tool_calls),
            tool_call_id=short(m.tool_call_id) if m.role == "tool" else "",
        )
        for m in messages
    )


def with_preambles_as_thinking(messages: Messages) -> Messages:
    """gpt-oss's template has one place for what comes before a call."""
    return tuple(
        replace(m, content="", thinking=f"{m.thinking}\n\n{m.content}")
        if m.tool_calls and m.content and m.thinking
        else m
        for m in messages
    )


def systems_as_user(messages: Messages, start: int) -> Messages:
    """Moving a system message to the front would change the prefix that is cached, so it stays."""
    later = (replace(m, role="user") if m.role == "system" else m for m in messages[start:])
    return (*messages[:start], *later)


def merged(messages: Messages) -> Messages:
    """Neighbours of one role become one message, unless they are tool results."""
    result: list[Message] = []
    for role, neighbours in groupby(messages, lambda message: message.role):
        run = list(neighbours)
        result += run if role == "tool" else [join_messages(run, (m.content for m in run))]
    return tuple(result)
