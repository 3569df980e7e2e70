"""A call's arguments as JSON text that grows."""

import secrets
import string
from collections.abc import Callable

import msgspec

from wherry.protocol.conversation import is_deeper
from wherry.protocol.messages import CallPiece, Delta, Json, ToolCall
from wherry.text.reply.cursor import MalformedError
from wherry.text.schemas import with_integers

# Clients send a call back inside a request, whose own depth is bounded.
MAX_DEPTH = 64
# What was sent cannot be taken back. So a call is sent only once it is whole or longer than this,
# and a short one that breaks reaches the client as text alone.
HELD_CHARACTERS = 64
_CLOSERS = {"{": "}", "[": "]", '"': '"'}


def decoded(text: str) -> object:
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        raise MalformedError from None
    if is_deeper(value, MAX_DEPTH):
        raise MalformedError
    return value


def _encoded(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Document:
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._closers: list[str] = []
        # A comma and a key, which wait for their value.
        self._lead = ""
        self._is_first = True

    def member(self, key: str | None = None) -> None:
        """Announces the next value of an object or, with no key, of an array."""
        self._lead = ("" if self._is_first else ",") + ("" if key is None else f"{_encoded(key)}:")

    def open(self, bracket: str) -> None:
        """A string opens with its quotation mark."""
        if len(self._closers) >= MAX_DEPTH:
            raise MalformedError
        self._closers.append(_CLOSERS[bracket])
        self._begin(bracket)
        self._is_first = True

    def characters(self, text: str) -> None:
        self._write(_encoded(text)[1:-1])

    def close(self) -> None:
        self._write(self._closers.pop())
        self._is_first = False

    def put(self, value: object) -> None:
        self._begin(_encoded(value))
        self._is_first = False

    def value(self) -> object:
        return msgspec.json.decode("".join(self._pieces))

    def _begin(self, text: str) -> None:
        lead, self._lead = self._lead, ""
        self._write(lead + text)

    def _write(self, text: str) -> None:
        self._pieces.append(text)


class CallInProgress(Document):
    """A call whose values get their types from the tool's schema, where that is exact."""

    def __init__(self, name: str, schema: Json, emit: Callable[[Delta], None]) -> None:
        super().__init__()
        self._schema = schema
        # For each open container, the key of its member that is being written.
        self._path: list[str | None] = []
        letters = (secrets.choice(string.ascii_lowercase + string.digits) for _ in range(8))
        self._id, self._name, self._emit = "call_" + "".join(letters), name, emit
        self._length = self._pieces_sent = 0

    def member(self, key: str | None = None) -> None:
        super().member(key)
        self._path[-1] = key

    def open(self, bracket: str) -> None:
        super().open(bracket)
        self._path.append(None)

    def close(self) -> None:
        super().close()
        self._path.pop()

    def put(self, value: object) -> None:
        super().put(with_integers(value, self._path, self._schema))

    def finish(self) -> None:
        arguments = self.value()
        assert isinstance(arguments, dict)
        piece = CallPiece(self._id, self._name, self._unsent(), "whole")
        call = ToolCall(self._id, self._name, arguments)
        self._emit(Delta(tool_calls=(call,), call_pieces=(piece,)))

    def abandon(self) -> None:
        if self._pieces_sent:
            self._emit(Delta(call_pieces=(CallPiece(self._id, self._name, "", "broken"),)))

    def _write(self, text: str) -> None:
        super()._write(text)
        self._length += len(text)
        if self._length > HELD_CHARACTERS and self._closers:
            self._emit(Delta(call_pieces=(CallPiece(self._id, self._name, self._unsent()),)))

    def _unsent(self) -> str:
        start, self._pieces_sent = self._pieces_sent, len(self._pieces)
        return "".join(self._pieces[start:])
