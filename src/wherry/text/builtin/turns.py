"""The parts that the built-in formats have in common."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from wherry.protocol.messages import Message
from wherry.text.template import Conversation

CHATML_ANSWER = "<|im_start|>assistant\n"


def chatml(turns: Iterable[tuple[str, str]]) -> str:
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)


def split_system(conversation: Conversation) -> tuple[str | None, tuple[Message, ...]]:
    first, *rest = messages = conversation.messages
    return (first.content, tuple(rest)) if first.role == "system" else (None, messages)


def runs(messages: tuple[Message, ...]) -> Iterator[tuple[list[Message], bool]]:
    """Each message alone, but results together; and whether it came after the last question."""
    question = max((n for n, m in enumerate(messages) if m.role == "user"), default=-1)
    for _, run in groupby(range(len(messages)), lambda n: -1 if messages[n].role == "tool" else n):
        places = list(run)
        yield [messages[n] for n in places], places[0] > question
