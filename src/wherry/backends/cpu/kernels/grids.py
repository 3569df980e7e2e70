"""Reads and repacks the formats whose weights are entries of a codebook.

A *flag word* holds a strip's flags: that of weight `8 * j + 4 * half + n` is bit `j + 4 * half` of
byte `n`. One shift and one mask then put eight of them beside their ranks.

A panel holds a block's flag words, and then its other numbers end to end. Where each eighth flag is
only the parity of seven, the panel hides 32 of those numbers' bits in the parities instead. So it
is no larger than the file.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.lang import F32, I32, I64, U16, U32, Pointer, Value
from wherry.backends.cpu.panels import STRIP, byte_mask, shifted
from wherry.weights.codebook import ranks_of
from wherry.weights.formats import Field, GridFormat

_OCTETS, _UNROLLED = STRIP // 8, 16
# Four bits times this lie at the bottoms of four bytes, with no carry.
_SPREAD = 0x00204081
_BOTH_FLAGS = byte_mask(1, 3) | byte_mask(1, 7)


class GridBlock(ABC):
    """Blocks side by side, one to a lane."""

    def __init__(self, format: GridFormat) -> None:
        self.format = format

    @abstractmethod
    def number(self, field: Field, index: int) -> Value: ...

    @abstractmethod
    def flag_word(self, strip: int) -> Value: ...

    def strips(self, isa: Isa) -> Iterator[tuple[list[Value], list[Value]]]:
        """Yields each strip's quads of indexes into the format's levels, and its groups' scales."""
        format, groups = self.format, STRIP // self.format.group
        scale = isa.from_half(self.number(format.scale, 0).to(U16)) * format.unit
        entries = self._ranks()
        for strip in range(format.block // STRIP):
            word = self.flag_word(strip) if format.flags.bits > 1 else None
            quads = []
            for octet in range(_OCTETS):
                if word is None:
                    flags = self.number(format.flags, _OCTETS * strip + octet) * _BOTH_FLAGS
                else:
                    flags = shifted(word, 3 - octet) & _BOTH_FLAGS
                ranks = next(entries) | flags
                quads += [ranks & byte_mask(4), ranks >> 4 & byte_mask(4)]
            numbers = (self.number(format.group_scales, strip * groups + n) for n in range(groups))
            yield quads, [scale * (2 * number + 1).view(I32).to(F32) for number in numbers]

    def _ranks(self) -> Iterator[Value]:
        """Yields the ranks of each eight weights, the first four in the low halves of the bytes.

        Indexes go through memory, where lanes are read quickest. Gather instructions are slower.
        """
        format, codebook = self.format, _codebook(self.format)
        indexes = (self.number(format.indexes, n) for n in range(format.indexes.count))
        words = (low if format.entry_size == 8 else low | next(indexes) << 16 for low in indexes)
        first = next(words)
        f, type, octets = first.function, first.type, format.block // 8
        memory, entries = f.stack(type, octets).opaque(), f.table(codebook.tobytes()).opaque()
        for n, word in enumerate(chain([first], words)):
            memory.store(word, n * type.size)
        memory, starts = memory.opaque(), range(0, octets * type.size, type.size)
        if format.entry_size == 8:
            for start in starts:
                lanes = (memory.load(U32, start + 4 * n).to(I64) for n in range(type.lanes))
                yield f.vector([entries.load(U32, 4 * index) for index in lanes])
            return
        # Two short entries are joined as scalars, in place.
        raised = f.table((codebook << 4).tobytes()).opaque()
        for at in f.loop(0, starts.stop, 4 * _UNROLLED):
            for place in (memory + at + 4 * n for n in range(_UNROLLED)):
                both = place.load(U32).to(I64)
                place.store(
                    entries.load(U32, (both & 0xFFFF) * 4) | raised.load(U32, (both >> 16) * 4)
                )
        yield from (memory.load(type, start) for start in starts)


class FileBlock(GridBlock):
    def __init__(self, format: GridFormat, load: Callable[[int, int], Value]) -> None:
        """`load` gives each block's unsigned number at an offset, of a size in bytes."""
        super().__init__(format)
        self._load = load

    def number(self, field: Field, index: int) -> Value:
        pieces, head = [], self.format.head
        for byte, shift, width in field.locate(index):
            at, size = (0, head) if byte < head else (byte - (byte - head) % 4, 4)
            pieces.append((self._load(at, size).to(U32), shift + 8 * (byte - at), width))
        return _joined(pieces)

    def flag_word(self, strip: int) -> Value:
        numbers = [self.number(self.format.flags, _OCTETS * strip + n) for n in range(_OCTETS)]
        first, *others = (
            ((number >> half & 15) * _SPREAD & byte_mask(1)) << octet + half
            for octet, number in enumerate(numbers)
            for half in (0, 4)
        )
        word = sum(others, first)
        return word ^ _parities(word) << 28 if _hides_bits(self.format) else word

    def repack(self, target: Pointer) -> None:
        format, words = self.format, dict[int, Value]()
        for (field, index), places in _places(format).items():
            number, low = self.number(field, index), 0
            for word, shift, width in places:
                piece = (number >> low & (1 << width) - 1) << shift
                words[word], low = words[word] | piece if word in words else piece, low + width
        flags = [self.flag_word(strip) for strip in range(_flag_words(format))]
        rest = list(words.values())
        if _hides_bits(format):
            hidden = rest.pop(0)
            flags = [word ^ hidden >> 4 * strip << 28 for strip, word in enumerate(flags)]
        for n, value in enumerate([*flags, *rest]):
            is_short = format.head and n == format.block_bytes // 4
            target.store(value.to(U16) if is_short else value, n * value.type.size)


class PanelBlock(GridBlock):
    def __init__(self, format: GridFormat, part: Pointer, lanes: int) -> None:
        super().__init__(format)
        self._part, self._lanes = part, lanes
        self._hidden = None
        if _hides_bits(format):
            first, *others = (
                _parities(self._stored(n)) << 4 * n for n in range(_flag_words(format))
            )
            self._hidden = sum(others, first)

    def number(self, field: Field, index: int) -> Value:
        places = _places(self.format)[field, index]
        return _joined([(self._word(word), shift, width) for word, shift, width in places])

    def flag_word(self, strip: int) -> Value:
        word = self._stored(strip)
        return word if self._hidden is None else word ^ self._hidden >> 4 * strip << 28

    def _word(self, index: int) -> Value:
        if self._hidden is None:
            return self._stored(_flag_words(self.format) + index)
        return self._stored(_flag_words(self.format) + index - 1) if index else self._hidden

    def _stored(self, index: int) -> Value:
        type = U16 if index == self.format.block_bytes // 4 else U32
        return self._part.load(type[self._lanes], 4 * index * self._lanes).to(U32)


def _flag_words(format: GridFormat) -> int:
    return format.block // STRIP * (format.flags.bits > 1)


def _hides_bits(format: GridFormat) -> bool:
    return format.flags.bits == 7


def _parities(word: Value) -> Value:
    """The parity of each eight flags of a flag word, as four bits."""
    for distance in (16, 8, 4):
        word ^= word >> distance
    return word & 15


def _joined(pieces: list[tuple[Value, int, int]]) -> Value:
    """A number from its pieces, the lowest first: each a word, a bit in it, and a width."""
    parts, low = [], 0
    for word, shift, width in pieces:
        parts.append(shifted(word, low - shift) & (1 << width) - 1 << low)
        low += width
    return sum(parts[1:], parts[0])


@cache
def _places(format: GridFormat) -> dict[tuple[Field, int], list[tuple[int, int, int]]]:
    """Where a panel has each number's pieces: the word, the bit there, and the width."""
    fields = [format.group_scales, *[format.flags] * (format.flags.bits == 1), format.indexes]
    places, end = {}, 0
    # A number that the file has once for several uses is kept once.
    by_source = {}
    for field in (*fields, format.scale):
        for index in range(field.count):
            if (source := field.locate(index)) not in by_source:
                word, shift = divmod(end, 32)
                width, end = min(field.bits, 32 - shift), end + field.bits
                rest = [(word + 1, 0, field.bits - width)] * (width < field.bits)
                by_source[source] = [(word, shift, width), *rest]
            places[field, index] = by_source[source]
    return places


@cache
def _codebook(format: GridFormat) -> NDArray[np.uint32]:
    """An entry is four bytes, with its first four ranks in their low halves and any more above."""
    ranks = ranks_of(format)
    entries = (ranks << 4 * np.arange(ranks.shape[1])[:, None]).sum(1).astype(np.uint8)
    return np.frombuffer(entries.tobytes(), np.uint32)
