"""Derives a model's format of calls from how its template renders some."""

import re
from collections.abc import Callable

from wherry.protocol.messages import Json, Message, ToolCall, join_deltas
from wherry.text.reply.parser import ReplyFormat, ReplyParser
from wherry.text.reply.syntax import ID, CallSyntax, Head, Notation, Parameters, Tags

# No template holds these words, and no filter changes them. Mistral's ids have nine characters.
_KEY, _TEXT, _OTHER_KEY, _NUMBER = "zqkey", "zqtext", "zqother", 730194
_SCHEMA = {
    "type": "object",
    "properties": {
        key: {"type": kind, "description": "?"}
        for key, kind in ((_KEY, "string"), (_OTHER_KEY, "integer"))
    },
    "required": [_KEY],
}
_CALLS = tuple(
    ToolCall(f"zqid0000{n}", name, {_KEY: _TEXT, _OTHER_KEY: _NUMBER})
    for n, name in enumerate(("zqfirst", "zqsecond"))
)
TOOLS: list[Json] = [
    {"type": "function", "function": {"name": c.name, "description": "?", "parameters": _SCHEMA}}
    for c in _CALLS
]
QUESTION, _ANSWER = Message("user", "zqquestion"), Message("assistant", "zqanswer")
ONE_CALL, _TWO_CALLS = (Message("assistant", tool_calls=_CALLS[:count]) for count in (1, 2))

_NOTATIONS: dict[Notation, str] = {
    "json": rf'\{{\s*"{_KEY}":\s*"{_TEXT}",\s*"{_OTHER_KEY}":\s*{_NUMBER}\s*\}}',
    "gemma": rf'\{{{_KEY}:<\|"\|>{_TEXT}<\|"\|>,{_OTHER_KEY}:{_NUMBER}\}}',
    "python": rf"""\({_KEY}=["']{_TEXT}["'],\s*{_OTHER_KEY}={_NUMBER}\)""",
}
_PARAMETERS = re.compile(rf"(?s)(<[^<]*){_KEY}(.+?){_TEXT}(.+?)\1{_OTHER_KEY}(.+?){_NUMBER}\3")
_IDS = re.compile(r"zqid\d+|(?<!\w)[012](?!\w)")
# Two texts part between tags, never inside one.
_TOKEN = re.compile(r"(?s)<[^<>]*>|\[[A-Z_/]+\]|\w+|.")


class CallProbe:
    """`render` gives the text of `QUESTION`, with `TOOLS`, and of a reply. It is "" on failure."""

    def __init__(self, render: Callable[[Message], str], thinking: Tags | None) -> None:
        self._thinking, self._answer = thinking, render(_ANSWER)
        self.lists_tools = _CALLS[0].name in self._answer
        replies = (self._reply(render(message)) for message in (_TWO_CALLS, ONE_CALL))
        self._sample = next((reply for reply in replies if _TEXT in reply), "")
        self._calls = [call for call in _CALLS if call.name in self._sample]

    def syntax(self, written: CallSyntax | None) -> CallSyntax | None:
        """The derived format, or else the written one.

        One that is written wins if it fits as well, since it also knows the model's habits.
        """
        derived = self._derived()
        if not derived or not self._is_read_by(derived):
            return written
        fits = written and written.notation == derived.notation and self._is_read_by(written)
        return written if fits else derived

    def _reply(self, text: str) -> str:
        """The part of a text that is not in that of a plain answer, less any empty thought."""
        before, _, after = self._answer.partition(_ANSWER.content)
        tokens = _TOKEN.findall(text.removeprefix(_common_start(text, before)))
        shared = _common(tokens[::-1], _TOKEN.findall(after)[::-1])
        reply = "".join(tokens[: len(tokens) - len(shared)])
        for tag in self._thinking or ():
            reply = reply.lstrip().removeprefix(tag)
        return reply.strip()

    def _derived(self) -> CallSyntax | None:
        if not (found := _arguments(self._sample)):
            return None
        notation, arguments = found
        marks = "|".join([re.escape(arguments), *(call.name for call in self._calls)])
        parts = [_IDS.sub(ID, part) for part in re.split(marks, self._sample)]
        if len(parts) != 2 * len(self._calls) + 1:
            return None
        head, tail = Head.of(parts[0], parts[1]), parts[-1]
        if len(self._calls) == 1:
            return CallSyntax((head,), tail, notation=notation)
        closing = _common_start(parts[2], tail).rstrip()
        separator, ending = (part.removeprefix(closing) for part in (parts[2], tail))
        # Where the prompt ends with the first call's trigger, the later ones still have theirs.
        heads = (head,) if head.trigger else (head, Head.of(separator, head.after_name))
        return CallSyntax(heads, closing, separator, ending, notation)

    def _is_read_by(self, syntax: CallSyntax) -> bool:
        tools = {call.name: _SCHEMA for call in _CALLS}
        parser = ReplyParser(ReplyFormat(calls=syntax, tools=tools))
        reply = join_deltas(parser.feed(self._sample, is_last=True))
        read = [(call.name, call.arguments) for call in reply.tool_calls]
        # Some templates end calls with a token that ends the reply.
        is_clean = not reply.text or _TOKEN.findall(self._sample)[-1] == reply.text
        return is_clean and read == [(call.name, call.arguments) for call in self._calls]


def _arguments(reply: str) -> tuple[Notation, str] | None:
    """The notation of the probe's arguments, and their text."""
    for notation, pattern in _NOTATIONS.items():
        if match := re.search(pattern, reply):
            return notation, match[0]
    if match := _PARAMETERS.search(reply):
        return Parameters(*match.groups()), match[0]
    return None


def _common_start(one: str, other: str) -> str:
    return "".join(_common(_TOKEN.findall(one), _TOKEN.findall(other)))


def _common(one: list[str], other: list[str]) -> list[str]:
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differing, min(len(one), len(other)))]
