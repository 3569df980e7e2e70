"""A batch's file of results, which is also the record of what has been done."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from wherry.errors import RequestError


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Result(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Response | None = None
    error: Any = None


_START = b'{"id":'


def earlier_results(file: BinaryIO, path: Path) -> Iterator[Result]:
    """Reads to the end, and leaves the file ready for more. A last line that is torn is removed."""
    file.seek(0)
    for number, line in enumerate(iter(file.readline, b""), 1):
        is_whole, text = line.endswith(b"\n"), line.removeprefix(b"\xef\xbb\xbf").strip()
        try:
            if text:
                yield msgspec.json.decode(text, type=Result)
        except (msgspec.DecodeError, UnicodeError):
            # After a loss of power, what was not written yet may read as zeros.
            if is_whole or not _START.startswith(text.rstrip(b"\0")[: len(_START)]):
                raise RequestError(
                    f"line {number} of {path} is no result of a batch; name another file with -o"
                ) from None
            file.truncate(file.tell() - len(line))
        else:
            if not is_whole:
                file.write(b"\n")


def append(file: BinaryIO, result: Result) -> None:
    file.write(msgspec.json.encode(result) + b"\n")
    file.flush()
