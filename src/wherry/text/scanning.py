"""Helps scanners that see a text a little at a time."""

from collections.abc import Iterable


def safe_length(text: str, markers: Iterable[str]) -> int:
    """The length of the text that cannot begin a marker which the next piece would complete."""
    safe = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while 0 <= at < safe and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        if at >= 0:
            safe = min(safe, at)
    return safe
