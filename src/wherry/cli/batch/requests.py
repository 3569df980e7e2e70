"""Reads a batch's lines, and keeps them on disk in an order in which they share prefixes."""

import hashlib
import io
import json
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from wherry.cli.client import Json
from wherry.errors import MAX_BODY_BYTES, RequestError
from wherry.protocol.conversation import within_depth
from wherry.units import format_size

ID_PREFIX = "batch_req_wherry_"
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
# A request that names none has 0, and a lower one goes first.
_PRIORITY = 100
_PROMPT_FIELDS = ("tools", "messages", "prompt")
# Prompts are compared in blocks of this many bytes, as far as this.
_BLOCK_BYTES, _COMPARED_BYTES = 64, 1 << 16


class Line(NamedTuple):
    # It follows from what the line says, so that a later run knows its result.
    id: str
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    # Why it cannot be sent.
    fault: str = ""


class _Request(msgspec.Struct):
    custom_id: str
    url: str
    body: Json
    method: str = "POST"


class Requests:
    """A temporary database holds them, so memory does not grow with their number."""

    def __init__(self, path: Path) -> None:
        self._path, self._database = path, sqlite3.connect("")
        self._database.executescript(
            "CREATE TABLE lines (id PRIMARY KEY, custom_id, url, body, fault, rank, is_done);"
            "CREATE INDEX by_name ON lines (custom_id);"
        )
        self.total = self.done = 0
        for number, text in _texts(path):
            self._add(number, text)

    def mark_done(self, id: str, custom_id: str | None, is_answer: bool) -> bool:
        """Returns False for an answer to something else than its `custom_id` now asks."""
        is_ours = id.startswith(ID_PREFIX)
        key = "id" if is_ours else "custom_id"
        self.done += self._database.execute(
            f"UPDATE lines SET is_done = 1 WHERE {key} = ? AND NOT is_done",
            [id if is_ours else custom_id],
        ).rowcount
        return (
            not (is_ours and is_answer)
            or self._has("id", id)
            or not self._has("custom_id", custom_id)
        )

    def to_do(self) -> Iterator[Line]:
        self._database.execute("CREATE INDEX by_rank ON lines (rank)")
        query = "SELECT id, custom_id, url, body, fault FROM lines WHERE NOT is_done ORDER BY rank"
        return map(Line._make, self._database.execute(query))

    def close(self) -> None:
        self._database.close()

    def _has(self, condition: str, value: str | None) -> bool:
        found = self._database.execute(f"SELECT 1 FROM lines WHERE {condition} = ?", [value])
        return bool(found.fetchone())

    def _add(self, number: int, text: str) -> None:
        document = None
        try:
            document = _document(text)
            request = _request(document)
            if self._has("fault = '' AND custom_id", request.custom_id):
                raise RequestError("an earlier line has its custom_id; give each its own")
            body = {"priority": _PRIORITY} | request.body | {"stream": False}
            id = _id(msgspec.json.encode(request, order="sorted"))
            line = Line(id, request.custom_id, request.url, msgspec.json.encode(body))
            rank = _rank(body)
        except RequestError as error:
            name = document.get("custom_id") if isinstance(document, dict) else None
            data, rank = text.encode(errors="backslashreplace"), b""
            # Two bad lines may be alike.
            id = _id(b"%d %s" % (number, data) if self._has("id", _id(data)) else data)
            line = Line(
                id, name if isinstance(name, str) else None, fault=f"line {number}: {error}"
            )
        self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, 0)", [*line, rank])
        self.total += 1


def _texts(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. Of one that is too long, only the start."""
    with path.open("rb") as raw:
        file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "surrogateescape")
        try:
            for number, text in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), ""), 1):
                rest = text
                while rest and not rest.endswith("\n"):
                    rest = file.readline(1 << 20)
                # Files that were joined keep their byte order marks.
                if text := text.strip().removeprefix("\ufeff"):
                    yield number, text
        except UnicodeError:
            raise RequestError(f"{path} is not UTF-8; save it as UTF-8") from None


def _document(text: str) -> object:
    if len(text) > MAX_BODY_BYTES:
        raise RequestError(f"it is over {format_size(MAX_BODY_BYTES)}; send less")
    try:
        return within_depth(msgspec.json.decode(text))
    except UnicodeError:
        raise RequestError("it is not UTF-8; save the file as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"it is not JSON ({error}); write one object on each line") from None


def _request(document: object) -> _Request:
    try:
        request = msgspec.convert(document, _Request)
    except msgspec.ValidationError as error:
        raise RequestError(f"it is no request ({error}); give custom_id, url and body") from None
    if request.method.upper() != "POST" or request.url not in _ROUTES:
        raise RequestError(f"a batch takes only POST, to {', '.join(_ROUTES)}")
    return request


def _id(data: bytes) -> str:
    return ID_PREFIX + hashlib.blake2b(data, digest_size=12).hexdigest()


def _rank(body: Json) -> bytes:
    """Equal starts of prompts give equal starts of ranks, for one model after another."""
    parts = [body.get(field) for field in ("model", *_PROMPT_FIELDS)]
    model, prompt = msgspec.json.encode(parts[0]), msgspec.json.encode(parts[1:], order="sorted")
    starts = range(0, min(len(prompt), _COMPARED_BYTES), _BLOCK_BYTES)
    blocks = (model, *(prompt[at : at + _BLOCK_BYTES] for at in starts))
    return b"".join(zlib.crc32(block).to_bytes(4) for block in blocks)
