"""Finds the parts of a conversation that a template has no place for."""

from functools import lru_cache

from wherry.errors import RequestError
from wherry.messages import Message, ToolCall
from wherry.text.template import Conversation, Template

_ARGUMENT, _RESULT = "probed_argument", "probed_result"
_PROBE = (
    Message("user", "?"),
    Message("assistant", tool_calls=(ToolCall("", "tool", {"key": _ARGUMENT}),)),
    Message("tool", _RESULT),
)


def omissions(template: Template, messages: tuple[Message, ...]) -> list[str]:
    """A warning if the prompt lacks the tool calls or the results that the messages hold."""
    held = (
        ("tool calls", _ARGUMENT, any(message.tool_calls for message in messages)),
        ("tool results", _RESULT, any(message.role == "tool" for message in messages)),
    )
    lost = [name for name, sign, is_held in held if is_held and not _writes(template, sign)]
    if not lost:
        return []
    return [
        f"the model's template has no place for {' or '.join(lost)}, so the model did not see "
        "them; write them into a message's text, or give the model another TEMPLATE"
    ]


@lru_cache(maxsize=64)
def _writes(template: Template, sign: str) -> bool:
    try:
        return sign in template.render(Conversation(_PROBE))
    except RequestError:  # One that is particular about these messages does not skip them.
        return True
