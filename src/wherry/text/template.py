"""What every kind of chat template takes and gives."""

from dataclasses import dataclass
from typing import Protocol

from wherry.messages import Json, Message, Think
from wherry.text.thinking import ThinkingTags
from wherry.text.tool_calls import CallSyntax


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Json, ...] = ()
    think: Think = None
    suffix: str = ""


@dataclass(frozen=True)
class Features:
    calls: CallSyntax | None = None
    thinking: ThinkingTags | None = None
    inserts: bool = False
    # It adds nothing to the prompt, so the user writes the control tokens.
    passes_through: bool = False


class Template(Protocol):
    @property
    def features(self) -> Features: ...

    def render(self, conversation: Conversation) -> str: ...
