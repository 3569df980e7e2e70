"""Ollama's options: their defaults, their ranges, and which ones have no meaning here."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, inspect

from wherry.errors import RequestError

_Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_Count = Annotated[int, Meta(ge=0, le=2**31)]
_Amount = Annotated[float, Meta(ge=-1e6, le=1e6)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class Options(msgspec.Struct, frozen=True, kw_only=True):
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0.8
    top_k: _Integer = 40
    top_p: _Share = 0.9
    min_p: _Share = 0.0
    typical_p: _Share = 1.0
    repeat_penalty: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    repeat_last_n: _Integer = 64
    presence_penalty: _Amount = 0.0
    frequency_penalty: _Amount = 0.0
    seed: _Integer = -1
    num_predict: _Integer = -1
    num_keep: _Integer = 4
    # Each is looked for after every token, while other requests wait.
    stop: Annotated[tuple[str, ...], Meta(max_length=1024)] = ()
    num_ctx: _Count = 0
    num_thread: Annotated[int, Meta(ge=0, le=1024)] = 0
    # The most tokens of thinking, unless it is negative.
    thinking_budget: _Integer = -1
    # Negative ones leave the choice to wherry.
    num_gpu: _Integer = -1
    main_gpu: _Integer = -1
    draft_num_predict: _Integer = -1


class _WithoutEffect(msgspec.Struct):
    """Options that are valid in Ollama, where they tune parts that wherry does not have."""

    num_batch: int = 0
    use_mmap: bool = True


_TYPES = {
    field.name: field.type
    for struct in (Options, _WithoutEffect)
    for field in msgspec.structs.fields(struct)
}


class _Range(NamedTuple):
    least: float
    most: float
    is_whole: bool

    def fit(self, number: float) -> float:
        """Ollama cuts off a fraction too, and clamps."""
        return min(max(int(number) if self.is_whole else number, self.least), self.most)


_RANGES = {
    name: _Range(kind.ge or 0, kind.le, isinstance(kind, inspect.IntType))
    for name, kind in zip(_TYPES, inspect.multi_type_info(_TYPES.values()), strict=True)
    if isinstance(kind, inspect.IntType | inspect.FloatType) and kind.le
}
RETIRED = (
    *("mirostat", "mirostat_tau", "mirostat_eta", "penalize_newline", "tfs_z", "numa"),
    *("low_vram", "f16_kv", "logits_all", "vocab_only", "use_mlock"),
)


def is_option(name: str) -> bool:
    return name in _TYPES


def whole_if_possible(value: object) -> object:
    """Go's JSON does not tell 1.0 from 1."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def check_option(name: str, value: object, *, from_text: bool = False) -> Any:
    """The value as it is stored. One that is only out of range is left for `resolve_options`."""
    kind = _TYPES[name]
    value = [value] if name == "stop" and isinstance(value, str) else value
    try:
        if name in _RANGES:
            number = msgspec.convert(value, int | float, strict=not from_text)
            if isinstance(number, float) and not math.isfinite(number):
                raise msgspec.ValidationError("Expected a finite number")
            return whole_if_possible(number)
        checked = msgspec.convert(whole_if_possible(value), kind, strict=not from_text)
    except msgspec.ValidationError as error:
        raise RequestError(f"option {name} cannot be {value!r}: {error}") from None
    return list(checked) if name == "stop" else checked


def resolve_options(*layers: Mapping[str, object]) -> tuple[Options, list[str]]:
    """Later layers win, key by key. Also returns a warning for each key not used as given."""
    pairs = (pair for layer in layers for pair in layer.items() if pair[1] is not None)
    # Some clients always send stop strings, even when they have none.
    given = {name: v for name, v in pairs if name != "stop" or any(check_option(name, v))}
    values, warnings = {}, []
    for name, value in given.items():
        if name in Options.__struct_fields__:
            values[name] = value = check_option(name, value)
            if name in _RANGES and (fitted := _RANGES[name].fit(value)) != value:
                values[name] = fitted
                warnings.append(f"option {name} cannot be {value}, and {fitted} was used")
        elif is_option(name) or name in RETIRED:
            warnings.append(f"option {name} has no effect in wherry")
        else:
            warnings.append(f"option {name} is unknown, and was not used")
    return msgspec.convert(values, Options), warnings
