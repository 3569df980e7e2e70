"""Go's values in Python: what they hold, when they are true, and how they print."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass


class ExecutionError(Exception):
    """A template did something that Go does not allow."""


@dataclass(frozen=True)
class Record:
    """A struct. It prints as `document`, in JSON."""

    fields: Mapping[str, object]
    document: object = None


class JsonList(list[object]):
    """A list that prints as JSON."""


class JsonMap(dict[str, object]):
    """A map that prints as JSON."""


class TypeNames(list[str]):
    """A schema's `type`. A single name prints bare."""


def is_true(value: object) -> bool:
    return isinstance(value, Record) or bool(value)


def field_of(value: object, name: str) -> object:
    if isinstance(value, Record) and name in value.fields:
        return value.fields[name]
    if isinstance(value, dict):
        return value.get(name)
    if value is None:
        return None
    raise ExecutionError(f"there is no field {name} in {shown(value)[:60]!r}")


def shown(value: object) -> str:
    """A value as Go's %v prints it."""
    match value:
        case str():
            return value
        case None:
            return "<nil>"
        case Record() | JsonList() | JsonMap() | bool():
            return to_json(value)
        case TypeNames() if len(value) < 2:
            return "".join(value)
        case list():
            return f"[{' '.join(map(shown, value))}]"
        case dict():
            return f"map[{' '.join(f'{key}:{shown(value[key])}' for key in sorted(value))}]"
    return str(_plain(value))


def to_json(value: object) -> str:
    text = json.dumps(_plain(value), ensure_ascii=False, separators=(",", ":"))
    return re.sub("[<>&\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


def _plain(value: object) -> object:
    match value:
        case Record():
            document = value.document if isinstance(value.document, dict) else value.fields
            return {key: _plain(item) for key, item in document.items()}
        case TypeNames() if len(value) == 1:
            return value[0]
        case list() | tuple():
            return [_plain(item) for item in value]
        case dict():
            return {key: _plain(value[key]) for key in sorted(value)}
        case float() if value.is_integer() and abs(value) < 1e21:
            return int(value)
    return value
