"""The input and the output of every kind of chat template."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Protocol

from wherry.protocol.messages import Json, Message, Think
from wherry.text.reply.syntax import CallSyntax, Channels, Tags


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Json, ...] = ()
    think: Think = None
    suffix: str = ""
    # The marks of the pictures in the messages, and what a vendor's template writes for one.
    marks: tuple[str, ...] = ()
    placeholder: str = ""
    variables: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Features:
    calls: CallSyntax | None = None
    thinking: Tags | None = None
    channels: Channels = field(default_factory=Channels)
    inserts: bool = False
    # It adds nothing to the prompt, so the user writes the control tokens.
    passes_through: bool = False


class Template(Hashable, Protocol):
    @property
    def features(self) -> Features: ...

    def render(self, conversation: Conversation) -> str: ...
