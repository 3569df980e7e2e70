"""Turns a tool's schema into a rule for its arguments, in each notation.

llguidance compiles schemas to JSON alone. The other notations get their own rules for the common
keywords, and JSON for any value that uses others, which their readers take too.
"""

import json

from wherry.errors import RequestError
from wherry.protocol.messages import Json
from wherry.text.builtin.gemma import to_gemma
from wherry.text.constraints.lark import NOTHING, Rules, either, literal, without
from wherry.text.reply import parameters
from wherry.text.reply.values import BARE_KEY, GEMMA_QUOTE
from wherry.text.schemas import (
    branches,
    choices,
    has_only,
    is_plain_text,
    object_forms,
    properties,
    required,
    type_of,
    types,
)

_OBJECT_KEYWORDS = ("type", "properties", "required", "additionalProperties")
_CHOOSING = ("type", "enum", "const")


def arguments_rule(rules: Rules, notation: str, schema: Json) -> str:
    if notation == "json":
        return rules.json({"type": "object"} | schema)
    writer = _Xml(rules, schema) if notation == "xml" else _Gemma(rules, schema)
    return rules.rule(either(map(writer.members_rule, branches(schema, schema))))


class _Notation:
    def __init__(self, rules: Rules, root: Json) -> None:
        self._rules, self._root = rules, root

    def _json(self, schema: object) -> str:
        if "$ref" not in json.dumps(schema):
            return self._rules.json({"allOf": [schema]})
        return self._rules.json(
            {"allOf": [_rerooted(schema)], "$defs": {"root": _rerooted(self._root)}}
        )

    def _members(self, branch: Json) -> list[tuple[str, object, bool]]:
        """Each key, its schema, and whether it is required."""
        needed = dict.fromkeys(required(branch))
        declared, other = properties(branch), branch.get("additionalProperties", True)
        keys = dict.fromkeys([*declared, *needed])
        return [(key, declared.get(key, other), key in needed) for key in keys]


class _Xml(_Notation):
    _END = f"\n{parameters.CLOSING}\n"

    def members_rule(self, branch: Json) -> str:
        if not has_only(branch, *_OBJECT_KEYWORDS):
            if self._rules.is_lenient:
                return either(map(self.members_rule, object_forms(branch, self._root)))
            raise RequestError(f"in this model's format its top level takes {_OBJECT_KEYWORDS}")
        members = self._members(branch)
        if not members and (other := branch.get("additionalProperties", False)) is not False:
            key = self._rules.terminal(literal(parameters.OPENING), r'/[^<>\n]+/ ">\n"')
            return f"({key} {self._value(other)})*"
        opening = parameters.OPENING + "{}>\n"
        return " ".join(
            f"({literal(opening.format(key))} {self._value(schema)}){'' if is_required else '?'}"
            for key, schema, is_required in members
        )

    def _value(self, schema: object) -> str:
        alternatives = branches(schema, self._root)
        if is_plain_text(*alternatives):
            texts = [_text(b, parameters.TAGS) for b in alternatives if "string" in types(b)]
            nulls = ['"null"', '"None"'] if "null" in types(*alternatives) else []
            return self._rules.terminal(either(texts + nulls), literal(self._END))
        if types(*alternatives) == {"boolean"} and all(has_only(b, "type") for b in alternatives):
            return self._rules.terminal("/[Tt]rue|[Ff]alse/", literal(self._END))
        return f"{self._json(schema)} {literal(self._END)}"


class _Gemma(_Notation):
    def __init__(self, rules: Rules, root: Json) -> None:
        super().__init__(rules, root)
        self._names: dict[int, tuple[str, Json]] = {}

    def members_rule(self, branch: Json) -> str:
        members = sorted(self._members(branch), key=lambda member: member[0].lower())
        if not members or not has_only(branch, *_OBJECT_KEYWORDS):
            return self._json(branch | {"type": "object"})
        # The members from here on, when one came before them and when none did.
        later = first = NOTHING
        for key, schema, is_required in reversed(members):
            is_bare = BARE_KEY.fullmatch(key) and key == key.strip()
            member = f"{literal((key if is_bare else json.dumps(key)) + ':')} {self._value(schema)}"
            first = self._rules.rule(member, later, "" if is_required else f"| {first}")
            later = self._rules.rule(f'("," {member}){"" if is_required else "?"}', later)
        return f'"{{" {first} "}}"'

    def _value(self, schema: object) -> str:
        return either(map(self._named, branches(schema, self._root)))

    def _named(self, branch: Json) -> str:
        if id(branch) not in self._names:
            # The branch is kept, so that no other gets its id.
            self._names[id(branch)] = (name := self._rules.reserve()), branch
            self._rules.define(name, self._branch(branch))
        return self._names[id(branch)][0]

    def _branch(self, branch: Json) -> str:
        kinds, quote = types(branch), literal(GEMMA_QUOTE)
        if is_plain_text(branch) and "string" in kinds:
            body = self._rules.terminal(quote, _text(branch, (GEMMA_QUOTE,)), quote)
        elif "string" in kinds and (listed := choices(branch)) and has_only(branch, *_CHOOSING):
            spelt = (to_gemma(choice) for choice in listed if type_of(choice) in kinds)
            return self._rules.terminal(either(map(literal, spelt)))
        elif kinds - {"null"} == {"object"} and has_only(branch, *_OBJECT_KEYWORDS):
            body = self.members_rule(branch)
        elif kinds - {"null"} == {"array"} and has_only(branch, "type", "items", "minItems"):
            item, least = self._value(branch.get("items")), branch.get("minItems") or 0
            items = f'{item} ("," {item}){{{max(_count(least) - 1, 0)},}}'
            body = f'"[" ({items}){"" if least else "?"} "]"'
        else:
            return self._json(branch)
        return body + (' | "null"' if "null" in kinds else "")


def _text(branch: Json, markers: tuple[str, ...]) -> str:
    """A terminal's expression for a string with no quoting."""
    least, most = _count(branch.get("minLength", 0)), branch.get("maxLength")
    text = f"/(?s:.{{{least},{'' if most is None else _count(most)}}})/"
    if (listed := choices(branch)) is not None:
        text += " & " + either(literal(choice) for choice in listed if isinstance(choice, str))
    return without(markers, text)


def _count(value: object) -> int:
    if not isinstance(value, int | float) or value < 0:
        raise RequestError(f"{value!r} is not a length")
    return int(value)


def _rerooted(schema: object) -> object:
    """The schema with its references pointing into a copy of the whole, kept under `$defs`."""
    if isinstance(schema, list):
        return list(map(_rerooted, schema))
    if not isinstance(schema, dict):
        return schema
    copy = {key: _rerooted(value) for key, value in schema.items()}
    if isinstance(path := copy.get("$ref"), str) and path.startswith("#"):
        copy["$ref"] = "#/$defs/root" + path[1:]
    return copy
