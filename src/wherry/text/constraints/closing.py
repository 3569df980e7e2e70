"""Closes a schema's objects, so that a constrained model writes no key that is not listed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from wherry.errors import RequestError
from wherry.protocol.messages import Json
from wherry.text.schemas import (
    NAMING_KEYWORDS,
    NESTING_KEYWORDS,
    has_only,
    properties,
    required,
    resolved,
)

_COMBINING = ("allOf", "anyOf", "oneOf")
# With any other keyword, a schema may say something of the keys that it does not list.
_SILENT = ("type", "properties", "required", "$ref", "maxProperties", *_COMBINING)
# A chain of merged objects costs the square of its length.
_MOST_STEPS = 500_000


def closed(schema: Json, is_tool: bool = False) -> Json:
    """An object that lists no keys stays open, unless it is a tool's empty list of arguments."""
    steps = 0

    def bounded(nodes: Iterable[Json]) -> Iterator[Json]:
        nonlocal steps
        for node in nodes:
            if (steps := steps + 1 + len(properties(node)) + len(required(node))) > _MOST_STEPS:
                raise RequestError("the schema merges too many objects with each other; flatten it")
            yield node

    # The parts of a merged object each list only some of its keys, so the whole is closed instead.
    merged = {id(n): [*bounded(_parts(n, schema))] for n in _nodes(schema) if _merges(n)}
    left_open = {id(part) for key, parts in merged.items() for part in parts if id(part) != key}
    for parts in merged.values():
        counts = Counter(key for part in parts for key in properties(part))
        shared = (v for part in parts for k, v in properties(part).items() if counts[k] > 1)
        inner = (node for v in shared for part in _parts(v, schema) for node in _nodes(part))
        left_open.update(map(id, bounded(inner)))

    def copy(node: Any) -> Any:
        if not isinstance(node, dict):
            return list(map(copy, node)) if isinstance(node, list) else node
        result = node | {key: copy(node[key]) for key in NESTING_KEYWORDS if key in node}
        for key in (key for key in NAMING_KEYWORDS if isinstance(node.get(key), dict)):
            result[key] = {name: copy(inner) for name, inner in node[key].items()}
        parts = merged.get(id(node), [node])
        listed = {key: True for part in parts for key in properties(part)}
        is_listing = listed or (is_tool and node is schema and "properties" in node)
        if is_listing and id(node) not in left_open and all(has_only(p, *_SILENT) for p in parts):
            listed |= {key: True for part in parts for key in required(part)}
            result |= {"properties": listed | properties(result), "additionalProperties": False}
        return result

    copied: Json = copy(schema)
    return copied


def _merges(node: Json) -> bool:
    """True if a value must fit several schemas at once, each of which may list keys."""
    sides = len(node["allOf"]) if isinstance(node.get("allOf"), list) else 0
    sides += sum(key in node for key in ("$ref", "anyOf", "oneOf"))
    return sides + any(key in node for key in ("properties", "required")) > 1


def _parts(node: object, root: Json) -> Iterator[Json]:
    """The schema, and all that speak of the same value."""
    waiting, seen = [node], set()
    while waiting:
        if isinstance(part := waiting.pop(), dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            lists = (part[key] for key in _COMBINING if isinstance(part.get(key), list))
            waiting += reversed(
                [resolved(part.get("$ref"), root), *(x for xs in lists for x in xs)]
            )


def _nodes(node: object) -> Iterator[Json]:
    if isinstance(node, list):
        for item in node:
            yield from _nodes(item)
    elif isinstance(node, dict):
        yield node
        yield from _nodes([node[key] for key in NESTING_KEYWORDS if key in node])
        yield from _nodes(
            [[*node[k].values()] for k in NAMING_KEYWORDS if isinstance(node.get(k), dict)]
        )
