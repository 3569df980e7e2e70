"""Writes calls as a format's description has them."""

import json
from collections.abc import Callable, Sequence

from wherry.protocol.messages import ToolCall
from wherry.text.reply.syntax import ID, CallSyntax, Parameters


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def calls_text(
    syntax: CallSyntax, calls: Sequence[ToolCall], typed: Callable[[object], str] = to_json
) -> str:
    """`typed` writes a value that is no string, where values are bare."""
    head, parts = syntax.heads[0], []
    for n, call in enumerate(calls):
        again = f"\n{head.start}" if syntax.separator is None else syntax.separator
        lead, after_name, closing = (
            text.replace(ID, str(n))
            for text in (again if n else head.start, head.after_name, syntax.closing)
        )
        parts += [lead, call.name, after_name, _arguments(syntax, call, typed), closing]
    return "".join(parts) + syntax.ending if calls else ""


def _arguments(syntax: CallSyntax, call: ToolCall, typed: Callable[[object], str]) -> str:
    if isinstance(tags := syntax.notation, Parameters):
        if call.broken_arguments:
            return call.broken_arguments + tags.closing[len(tags.closing.rstrip()) :]
        return "".join(
            tags.opening
            + key
            + (tags.middle + value if isinstance(value, str) else tags.typed_middle + typed(value))
            + tags.closing
            for key, value in call.arguments.items()
        )
    if syntax.notation == "python":
        keywords = (f"{key}={to_json(value)}" for key, value in call.arguments.items())
        return f"({call.broken_arguments or ', '.join(keywords)})"
    return call.broken_arguments or to_json(call.arguments)
