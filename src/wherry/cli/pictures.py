"""Finds the pictures that a typed message names."""

import re
from os.path import expanduser, isfile
from pathlib import Path

from wherry.cli.client import Json
from wherry.cli.terminal import note
from wherry.protocol.pictures import picture_file

_ENDING = re.compile(r"\.(png|jpe?g|webp|gif)\b['\"]?", re.IGNORECASE)
_START = re.compile(r"(?<![^\s(])\S")
_LONGEST_PATH = 1024


def with_pictures(text: str, shown: Json) -> tuple[str, Json]:
    """The text without the paths of pictures, and the field that holds them, if the model sees.

    A terminal quotes a file that is dropped on it, or escapes its spaces.
    """
    images, kept, at = [], [], 0
    for ending in _ENDING.finditer(text) if "vision" in shown.get("capabilities", []) else ():
        starts = _START.finditer(text, max(at, ending.end() - _LONGEST_PATH), ending.start())
        paths = ((s.start(), _file(text[s.start() : ending.end()])) for s in starts)
        if found := next(((start, path) for start, path in paths if path), None):
            images.append(picture_file(found[1]))
            note(f"Added image '{found[1]}'")
            kept.append(text[at : found[0]])
            at = ending.end()
        elif "/" in (word := text[at : ending.end()].split()[-1]):
            note(f"warning: {word} is no file, so the model gets only its name")
    return ("".join([*kept, text[at:]]).strip(), {"images": images}) if images else (text, {})


def _file(typed: str) -> Path | None:
    bare = typed.strip("'\"")
    # These two never raise, as pathlib's do for a long name or an unknown user.
    paths = map(expanduser, (bare, re.sub(r"\\(.)", r"\1", bare)))
    return next(map(Path, filter(isfile, paths)), None)
