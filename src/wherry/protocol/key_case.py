"""Reads JSON keys in any case, as Go does. Clients in C# and Go send them capitalised."""

from functools import cache
from typing import Any

from msgspec import inspect

_TOOL_KEYS = ("type", "function", "name", "description", "parameters")
# Those that Ollama has fields for. Of these, the last three hold further schemas.
_SCHEMA_KEYS = ("type", "description", "enum", "required", "properties", "items", "anyOf")


def with_keys_of(type: Any, value: object) -> object:
    """The value, with its keys spelt as the type's structs have them. Data keeps its own."""
    return _respelt(value, _info(type))


def with_tool_keys(tool: dict[str, Any]) -> dict[str, Any]:
    tool = _renamed(tool, _TOOL_KEYS)
    function = _renamed(tool["function"], _TOOL_KEYS)
    if "parameters" in function:
        function["parameters"] = _schema(function["parameters"])
    return tool | {"function": function}


@cache
def _info(type: Any) -> inspect.Type:
    return inspect.type_info(type)


def _respelt(value: object, kind: inspect.Type) -> object:
    if not isinstance(value, dict | list):
        return value
    match kind:
        case inspect.UnionType():
            for each in kind.types:
                value = _respelt(value, each)
        case inspect.ListType(item_type=inspect.StructType()) if isinstance(value, list):
            return [_respelt(item, kind.item_type) for item in value]
        case inspect.StructType() if isinstance(value, dict):
            fields = {field.encode_name: field.type for field in kind.fields}
            renamed = _renamed(value, tuple(fields))
            return {k: _respelt(v, fields[k]) if k in fields else v for k, v in renamed.items()}
    return value


def _schema(schema: object) -> object:
    if not isinstance(schema, dict):
        return list(map(_schema, schema)) if isinstance(schema, list) else schema
    schema = _renamed(schema, _SCHEMA_KEYS)
    if isinstance(members := schema.get("properties"), dict):
        schema["properties"] = {name: _schema(member) for name, member in members.items()}
    return schema | {key: _schema(schema[key]) for key in ("items", "anyOf") if key in schema}


def _renamed(document: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    spellings = _spellings(keys)
    return {spellings.get(str(key).lower(), key): value for key, value in document.items()}


@cache
def _spellings(keys: tuple[str, ...]) -> dict[str, str]:
    return {key.lower(): key for key in keys}
