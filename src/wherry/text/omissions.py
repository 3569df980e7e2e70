"""Finds the parts of a conversation that a template would leave out, and moves them to a place.

Every template has a place for plain turns, so one that shows only some of them means to. All else
gets a mark in a trial rendering, since what a template skips can depend on the messages around it.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace as with_fields
from functools import partial

from msgspec.structs import replace

from wherry.errors import RequestError
from wherry.protocol.messages import Message, ToolCall
from wherry.text import history
from wherry.text.budget import OverBudgetError
from wherry.text.history import Messages
from wherry.text.reply import known
from wherry.text.reply.syntax import CallSyntax
from wherry.text.reply.writing import calls_text, to_json
from wherry.text.template import Conversation, Template

_ROLES = ("system", "user", "assistant", "tool")
_PARTS = {"system": "system message", "tool": "tool result", "assistant": "text beside a tool call"}
# Digits pass through any filter and any quoting.
_MARK = f"{secrets.randbelow(10**16):016}"
_MARKS = re.compile(rf"{_MARK}(\d{{7}})")


def with_all_shown(
    template: Template, conversation: Conversation, *, skips_stored: bool = False
) -> Conversation:
    """The conversation in the nearest shape of which the template shows everything.

    With `skips_stored`, the model's own system message and messages need no place.
    """
    messages, syntax = conversation.messages, template.features.calls
    if any(call.broken_arguments for message in messages for call in message.tool_calls):
        messages = _broken_calls_as_text(messages, syntax)
    given = [message for message in messages if not (skips_stored and message.is_stored)]
    if template.features.passes_through and any(m.role != "user" for m in given[1:]):
        messages = _as_transcript(messages, syntax)
    trial = _Trial(template, conversation)
    marked = tuple(m if skips_stored and m.is_stored else trial.marked(m) for m in messages)
    lost = trial.lost(marked)
    # An infill's prompt is code, into which nothing can be moved.
    for reshape in () if conversation.suffix else _reshapes(syntax):
        if lost == []:
            break
        if (reshaped := reshape(marked)) != marked:
            left = trial.lost(reshaped)
            if left is not None and (lost is None or len(left) < len(lost)):
                messages, marked, lost = reshape(messages), reshaped, left
    # If the template refuses every shape, its own words will be the error.
    if lost:
        raise RequestError(
            f"the template has no place for a {lost[0]} here, so the model would not see it; "
            "write it into the user's text, or use another template"
        )
    return with_fields(conversation, messages=messages)


class _Trial:
    def __init__(self, template: Template, conversation: Conversation) -> None:
        self._template, self._conversation = template, conversation
        self._parts: list[str] = []

    def lost(self, marked: Messages) -> list[str] | None:
        """The parts that the template leaves out, or None if it refuses these messages."""
        if not self._parts:
            return []
        try:
            text = self._template.render(with_fields(self._conversation, messages=marked))
        except OverBudgetError:
            raise
        except RequestError:
            return None
        shown = set(map(int, _MARKS.findall(text)))
        return [part for n, part in enumerate(self._parts) if n not in shown]

    def marked(self, message: Message) -> Message:
        if message.role in ("user", "assistant") and not message.tool_calls:
            return message
        part = _PARTS.get(message.role, f"message with the role {message.role[:40]!r}")
        has_text = message.content.strip() or message.role == "tool"
        return replace(
            message,
            content=message.content + (self._mark(part) if has_text else ""),
            tool_calls=tuple(
                replace(call, arguments=call.arguments | {"mark": self._mark("tool call")})
                for call in message.tool_calls
            ),
        )

    def _mark(self, part: str) -> str:
        self._parts.append(part)
        return f"{_MARK}{len(self._parts) - 1:07}"


def _reshapes(syntax: CallSyntax | None) -> Iterator[Callable[[Messages], Messages]]:
    """The ways to reshape messages, the mildest first."""
    calls_as_text = partial(_calls_as_text, syntax=syntax)
    yield _other_roles_as_user
    yield lambda messages: history.merged(history.systems_as_user(messages, 1))
    yield lambda messages: history.merged(history.systems_as_user(messages, 0))
    if _is_inline(syntax):
        yield partial(calls_as_text, only_beside_text=True)
    yield _text_before_calls
    yield lambda messages: history.one_call_a_turn(history.paired(messages))
    yield _results_as_user
    yield calls_as_text
    yield lambda messages: calls_as_text(_results_as_user(messages))
    yield lambda messages: calls_as_text(_results_as_user(_other_roles_as_user(messages)))


def _other_roles_as_user(messages: Messages) -> Messages:
    return tuple(
        m if m.role in _ROLES else replace(m, role="user", content=f"{m.role}: {m.content}")
        for m in messages
    )


def _results_as_user(messages: Messages) -> Messages:
    return history.merged(
        tuple(
            Message("user", f"Result of {m.tool_name or 'the tool'}:\n{m.content}")
            if m.role == "tool"
            else m
            for m in history.paired(messages)
        )
    )


def _text_before_calls(messages: Messages) -> Messages:
    return tuple(
        part
        for m in messages
        for part in (
            (Message(m.role, m.content), replace(m, content=""))
            if m.content and m.tool_calls
            else (m,)
        )
    )


def _calls_as_text(
    messages: Messages, syntax: CallSyntax | None, only_beside_text: bool = False
) -> Messages:
    def rewritten(message: Message) -> Message:
        if not message.tool_calls or (only_beside_text and not message.content):
            return message
        texts = filter(None, (message.content, _calls_text(message.tool_calls, syntax)))
        return replace(message, content="\n".join(texts), tool_calls=())

    return tuple(map(rewritten, history.paired(messages)))


def _broken_calls_as_text(messages: Messages, syntax: CallSyntax | None) -> Messages:
    """Templates take arguments only as an object."""
    result, broken = [], set[str]()
    for message in history.paired(messages):
        if calls := tuple(call for call in message.tool_calls if call.broken_arguments):
            broken.update(call.id for call in calls)
            whole = tuple(call for call in message.tool_calls if not call.broken_arguments)
            texts = filter(None, (message.content, _calls_text(calls, syntax)))
            message = replace(message, content="\n".join(texts), tool_calls=whole)
        elif message.tool_call_id in broken and not _is_inline(syntax):
            (message,) = _results_as_user((message,))
        result.append(message)
    return tuple(result)


def _is_inline(syntax: CallSyntax | None) -> bool:
    """True if such calls can stand within a message's text."""
    return syntax is not None and syntax not in (known.HARMONY, known.GEMMA)


def _calls_text(calls: tuple[ToolCall, ...], syntax: CallSyntax | None) -> str:
    """The calls as the model writes them, where that is known, since it will copy what it sees."""
    if not syntax or not _is_inline(syntax):
        return "\n".join(f'{{"name": {to_json(c.name)}, "arguments": {_json(c)}}}' for c in calls)
    return calls_text(syntax, calls)


def _json(call: ToolCall) -> str:
    return call.broken_arguments or to_json(call.arguments)


def _as_transcript(messages: Messages, syntax: CallSyntax | None) -> Messages:
    """One text that says who spoke, for a model without a template."""
    turns = _calls_as_text(messages, syntax)
    is_open = history.is_unfinished(messages[-1])
    lines = [f"{m.role.capitalize()}: {m.content}" for m in turns] + ["Assistant:"] * (not is_open)
    return (Message("user", "\n\n".join(lines)),)
