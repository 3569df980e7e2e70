"""Sizes, counts and durations, as people write and read them."""

import math
import re

from wherry.errors import RequestError

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_DURATION_PART = rf"({_NUMBER})({'|'.join(_SECONDS)})"
_CENTURY = 100 * 365 * 86400


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def power_of_two(count: int, least: int = 1, most: int = 1 << 62) -> int:
    """The first power of two that is not below `count`, kept within the bounds."""
    return max(least, min(most, 1 << max(0, count - 1).bit_length()))


def parse_keep_alive(value: float | str) -> float:
    """Seconds, from a number or a Go duration. Negative means forever, which is infinity."""
    if isinstance(value, str):
        text = value.strip()
        sign, magnitude = (-1, text[1:]) if text.startswith("-") else (1, text.removeprefix("+"))
        if re.fullmatch(rf"{_NUMBER}(?:[eE][+-]?\d+)?", magnitude):
            value = sign * float(magnitude)
        elif re.fullmatch(f"(?:{_DURATION_PART})+", magnitude):
            parts = re.findall(_DURATION_PART, magnitude)
            value = sign * sum(float(number) * _SECONDS[unit] for number, unit in parts)
        else:
            raise RequestError(
                f"{value!r} is not a duration; give seconds, or a text such as 90s, 5m or 1h30m"
            )
    return value if 0 <= value < _CENTURY else math.inf


def parse_size(text: str) -> int:
    """Bytes, from a text such as 512MB or 1.5GiB."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise RequestError(f"{text!r} is not a size; give bytes, or a text such as 512MB or 8GiB")
    power = "kmgt".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def format_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if size >= scale:
            value = size / scale
            return f"{value:.1f} {unit}" if value < 10 else f"{int(value)} {unit}"
    return f"{int(size)} B"


def format_duration(nanoseconds: int) -> str:
    if nanoseconds >= 1e9:
        return f"{nanoseconds / 1e9:.2f} s"
    return f"{nanoseconds / 1e6:.{0 if nanoseconds >= 1e8 else 1}f} ms"


def format_count(count: int) -> str:
    """A parameter count as Ollama's model details give it: 134.52M, 8.0B."""
    if count >= 1e9:
        return f"{count / 1e9:.1f}B"
    if count >= 1e6:
        return f"{count / 1e6:.2f}M"
    return f"{count / 1e3:.0f}K" if count >= 1e3 else str(count)
