"""Relaxes a schema that no grammar can hold in full, and checks the rest afterwards."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from llguidance import LLMatcher

from wherry.errors import BadOutputError
from wherry.protocol.messages import Delta, Json
from wherry.text.schemas import NAMING_KEYWORDS, NESTING_KEYWORDS

# Without these, more of a schema has the plain form that each notation has its own rules for.
_NEVER_ENFORCED = (
    *("not", "uniqueItems", "contains", "minContains", "maxContains"),
    *("propertyNames", "dependentRequired"),
)
# Whether these can be enforced depends on their values.
_TYPE_OF = {"pattern": "string", "multipleOf": "number", "patternProperties": "object"}
# Other streams wait for a check.
_CHECK_SECONDS = 2


def relaxed(schema: Any) -> Any:
    """A schema that allows all that this one does, and that llguidance takes when lenient."""
    if not isinstance(schema, dict):
        return list(map(relaxed, schema)) if isinstance(schema, list) else schema
    dropped = {key for key in _TYPE_OF if key in schema and not _compiles(key, schema[key])}
    dropped |= {"additionalProperties"} if "patternProperties" in dropped else set()
    kept = {k: v for k, v in schema.items() if k not in dropped and k not in _NEVER_ENFORCED}
    for key, value in kept.items():
        if key in NAMING_KEYWORDS and isinstance(value, dict):
            kept[key] = {name: relaxed(inner) for name, inner in value.items()}
        elif key in NESTING_KEYWORDS:
            kept[key] = relaxed(value)
    return kept


def _compiles(keyword: str, value: object) -> bool:
    alone = dict.fromkeys(value, True) if isinstance(value, dict) else value
    schema = json.dumps({"type": _TYPE_OF[keyword], keyword: alone})
    return not LLMatcher.validate_grammar(f"start: %json {schema}")


class ReplyCheck:
    """Raises for a call or an answer that does not fit its whole schema."""

    def __init__(self, tools: Mapping[str, Json], format: Json | None) -> None:
        self._tools = {name: _Schema(schema) for name, schema in tools.items()}
        self._format = None if format is None else _Schema(format)
        self._texts: list[str] = []

    def see(self, delta: Delta) -> None:
        """Checks a delta before it is sent, so that a call that fails is never completed."""
        self._texts.append(delta.text)
        for call in delta.tool_calls:
            if schema := self._tools.get(call.name):
                schema.check(json.dumps(call.arguments), f"call of {call.name}")
            self._format = None

    def finish(self) -> None:
        if self._format:
            self._format.check("".join(self._texts), "answer")


class _Schema:
    def __init__(self, schema: Json) -> None:
        # Few requests need these, and they would add a fifth of a second to every load.
        import jsonschema
        import referencing

        has_tuples = '"items": [' in json.dumps(schema)
        usual = jsonschema.Draft201909Validator if has_tuples else jsonschema.Draft202012Validator
        draft = jsonschema.validators.validator_for(schema, usual)
        keywords = {name: self._timed(check) for name, check in draft.VALIDATORS.items()}
        timed = jsonschema.validators.extend(draft, keywords | {"pattern": self._pattern})  # type: ignore[no-untyped-call]
        # With $schema, a reference to the root would be checked by the library's own class. An
        # empty registry keeps it from fetching other references.
        own = {key: value for key, value in schema.items() if key != "$schema"}
        self._validator, self._deadline = timed(own, registry=referencing.Registry()), 0.0

    def check(self, text: str, thing: str) -> None:
        self._deadline = time.thread_time() + _CHECK_SECONDS
        try:
            error = next(self._validator.iter_errors(json.loads(text)), None)
        # The library may raise anything. Endless references can end in a panic of its Rust part.
        except BaseException as failure:
            raise BadOutputError(
                f"the model's {thing} could not be checked against its schema ({failure!r}); "
                "simplify the schema"
            ) from None
        if error:
            raise BadOutputError(
                f"the model's {thing} does not fit its schema at {error.json_path} "
                f"({error.message}); ask again, and say in the prompt what the schema demands"
            )

    def _timed(self, check: Callable[..., object]) -> Callable[..., object]:
        def timed(*arguments: object) -> object:
            if time.thread_time() > self._deadline:
                raise TimeoutError
            return check(*arguments)

        return timed

    def _pattern(
        self, validator: object, pattern: str, value: object, _: Json
    ) -> Iterator[Exception]:
        """Python's own `re` has no time limit, and none of JavaScript's Unicode classes."""
        import jsonschema
        import regex

        if isinstance(value, str) and not regex.search(pattern, value, timeout=_CHECK_SECONDS):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")
