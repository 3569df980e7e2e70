"""The format of Mistral's models from Ministral 3 on."""

from wherry.protocol.messages import Message
from wherry.text.builtin.turns import split_system
from wherry.text.reply.writing import to_json
from wherry.text.template import Conversation


def ministral(conversation: Conversation) -> str:
    system, messages = split_system(conversation)
    parts = ["<s>", "" if system is None else _wrapped("SYSTEM_PROMPT", system)]
    if conversation.tools:
        parts.append(_wrapped("AVAILABLE_TOOLS", to_json(conversation.tools)))
    return "".join([*parts, *map(_turn, messages)])


def _turn(message: Message) -> str:
    if message.role != "assistant":
        tag = {"tool": "TOOL_RESULTS", "system": "SYSTEM_PROMPT"}.get(message.role, "INST")
        return _wrapped(tag, message.content)
    calls = (f"[TOOL_CALLS]{c.name}[ARGS]{to_json(c.arguments)}" for c in message.tool_calls)
    return "".join([message.content, *calls, "</s>"])


def _wrapped(tag: str, text: str) -> str:
    return f"[{tag}]{text}[/{tag}]"
