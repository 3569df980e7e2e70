"""Reads a request's pictures, and marks their places in its text."""

import base64
import hashlib
import re
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

from wherry.errors import RequestError
from wherry.protocol.messages import Picture

MAX_PICTURES = 100
# In base64 it must fit a request.
_MOST_FILE_BYTES = 90_000_000
# Digits pass through any template's quoting, and no text from outside can guess these.
_SECRET = f"{secrets.randbelow(10**16):016}"
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_ADDRESS = re.compile(r"\s*[a-zA-Z][a-zA-Z0-9+.-]*:")
# Where Ollama lets a prompt place its pictures.
_PLACES = re.compile(r"\[img(?:-(\d{1,3}))?\]")


def read_picture(encoded: object, is_result: bool = False) -> Picture:
    """Takes base64, alone or in a data URL. Only a runner decodes the file itself."""
    if not isinstance(encoded, str):
        raise RequestError("a picture has no data; send its file in base64")
    start = _DATA_URL.match(encoded)
    if not start and _ADDRESS.match(encoded):
        raise RequestError("wherry fetches no picture from a URL; send its file in base64")
    text = "".join(encoded[start.end() if start else 0 :].split()).rstrip("=")
    try:
        data = base64.b64decode(text + "=" * (-len(text) % 4), "-_", validate=True)
    except ValueError:
        raise RequestError("a picture is not valid base64; send its file in base64") from None
    digest = hashlib.sha256(data).hexdigest()
    return Picture(data, digest, f"{_SECRET}{int(digest[:24], 16):029}", is_result)


def picture_file(path: Path) -> str:
    """A file in base64, for a client to send."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_FILE_BYTES + 1)
    except OSError as error:
        raise RequestError(f"{path} cannot be read ({error.strerror}); check the path") from None
    if len(data) > _MOST_FILE_BYTES:
        raise RequestError(f"{path} is over {_MOST_FILE_BYTES:,} bytes; scale the picture down")
    return base64.b64encode(data).decode()


def check_count(count: int) -> None:
    if count > MAX_PICTURES:
        raise RequestError(
            f"the request holds {count} pictures, and {MAX_PICTURES} is the most; leave some out"
        )


def with_marks(text: str, pictures: Sequence[Picture]) -> str:
    """Each picture goes where the text says `[img]` or `[img-N]`, or else before it."""
    unplaced = dict(enumerate(pictures))

    def mark(place: re.Match[str]) -> str:
        picture = unplaced.pop(int(place[1]) if place[1] else next(iter(unplaced), -1), None)
        return picture.mark if picture else place[0]

    text = _PLACES.sub(mark, text) if pictures else text
    return "".join(picture.mark for picture in unplaced.values()) + text


def split_at(marks: Iterable[str], text: str) -> list[str]:
    """Texts, and between each two of them a mark."""
    pattern = "|".join(marks)
    return re.split(f"({pattern})", text) if pattern else [text]


def paragraphs(parts: Iterable[str]) -> str:
    """Joins texts as Ollama joins neighbouring messages. Models expect nothing around a picture."""
    joined: list[str] = []
    for part in parts:
        is_apart = joined and not (joined[-1].startswith(_SECRET) or part.startswith(_SECRET))
        joined += ["\n\n", part] if is_apart else [part]
    return "".join(joined)
