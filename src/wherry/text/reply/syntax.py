"""Describes how a model writes its reply. The parser reads by it, and the grammar writes by it."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

# They may begin a call, but do not mark one.
BRACKETS = ("{", "[")


class Tags(NamedTuple):
    opening: str
    closing: str

    def opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)


class Channels(NamedTuple):
    """Markup around the parts of a reply, which is read whether or not thinking was asked for."""

    thoughts: tuple[Tags, ...] = ()
    answers: tuple[Tags, ...] = ()
    # What stands between one part and the next.
    gap: str = ""
    # What must stand before an answer.
    answer_opening: str = ""


class Head(NamedTuple):
    """A call up to its arguments: the trigger, `before_name`, the tool's name, `after_name`."""

    trigger: str
    before_name: str
    after_name: str

    @property
    def only_first(self) -> bool:
        """True if the triggers are too common in prose to count anywhere but at a reply's start."""
        return self.trigger in (*BRACKETS, "to=")


@dataclass(frozen=True)
class CallSyntax:
    # The first is the usual one.
    heads: tuple[Head, ...]
    # After each call's arguments.
    closing: str = ""
    # From one call's closing to the next one's name. None if a turn holds only one call.
    separator: str | None = None
    # After the last call's closing.
    ending: str = ""
    notation: Literal["json", "xml", "gemma"] = "json"
    # Other words that models put around a name.
    variants: tuple[str, ...] = ()
    # Heads that are read, and that no grammar writes.
    other_heads: tuple[Head, ...] = ()

    @property
    def all_heads(self) -> tuple[Head, ...]:
        return self.heads + self.other_heads

    @property
    def words_before_names(self) -> set[str]:
        """The words after which anything is a name, even that of no tool."""
        starts = (h.trigger + h.before_name for h in self.all_heads)
        return {start.split()[-1] for start in starts if "{" not in start}

    @property
    def leading_words(self) -> set[str]:
        """The markup that may stand before a name or its arguments."""
        texts = [self.separator or "", *self.variants]
        heads = self.all_heads
        texts += [text for h in heads for text in (h.trigger + h.before_name, h.after_name)]
        triggers = {head.trigger for head in heads} - {"{"}
        return _words(texts) | triggers | {"[", ",", ";"}

    @property
    def trailing_words(self) -> set[str]:
        return _words([self.closing, self.ending]) | {"]"}


def _words(texts: list[str]) -> set[str]:
    """The words outside the JSON object that some formats put around a name and its arguments."""
    outside = (re.sub(r'^.*\}|\{.*$|^".*$', " ", text, flags=re.DOTALL) for text in texts)
    return {word for text in outside for word in text.split()}
