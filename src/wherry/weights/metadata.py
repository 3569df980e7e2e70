"""Checked access to the keys of a GGUF header or of a checkpoint's JSON."""

from collections.abc import Mapping
from typing import TypeVar

from wherry.errors import ModelFileError

T = TypeVar("T")
# Files and kernels hold numbers as 32-bit floats.
_SMALLEST, _LARGEST = 1e-45, 3.4e38


class Metadata:
    """A key that is absent or null takes the default. With no default it is an error."""

    def __init__(self, values: Mapping[str, object], source: str, prefix: str = "") -> None:
        self.values = values
        self.source = source
        self._prefix = prefix

    def under(self, prefix: str) -> "Metadata":
        return Metadata(self.values, self.source, f"{self._prefix}{prefix}.")

    def nested(self, key: str) -> "Metadata":
        return Metadata(self._get(key, dict, "an object", {}), self.source)

    def with_values(self, values: Mapping[str, object]) -> "Metadata":
        given = {self._prefix + key: value for key, value in values.items()}
        return Metadata({**self.values, **given}, self.source, self._prefix)

    def with_defaults(self, values: Mapping[str, object]) -> "Metadata":
        return self.with_values({key: value for key, value in values.items() if key not in self})

    def is_list(self, key: str) -> bool:
        return isinstance(self.values.get(self._prefix + key), list)

    def item_at(self, key: str, layer: int) -> int:
        values = self._get(key, list, "a list", None)
        if not 0 <= layer < len(values) or not isinstance(values[layer], int):
            raise self.damaged(f"{self._prefix}{key} has no whole number for layer {layer}")
        return int(values[layer])

    def size_at(self, key: str, layer: int, default: int) -> int:
        """A layer's size, from a key that holds one size for all layers, or a list."""
        if self.is_list(key):
            return Metadata({key: self.item_at(key, layer)}, self.source).size(key)
        return self.size(key, default)

    def __contains__(self, key: str) -> bool:
        return self.values.get(self._prefix + key) is not None

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, str, "a text", default)

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, bool, "true or false", default)

    def integer(self, key: str, default: int | None = None) -> int:
        return self._get(key, int, "a whole number", default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.integer(key, default)
        if isinstance(value, bool) or not 0 < value < 2**31:
            raise self.damaged(f"{self._prefix}{key} is {value}, which is no possible size")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        default = None if default is None else float(default)
        is_whole = type(self.values.get(self._prefix + key)) is int
        value = self.integer(key) if is_whole else self._get(key, float, "a number", default)
        if value and not _SMALLEST <= value <= _LARGEST:
            raise self.damaged(f"{self._prefix}{key} is {value}, which is out of range")
        return float(value)

    def items(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values = self._get(key, list, "a list", default)
        if not set(map(type, values)) <= {kind}:
            raise self.damaged(f"{self._prefix}{key} should be a list of {kind.__name__}")
        return values

    def numbers(self, key: str) -> list[float]:
        values = self._get(key, list, "a list", None)
        return [Metadata({key: value}, self.source).number(key) for value in values]

    def damaged(self, problem: str) -> ModelFileError:
        return ModelFileError(f"{self.source} is damaged: {problem}; download or convert it again")

    def _get(self, key: str, kind: type[T], described: str, default: T | None) -> T:
        value = self.values.get(self._prefix + key)
        if value is None:
            value = default
        if value is None:
            raise self.damaged(f"it lacks {self._prefix}{key}")
        if not isinstance(value, kind):
            raise self.damaged(f"{self._prefix}{key} should be {described}")
        return value
