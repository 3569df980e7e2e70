"""Go's built-in template functions, and those that Ollama adds."""

import json
import operator
import re
from collections.abc import Callable
from datetime import date, timedelta
from itertools import pairwise
from typing import Any

from wherry.text.go.values import ExecutionError, Record, field_of, is_true, shown, to_json

_VERB = re.compile(r"%([-+# 0]*)(\*|\d{0,4})(\.(?:\*|\d{0,4}))?(.?)", re.DOTALL)
_MOST_WIDTH = 9999
_TYPESCRIPT = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "array": "any[]",
    "object": "Record<string, any>",
    "null": "null",
}


def _comparable(left: object, right: object) -> bool:
    kinds = {float if type(value) is int else type(value) for value in (left, right)}
    return len(kinds) == 1 and kinds <= {str, float, bool}


def _equal(left: object, *others: object) -> bool:
    if not others:
        raise TypeError
    for other in others:
        if left is not None and other is not None and not _comparable(left, other):
            raise ExecutionError(
                f"{shown(left)[:40]!r} and {shown(other)[:40]!r} cannot be compared"
            )
        if left == other:
            return True
    return False


def _ordering(test: Callable[[Any, Any], bool]) -> Callable[[object, object], bool]:
    def compare(left: object, right: object) -> bool:
        if not _comparable(left, right) or isinstance(left, bool):
            raise TypeError
        return test(left, right)

    return compare


def _length(value: Any) -> int:
    return len(value.encode() if isinstance(value, str) else value)


def _index(value: Any, *keys: Any) -> object:
    for key in keys:
        if isinstance(value, dict):
            value = value.get(key)
        elif 0 <= key < _length(value):
            value = (value.encode() if isinstance(value, str) else value)[key]
        else:
            raise ExecutionError(f"index {key} is out of range")
    return value


def _slice(value: Any, start: int = 0, stop: int | None = None) -> object:
    stop = _length(value) if stop is None else stop
    if not 0 <= start <= stop <= _length(value):
        raise ExecutionError(f"the slice from {start} to {stop} is out of range")
    if isinstance(value, str):
        return value.encode()[start:stop].decode(errors="replace")
    return list.__getitem__(value, slice(start, stop))


def _print(*values: object) -> str:
    """A space goes between two operands only if neither is a string."""
    return "".join(
        " " * (not isinstance(before, str) and not isinstance(value, str)) + shown(value)
        for before, value in pairwise(("", *values))
    )


def _printf(format: str, *values: Any) -> str:
    remaining = list(values)

    def take_size() -> int:
        if not remaining or type(size := remaining.pop(0)) is not int or abs(size) > _MOST_WIDTH:
            raise ExecutionError(f"printf's * needs a whole number of up to {_MOST_WIDTH}")
        return size

    def fill(match: re.Match[str]) -> str:
        flags, width, precision, verb = match.groups("")
        if verb == "%":
            return "%"
        if width == "*":
            flags, width = flags + "-" * ((size := take_size()) < 0), str(abs(size) or "")
        if precision == ".*":
            precision = f".{size}" if (size := take_size()) >= 0 else ""
        if not remaining:
            return f"%!{verb}(MISSING)"
        value = remaining.pop(0)
        if verb in ("v", "s", "t", "q"):
            text = json.dumps(shown(value), ensure_ascii=False) if verb == "q" else shown(value)
            verb, value = "s", text
        return str(f"%{flags}{width}{precision}{verb}" % value)

    return _VERB.sub(fill, format)


def typescript_type(schema: object) -> str:
    if not isinstance(schema, Record):
        return "any"
    alternatives, names = field_of(schema, "AnyOf"), field_of(schema, "Type")
    assert isinstance(alternatives, list) and isinstance(names, list)
    types = list(map(typescript_type, alternatives)) or [_TYPESCRIPT.get(n, "any") for n in names]
    return " | ".join(types) or "any"


FUNCTIONS: dict[str, Callable[..., object]] = {
    "not": lambda value: not is_true(value),
    "eq": _equal,
    "ne": lambda left, right: not _equal(left, right),
    "lt": _ordering(operator.lt),
    "le": _ordering(operator.le),
    "gt": _ordering(operator.gt),
    "ge": _ordering(operator.ge),
    "len": _length,
    "index": _index,
    "slice": _slice,
    "print": _print,
    "println": lambda *values: " ".join(map(shown, values)) + "\n",
    "printf": _printf,
    "json": to_json,
    "currentDate": lambda *_: date.today().isoformat(),
    "yesterdayDate": lambda *_: (date.today() - timedelta(1)).isoformat(),
    "toTypeScriptType": typescript_type,
}
# `and` and `or` evaluate only as many arguments as they need, so the interpreter has them.
FUNCTION_NAMES = (*FUNCTIONS, "and", "or")
