"""Reads a request's JSON, within limits that bound the time and memory that this takes."""

import json
import re
from itertools import islice

import msgspec
from starlette.requests import Request

from wherry.conversation import within_depth
from wherry.errors import RequestError, TooLargeError
from wherry.units import format_size

MAX_BYTES = 128_000_000
# A value of three bytes can take a hundred once it is decoded.
MAX_VALUES = 1_500_000
_TO_NEXT_VALUE = re.compile(rb'(?s)(?:[^",[{]++|"(?:[^"\\]++|\\.)*+"?)*+(?:[,[{]|\Z)')


async def received(request: Request) -> bytearray:
    data = bytearray()
    _check_size(int(request.headers.get("content-length", 0)))
    async for piece in request.stream():
        data += piece
        _check_size(len(data))
    return data


def decoded(data: bytearray) -> object:
    if _has_too_many_values(data):
        raise TooLargeError(f"the request holds over {MAX_VALUES:,} JSON values; send less")
    try:
        try:
            document = msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError):
            # Clients send byte order marks, and strings that were cut in the middle of an emoji.
            text = data.decode(json.detect_encoding(data), errors="replace")
            text = json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False)
            document = json.loads(
                text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            )
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the request's body is not JSON: {error}") from None
    return within_depth(document)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise TooLargeError(f"the request is over {format_size(MAX_BYTES)}; send less")


def _has_too_many_values(data: bytearray) -> bool:
    """Each value follows a comma or an opening bracket. Strings are skipped only if need be."""
    if sum(map(data.count, (b",", b"[", b"{"))) <= MAX_VALUES:
        return False
    if (encoding := json.detect_encoding(data)).startswith(("utf-16", "utf-32")):
        data = bytearray(data.decode(encoding, errors="replace").encode())
    return any(islice(_TO_NEXT_VALUE.finditer(data), MAX_VALUES + 2, None))
