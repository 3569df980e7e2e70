"""Reads a SentencePiece `tokenizer.model`, which is a protocol buffer."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_MODEL_TYPE, _BPE = 3, b"\2"
_CHARACTER_MAP, _ADDS_SPACE = 2, 3


class SentencePieces(NamedTuple):
    tokens: list[str]
    scores: list[float]
    # The same numbers as GGUF's token types.
    kinds: list[int]
    adds_space: bool
    is_bpe: bool
    maps_characters: bool


def read_sentencepiece(data: bytes) -> SentencePieces:
    """Raises ValueError if the data is something else."""
    try:
        pieces = [dict(_fields(value)) for number, value in _fields(data) if number == _PIECES]
        normalizer = dict(_fields(dict(_fields(data)).get(_NORMALIZER, b"")))
        return SentencePieces(
            [piece[_TEXT].decode() for piece in pieces],
            [struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces],
            [piece.get(_KIND, b"\1")[0] for piece in pieces],
            normalizer.get(_ADDS_SPACE) != b"\0",
            dict(_fields(dict(_fields(data)).get(_TRAINER, b""))).get(_MODEL_TYPE) == _BPE,
            bool(normalizer.get(_CHARACTER_MAP)),
        )
    except (LookupError, struct.error) as error:
        raise ValueError(repr(error)) from None


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        if key & 7 == 2:
            size, at = _varint(data, at)
        else:
            size = _varint(data, at)[1] - at if key & 7 == 0 else {1: 8, 5: 4}[key & 7]
        yield key >> 3, data[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            break
    return value, at
