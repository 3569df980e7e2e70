"""gpt-oss's format, in which each message has a channel and tools are declared in TypeScript."""

from collections.abc import Iterator
from datetime import date

from wherry.protocol.messages import Json, Message
from wherry.text.builtin.turns import split_system
from wherry.text.history import one_call_a_turn, reasoning_effort
from wherry.text.reply.writing import to_json
from wherry.text.schemas import branches, choices, properties
from wherry.text.template import Conversation

_SYSTEM = (
    "You are a helpful assistant.\nKnowledge cutoff: 2024-06\nCurrent date: {today}\n\n"
    "Reasoning: {effort}\n\n"
    "# Valid channels: analysis, commentary, final. Each message names one."
)
_CALL_RULE = "\nSend calls of 'functions' on the commentary channel."
# Deeper types are declared as any, which also ends those that refer to themselves.
_MOST_LEVELS = 4


def harmony(conversation: Conversation) -> str:
    instructions, messages = split_system(conversation)
    system = _SYSTEM.format(today=date.today(), effort=reasoning_effort(conversation.think))
    developer = f"# Instructions\n\n{instructions}\n\n" if instructions else ""
    if conversation.tools:
        declared = "".join(_declaration(tool["function"]) for tool in conversation.tools)
        system += _CALL_RULE
        developer += "# Tools\n\n## functions\n\n"
        developer += f"namespace functions {{\n\n{declared}}} // namespace functions"
    parts = [_message("system", system), _message("developer", developer) if developer else ""]
    return "".join([*parts, *_history(one_call_a_turn(messages)), "<|start|>assistant"])


def _message(header: str, text: str, end: str = "<|end|>") -> str:
    return f"<|start|>{header}<|message|>{text}{end}"


def _history(messages: tuple[Message, ...]) -> Iterator[str]:
    answers = (n for n, m in enumerate(messages) if m.role == "assistant" and not m.tool_calls)
    last_answer = max(answers, default=-1)
    for place, message in enumerate(messages):
        if message.role == "tool":
            header = f"functions.{message.tool_name} to=assistant<|channel|>commentary"
            yield _message(header, to_json(message.content))
        elif message.tool_calls:
            if message.thinking and place > last_answer:
                yield _message("assistant<|channel|>analysis", message.thinking)
            if message.content:
                yield _message("assistant<|channel|>commentary", message.content)
            (call,) = message.tool_calls
            header = f"assistant to=functions.{call.name}<|channel|>commentary json"
            yield _message(header, to_json(call.arguments), "<|call|>")
        else:
            headers = {"assistant": "assistant<|channel|>final", "system": "developer"}
            yield _message(headers.get(message.role, message.role), message.content)


def _declaration(function: Json) -> str:
    schema = function.get("parameters") or {}
    argument = f"_: {_object(schema, schema, _MOST_LEVELS)}" if properties(schema) else ""
    comment = f"// {function.get('description') or ''}\n"
    return f"{comment}type {function['name']} = ({argument}) => any;\n\n"


def _object(schema: Json, root: Json, levels: int) -> str:
    required, lines = schema.get("required"), ["{"]
    for name, fields in properties(schema).items():
        notes = fields if isinstance(fields, dict) else {}
        if notes.get("description"):
            lines.append(f"// {notes['description']}")
        mark = "" if isinstance(required, list) and name in required else "?"
        default = f", // default: {to_json(notes['default'])}" if "default" in notes else ""
        lines.append(f"{name}{mark}: {_type(fields, root, levels - 1)}{default},")
    return "\n".join([*lines, "}"])


def _type(schema: object, root: Json, levels: int) -> str:
    names: list[str] = []
    for branch in branches(schema, root) if levels else ():
        named = branch.get("type") or "any"
        if listed := choices(branch):
            names += map(to_json, listed)
            continue
        for kind in map(str, named if isinstance(named, list) else [named]):
            if kind == "array":
                item = _type(branch.get("items"), root, levels - 1)
                names.append(f"({item})[]" if " | " in item else f"{item}[]")
            elif kind == "object" and properties(branch):
                names.append(_object(branch, root, levels))
            else:
                names.append("number" if kind == "integer" else kind)
    return " | ".join(names) or "any"
