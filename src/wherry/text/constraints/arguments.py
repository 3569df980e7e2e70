"""Turns a tool's schema into a rule for its arguments, in each notation.

llguidance compiles schemas to JSON alone. The other notations get their own rules for the common
keywords, and JSON for any value that uses others, which their readers take too.
"""

import json
from collections.abc import Iterable

from wherry.errors import RequestError
from wherry.protocol.messages import Json
from wherry.text.builtin.gemma import to_gemma
from wherry.text.constraints.lark import NOTHING, Rules, either, literal, without
from wherry.text.reply.parameters import value_ends
from wherry.text.reply.syntax import CallSyntax, Parameters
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
_BOOLEAN = "/[Tt]rue|[Ff]alse/"


def arguments_rule(rules: Rules, syntax: CallSyntax, schema: Json) -> str:
    if syntax.notation == "json":
        return rules.json({"type": "object"} | schema)
    writer: _Tagged | _Python | _Gemma
    if isinstance(tags := syntax.notation, Parameters):
        writer = _Tagged(rules, schema, tags, value_ends(syntax, tags))
    else:
        writer = (_Python if syntax.notation == "python" else _Gemma)(rules, schema)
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

    def _forms(self, branch: Json) -> list[Json]:
        """Plain objects that stand for one with other keywords, where JSON cannot."""
        if not self._rules.is_lenient:
            raise RequestError(f"in this model's format its top level takes {_OBJECT_KEYWORDS}")
        return list(object_forms(branch, self._root))

    def _listed(self, members: list[tuple[str, bool]], comma: str) -> str:
        """Each member's rule, in order, if it is required and maybe otherwise."""
        # The members from here on, when one came before them and when none did.
        later = first = NOTHING
        for member, is_required in reversed(members):
            first = self._rules.rule(member, later, "" if is_required else f"| {first}")
            later = self._rules.rule(f"({comma} {member}){'' if is_required else '?'}", later)
        return first


class _Tagged(_Notation):
    def __init__(self, rules: Rules, root: Json, tags: Parameters, ends: list[str]) -> None:
        super().__init__(rules, root)
        self._tags, self._ends = tags, ends

    def members_rule(self, branch: Json) -> str:
        if not has_only(branch, *_OBJECT_KEYWORDS):
            return either(map(self.members_rule, self._forms(branch)))
        members = self._members(branch)
        if not members and (other := branch.get("additionalProperties", False)) is not False:
            return self._member('/[^<>"\\n]+/', other) + "*"
        return " ".join(
            self._member(literal(key), schema) + ("" if is_required else "?")
            for key, schema, is_required in members
        )

    def _member(self, key: str, schema: object) -> str:
        tags, terminal = self._tags, self._rules.terminal
        alternatives, end = branches(schema, self._root), literal(tags.closing)
        kinds = types(*alternatives)
        # The middle of each way to write the value, and its rule.
        values: dict[str, list[str]] = {tags.middle: [], tags.typed_middle: []}
        if is_plain_text(*alternatives):
            values[tags.middle] += [
                _text(b, self._ends) for b in alternatives if "string" in types(b)
            ]
            values[tags.typed_middle] += ['"null"', '"None"'] if "null" in kinds else []
            rules = {middle: terminal(either(v), end) for middle, v in values.items() if v}
        elif _is_boolean(alternatives):
            rules = {tags.typed_middle: terminal(_BOOLEAN, end)}
        else:
            rules = {tags.typed_middle: f"{self._json(schema)} {end}"}
        opening = literal(tags.opening)
        return either(f"{terminal(opening, key, literal(m))} {rule}" for m, rule in rules.items())


class _Python(_Notation):
    def members_rule(self, branch: Json) -> str:
        if not has_only(branch, *_OBJECT_KEYWORDS):
            return either(map(self.members_rule, self._forms(branch)))
        members = [
            (f"{literal(key + '=')} {self._value(schema)}", is_required)
            for key, schema, is_required in self._members(branch)
        ]
        if not members and (other := branch.get("additionalProperties", False)) is not False:
            member = rf"/[A-Za-z_]\w*=/ {self._value(other)}"
            return f'"(" ({member} (/, ?/ {member})*)? ")"'
        return f'"(" {self._listed(members, "/, ?/")} ")"'

    def _value(self, schema: object) -> str:
        """JSON, or else Python's own spelling of a simple value."""
        alternatives = branches(schema, self._root)
        if _is_boolean(alternatives):
            return _BOOLEAN
        spellings = [self._json(schema), *['"None"'] * ("null" in types(*alternatives))]
        for branch in alternatives if is_plain_text(*alternatives) else ():
            if (listed := choices(branch)) is not None:
                spellings += [literal(repr(choice)) for choice in listed if isinstance(choice, str)]
            elif "string" in types(branch):
                spellings.append(rf"""/'([^'\\\n]|\\['"nrt\\]){_lengths(branch)}'/""")
        return either(spellings)


class _Gemma(_Notation):
    def __init__(self, rules: Rules, root: Json) -> None:
        super().__init__(rules, root)
        self._names: dict[int, tuple[str, Json]] = {}

    def members_rule(self, branch: Json) -> str:
        members = sorted(self._members(branch), key=lambda member: member[0].lower())
        if not members or not has_only(branch, *_OBJECT_KEYWORDS):
            return self._json(branch | {"type": "object"})
        rules = [
            (f"{literal(_gemma_key(key))} {self._value(schema)}", is_required)
            for key, schema, is_required in members
        ]
        return f'"{{" {self._listed(rules, literal(","))} "}}"'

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


def _gemma_key(key: str) -> str:
    return (key if BARE_KEY.fullmatch(key) and key == key.strip() else json.dumps(key)) + ":"


def _is_boolean(alternatives: list[Json]) -> bool:
    return types(*alternatives) == {"boolean"} and all(has_only(b, "type") for b in alternatives)


def _text(branch: Json, markers: Iterable[str]) -> str:
    """A terminal's expression for a string with no quoting."""
    text = f"/(?s:.{_lengths(branch)})/"
    if (listed := choices(branch)) is not None:
        text += " & " + either(literal(choice) for choice in listed if isinstance(choice, str))
    return without(markers, text)


def _lengths(branch: Json) -> str:
    least, most = _count(branch.get("minLength", 0)), branch.get("maxLength")
    return f"{{{least},{'' if most is None else _count(most)}}}"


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
