"""Proposes draft tokens by n-gram lookup in a sequence's own prompt and reply."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

from wherry.engine.sequence import Sequence
from wherry.engine.spec.proposer import AcceptanceRate, DraftToken, Price
from wherry.protocol.step import MAX_DRAFT_TOKENS

# Of the places where the last two tokens stood before, only the latest are looked at.
_PLACES = 8
# For matches of at least each length: how often one is right, until there is a score.
_BY_LENGTH = {2: 0.15, 3: 0.3, 4: 0.45, 6: 0.6, 10: 0.8, 20: 0.9}
_LENGTHS = tuple(_BY_LENGTH)


class NgramProposer:
    def __init__(self) -> None:
        self._indexes: dict[Sequence, NgramIndex] = {}

    def propose(
        self, followed: list[Sequence], asking: list[Sequence], price: Price
    ) -> dict[Sequence, Iterator[DraftToken]]:
        known = ((sequence, self._indexes.get(sequence)) for sequence in followed)
        self._indexes = {s: index for s, index in known if index and index.tokens is s.tokens}
        for sequence in asking:
            if sequence not in self._indexes:
                self._indexes[sequence] = NgramIndex(sequence.tokens)
        return {sequence: self._indexes[sequence].drafts() for sequence in asking}

    def discard_pages(self) -> None:
        """It has none."""


class NgramIndex:
    """An index of what followed each pair of tokens, which is likely to follow it again.

    It scores itself on every new token, whether or not a draft token was checked. So it learns for
    nothing when drafting does not pay, and when it does again.
    """

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self._acceptance = AcceptanceRate(list(_BY_LENGTH.values()))
        # For each pair of tokens, the indexes that have followed it.
        self._places: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index in range(2, len(tokens)):
            self._places[tokens[index - 2], tokens[index - 1]].append(index)
        self._seen = len(tokens)
        # The index that the next token is expected to repeat, and how many before it match.
        self._source, self._length = self._best_match(self._seen)

    def drafts(self) -> Iterator[DraftToken]:
        while self._seen < len(self.tokens):
            self._observe(self._seen)
            self._seen += 1
        # A match that runs into the present goes round again.
        period = self._seen - self._source
        for n in range(MAX_DRAFT_TOKENS if self._length else 0):
            chance = self._acceptance.chance(_grade(self._length + n))
            yield DraftToken(self.tokens[self._source + n % period], chance)

    def _observe(self, index: int) -> None:
        tokens = self.tokens
        is_right = bool(self._length) and tokens[self._source] == tokens[index]
        if self._length:
            self._acceptance.record(_grade(self._length), is_right)
        if index >= 2:
            self._places[tokens[index - 2], tokens[index - 1]].append(index)
        if is_right and self._length >= _LENGTHS[-1]:
            self._source += 1
        else:
            followed = (self._source + 1, self._length + 1) if is_right else (0, 0)
            self._source, self._length = max(followed, self._best_match(index + 1), key=_length)

    def _best_match(self, end: int) -> tuple[int, int]:
        tokens, matches = self.tokens, [(0, 0)]
        places = self._places.get((tokens[end - 2], tokens[end - 1]), []) if end >= 2 else []
        for place in reversed(places[-_PLACES:]):
            length, most = 2, min(place, _LENGTHS[-1])
            while length < most and tokens[place - length - 1] == tokens[end - length - 1]:
                length += 1
            matches.append((place, length))
        return max(matches, key=_length)


def _length(match: tuple[int, int]) -> int:
    return match[1]


def _grade(length: int) -> int:
    return bisect_right(_LENGTHS, length) - 1
