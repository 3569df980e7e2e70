"""Reads a request's JSON, within limits that bound the time and memory that this takes."""

import asyncio
import codecs
import json
from contextlib import AsyncExitStack

import msgspec
from starlette.requests import Request

from wherry.errors import MAX_BODY_BYTES, BusyError, RequestError, TooLargeError
from wherry.protocol.conversation import as_json, within_depth
from wherry.units import format_size

# A value of three bytes can take a hundred once it is decoded.
MAX_VALUES, _VALUE_BYTES = 1_500_000, 100
MAX_HELD_BYTES = 1_000_000_000
# Up to this size a request is never turned away for the sake of others.
_SMALL_BYTES = 2_000_000
# Other requests get a turn after this much of a body has been counted.
_SLICE_BYTES = 1 << 18
_SAMPLE_CHARACTERS = 80


class Bodies:
    """Counts what the bodies of all open requests take, so that they cannot fill the memory."""

    def __init__(self) -> None:
        self._held = 0

    async def read(self, request: Request, until: AsyncExitStack) -> object:
        """Reads a body, which counts against the limit until that stack closes."""
        data, mine = bytearray(), 0

        def hold(size: int) -> None:
            nonlocal mine
            self._held, mine = self._held + size - mine, size
            if size > _SMALL_BYTES and self._held > MAX_HELD_BYTES:
                raise BusyError(
                    f"the open requests take over {format_size(MAX_HELD_BYTES)} together; "
                    "send this one again when others have ended"
                )

        until.callback(hold, 0)
        _check_size(int(request.headers.get("content-length", 0)))
        async for piece in request.stream():
            data += piece
            _check_size(len(data))
            hold(len(data))
        # A body may be a file that an editor has saved.
        if data.startswith(codecs.BOM_UTF8):
            del data[: len(codecs.BOM_UTF8)]
        hold(len(data) + _VALUE_BYTES * await _most_values(data))
        return _decoded(data)


def _text(data: bytearray) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise RequestError(
            f"byte {error.start} of the request's body is not UTF-8; send it as UTF-8"
        ) from None


def _decoded(data: bytearray) -> object:
    try:
        try:
            document = msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError):
            document = as_json(json.loads(_text(data)))
    except (ValueError, RecursionError) as error:
        raise RequestError(
            f"the request's body is not JSON ({error}){_sample(data, error)}"
        ) from None
    return within_depth(document)


def _sample(data: bytearray, error: Exception) -> str:
    """The text where the parser stopped, and the likely cause."""
    if not data:
        return "; it is empty, so send a JSON object"
    text = error.doc if isinstance(error, json.JSONDecodeError) else _text(data)
    start = max(0, getattr(error, "pos", 0) - _SAMPLE_CHARACTERS // 2)
    is_unquoted = text.startswith("'") or '"' not in text
    remedy = "if a shell took its quotes, send it from a file" if is_unquoted else "correct it"
    return f": {text[start : start + _SAMPLE_CHARACTERS]!r}; {remedy}"


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"the request is over {format_size(MAX_BODY_BYTES)}; send less")


async def _most_values(data: bytearray) -> int:
    """Counts the values, each of which follows a comma or a bracket outside any string."""
    count, in_string, open_escape = 0, False, b""
    for start in range(0, len(data), _SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        piece = open_escape + data[start : start + _SLICE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" * piece.endswith(b"\\")
        parts = piece.split(b'"')
        count += sum(map(b"".join(parts[in_string::2]).count, b",[{"))
        in_string ^= len(parts) % 2 == 0
        if count > MAX_VALUES:
            raise TooLargeError(f"the request holds over {MAX_VALUES:,} JSON values; send less")
    return count
