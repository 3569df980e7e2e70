"""Describes how a model writes its reply. The parser reads by it, and the grammar writes by it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

# They may begin a call, but do not mark one.
BRACKETS = ("{", "[")
# In a format's markup, this stands for an id or a count that the model makes up.
ID = "\ufdd4"
_LAST_KEY = re.compile(r'"(\w+)":\s*"?$')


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
    """A call up to its arguments: the trigger, `before_name`, the tool's name, `after_name`.

    The trigger is empty if the prompt ends with it.
    """

    trigger: str
    before_name: str
    after_name: str

    @classmethod
    def of(cls, start: str, after_name: str) -> "Head":
        """`start` is all that stands before the first call's name."""
        start = start.lstrip()
        lead, is_envelope, _ = start.partition("{")
        tag = None if is_envelope else re.match(r"<[^<>]+>", lead)
        trigger = tag[0] if tag else lead.strip().removesuffix("[").strip() or start[:1]
        return cls(trigger, start.removeprefix(trigger), after_name)

    @property
    def start(self) -> str:
        return self.trigger + self.before_name

    @property
    def is_envelope(self) -> bool:
        """True if a JSON object holds the name and the arguments."""
        return "{" in self.start

    @property
    def only_first(self) -> bool:
        """True if the triggers are too common in prose to count anywhere but at a reply's start."""
        return self.trigger in (*BRACKETS, "to=", "")

    def first_words(self, names: Iterable[str]) -> list[str]:
        return [self.trigger] if self.trigger else [name + self.after_name for name in names]


class Parameters(NamedTuple):
    """The tags around each argument: `opening`, its key, `middle`, its bare value, `closing`."""

    opening: str
    middle: str
    closing: str
    # Stands for `middle` before a value that is no string.
    typed_middle: str


Notation = Literal["json", "gemma", "python"] | Parameters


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
    notation: Notation = "json"
    # Other words that models put around a name.
    variants: tuple[str, ...] = ()
    # Heads that are read, and that no grammar writes.
    other_heads: tuple[Head, ...] = ()

    @property
    def all_heads(self) -> tuple[Head, ...]:
        return self.heads + self.other_heads

    @property
    def texts(self) -> list[str]:
        """All of its markup."""
        tags = self.notation if isinstance(self.notation, Parameters) else ()
        return [*self._leading, self.closing, self.ending, *tags]

    @property
    def words_before_names(self) -> set[str]:
        """The words after which anything is a name, even that of no tool."""
        starts = [head.start for head in self.all_heads if not head.is_envelope]
        starts += [self.separator] if starts and self.separator else []
        return {word for start in starts for word in self._words(start)[-1:]}

    @property
    def words_before_ids(self) -> set[str]:
        parts = (part for text in self._leading for part in text.split(ID)[:-1])
        return {word for part in parts for word in self._words(part)[-1:]}

    @property
    def leading_words(self) -> set[str]:
        """The markup that may stand before a name or its arguments."""
        triggers = {head.trigger for head in self.all_heads} - {"{", ""}
        return {word for text in self._leading for word in self._words(text)} | {*triggers, *"[,;"}

    @property
    def trailing_words(self) -> set[str]:
        return {*self._words(self.closing), *self._words(self.ending), "]"}

    @property
    def envelope_keys(self) -> tuple[str, str]:
        """The keys of the name and of the arguments."""
        head = self.heads[0]
        name, arguments = (_LAST_KEY.search(text) for text in (head.start, head.after_name))
        return name[1] if name else "name", arguments[1] if arguments else "arguments"

    @property
    def _leading(self) -> list[str]:
        heads = (text for head in self.all_heads for text in (head.start, head.after_name))
        return [*heads, self.separator or "", *self.variants]

    def _words(self, text: str) -> list[str]:
        """The words outside the JSON object that some formats put around a call."""
        if self.heads[0].is_envelope:
            text = re.sub(r'^.*\}|\{.*$|^".*$', " ", text, flags=re.DOTALL)
        return text.replace(ID, " ").split()
