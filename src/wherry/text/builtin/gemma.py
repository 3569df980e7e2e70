"""Gemma 4's format, in which calls, their results and the answer share one turn of the model's."""

from collections.abc import Iterator

from wherry.protocol.messages import Json, Message
from wherry.text.builtin.turns import runs, split_system
from wherry.text.reply.values import GEMMA_QUOTE
from wherry.text.reply.writing import to_json
from wherry.text.schemas import properties, required
from wherry.text.template import Conversation

_TURN_END = "<turn|>\n"


class _Written(str):
    """Text that is already in Gemma's notation."""


def gemma4(conversation: Conversation, *, is_large: bool) -> str:
    """The large models are told not to think by an empty thought."""
    system, messages = split_system(conversation)
    parts = ["<bos>"]
    if conversation.think or conversation.tools or system is not None:
        parts += [
            "<|turn>system\n",
            "<|think|>\n" * bool(conversation.think),
            (system or "").strip(),
        ]
        parts += [*(_declaration(tool["function"]) for tool in conversation.tools), _TURN_END]
    parts += _history(messages)
    if not messages or (messages[-1].role != "tool" and not messages[-1].tool_calls):
        parts.append("<|turn>model\n")
        parts.append("<|channel>thought\n<channel|>" * (is_large and not conversation.think))
    return "".join(parts)


def _history(messages: tuple[Message, ...]) -> Iterator[str]:
    is_models_turn = False
    for run, is_current in runs(messages):
        message = run[0]
        if (is_model := message.role in ("assistant", "tool")) != is_models_turn:
            yield "<|turn>model\n" if is_model else _TURN_END
        is_models_turn = message.role == "tool" or bool(message.tool_calls)
        if message.role == "tool":
            for result in run:
                value = to_gemma({"value": result.content})
                yield f"<|tool_response>response:{result.tool_name}{value}<tool_response|>"
        elif message.tool_calls:
            if message.thinking and is_current:
                yield f"<|channel>thought\n{message.thinking}\n<channel|>"
            yield message.content.strip()
            for call in message.tool_calls:
                yield f"<|tool_call>call:{call.name}{to_gemma(call.arguments)}<tool_call|>"
        else:
            yield ("" if is_model else f"<|turn>{message.role}\n") + message.content.strip()
            yield _TURN_END
    if messages and messages[-1].tool_calls:
        yield "<|tool_response>"


def to_gemma(value: object) -> str:
    match value:
        case _Written():
            return value
        case str():
            return GEMMA_QUOTE + value + GEMMA_QUOTE
        case dict():
            return _in_order({key: value[key] for key in sorted(value, key=str.lower)})
        case list():
            return f"[{','.join(map(to_gemma, value))}]"
    return to_json(value)


def _in_order(fields: Json) -> _Written:
    return _Written("{" + ",".join(f"{key}:{to_gemma(item)}" for key, item in fields.items()) + "}")


def _declaration(function: Json) -> str:
    fields: Json = {"description": function.get("description") or ""}
    if schema := function.get("parameters"):
        outer = {"properties": _members(schema), "required": required(schema), "type": "OBJECT"}
        fields["parameters"] = {key: value for key, value in outer.items() if value}
    return f"<|tool>declaration:{function['name']}{_in_order(fields)}<tool|>"


def _members(schema: Json) -> Json:
    return {name: _member(fields) for name, fields in properties(schema).items()}


def _member(schema: object) -> Json:
    """The vendor keeps these keywords and no others, so its models have seen no others."""
    schema = schema if isinstance(schema, dict) else {}
    kind = str(schema.get("type", "")).upper()
    items = schema.get("items") if kind == "ARRAY" else None
    fields = {
        "description": str(schema.get("description") or ""),
        "enum": kind == "STRING" and _with_quoted_keys(schema.get("enum")),
        "items": isinstance(items, dict) and _items(items),
        "nullable": bool(schema.get("nullable")),
        "required": kind == "OBJECT" and required(schema),
    }
    members = {"properties": _members(schema)} if kind == "OBJECT" else {}
    return {key: value for key, value in fields.items() if value} | members | {"type": kind}


def _items(schema: Json) -> Json:
    fields = {key: _with_quoted_keys(value) for key, value in schema.items() if value is not None}
    if "properties" in fields:
        fields["properties"] = _members(schema)
    if isinstance(kind := schema.get("type"), str | list):
        fields["type"] = kind.upper() if isinstance(kind, str) else [str(k).upper() for k in kind]
    return fields


def _with_quoted_keys(value: object) -> object:
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return _in_order({to_gemma(key): _with_quoted_keys(value[key]) for key in keys})
    return list(map(_with_quoted_keys, value)) if isinstance(value, list) else value
