"""A sequence's input, as it passes from the prompt to the engine and its caches."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from wherry.protocol.messages import CacheScope
from wherry.protocol.step import Adapter, Floats


class PictureRows(Protocol):
    """A picture's embeddings, which are computed only if the prefix cache cannot do without."""

    rows: Floats | None
    # The time that they took.
    nanoseconds: int

    def request(self) -> None:
        """Starts on them, unless that has been done."""


@dataclass(frozen=True)
class PictureSpan:
    """A picture's tokens, with those that frame it."""

    start: int
    length: int
    digest: str
    # Where its rows go, counted from `start`.
    runs: tuple[range, ...]
    source: PictureRows
    # The rows and columns of its one run, if positions follow those.
    grid: tuple[int, int] | None = None
    # Whether the tokens of a run see each other.
    is_bidirectional: bool = False

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def places(self) -> list[range]:
        return [range(self.start + run.start, self.start + run.stop) for run in self.runs]


@dataclass(frozen=True, eq=False)
class SequenceInput:
    """Tokens, and all else that decides their keys and values. A reply is appended to it."""

    tokens: list[int]
    scope: CacheScope = field(default_factory=CacheScope)
    # The index of the first token of type 1, which begins the second text of a reranker's pair.
    token_type_split: int | None = None
    pictures: tuple[PictureSpan, ...] = ()
    adapter: Adapter | None = None

    @cached_property
    def keys(self) -> list[int]:
        """What the prefix caches match: the token, or for a picture's row a negative hash."""
        keys = list(self.tokens) if self.pictures else self.tokens
        for picture in self.pictures:
            noise = hashlib.shake_256(picture.digest.encode()).digest(8 * picture.length)
            hashes = (np.frombuffer(noise, "<i8") | np.int64(-1 << 63)).tolist()
            for run, place in zip(picture.runs, picture.places, strict=True):
                keys[place.start : place.stop] = hashes[run.start : run.stop]
        return keys

    def append(self, token: int) -> None:
        if self.pictures:
            self.keys.append(token)
        self.tokens.append(token)

    def copy(self) -> Self:
        return replace(self, tokens=list(self.tokens))

    def cut(self, start: int, end: int) -> Self:
        """A copy without the tokens from `start` to `end`, or any picture that has one of them."""
        for picture in self.pictures:
            if picture.start < end and start < picture.end:
                start, end = min(start, picture.start), max(end, picture.end)
        pictures = tuple(
            replace(picture, start=picture.start - (end - start) * (picture.start >= end))
            for picture in self.pictures
            if not start <= picture.start < end
        )
        return replace(self, tokens=self.tokens[:start] + self.tokens[end:], pictures=pictures)

    @property
    def text_tokens(self) -> list[int]:
        ends = [0, *(at for picture in self.pictures for at in (picture.start, picture.end)), None]
        return [t for a, b in zip(ends[::2], ends[1::2], strict=True) for t in self.tokens[a:b]]

    def pictures_within(self, start: int, end: int) -> Iterator[PictureSpan]:
        first = bisect_right(self.pictures, start, key=lambda picture: picture.end)
        return (picture for picture in self.pictures[first:] if picture.start < end)

    def embeddings(self, start: int, end: int) -> Iterator[tuple[int, Floats]]:
        """The pictures' rows among those tokens, each run with its offset from `start`."""
        for picture in self.pictures_within(start, end):
            row = 0
            for place in picture.places:
                if own := range(max(start, place.start), min(end, place.stop)):
                    assert picture.source.rows is not None
                    first = row + own.start - place.start
                    yield own.start - start, picture.source.rows[first : first + len(own)]
                row += len(place)

    def lacking(self, start: int) -> list[PictureSpan]:
        """The pictures whose rows are needed to go on from `start`, and are not there."""
        return [p for p in self.pictures if p.source.rows is None and p.places[-1].stop > start]

    def blocks(self, start: int, end: int) -> list[range]:
        pictures = (p for p in self.pictures_within(start, end) if p.is_bidirectional)
        places = (place for picture in pictures for place in picture.places)
        return [place for place in places if place.start < end and start < place.stop]

    def positions(self, start: int, end: int) -> list[list[int]] | None:
        """Those tokens' positions in time, height and width, unless all are their indexes.

        A picture takes as many positions as its longer side has tokens.
        """
        if not (self.pictures and self.pictures[0].grid):
            return None
        indexes = np.arange(start, end)
        positions, saved = np.stack([indexes] * 3), 0
        for picture in self.pictures:
            assert picture.grid
            (place,), (_, columns) = picture.places, picture.grid
            if start < place.stop and place.start < end:
                inside = (place.start <= indexes) & (indexes < place.stop)
                row, column = np.divmod(indexes[inside] - place.start, columns)
                positions[:, inside] = place.start - saved + np.stack([0 * row, row, column])
            fewer = len(place) - max(picture.grid)
            positions[:, max(0, place.stop - start) :] -= fewer
            saved += fewer
        listed: list[list[int]] = positions.tolist()
        return listed
