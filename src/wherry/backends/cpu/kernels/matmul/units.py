"""Instructions that multiply small matrices of bytes: Intel's AMX, and ARM's i8mm.

Their integer sums are exact, and are scaled as any others are, so they change no bit of a result.
They take signed weights, and whole stored tiles, whose spare tokens' results are dropped.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from wherry.backends.cpu.kernels.matmul.job import Job
from wherry.backends.cpu.kernels.matmul.strips import Unpacked, add_dots
from wherry.backends.cpu.lang import F32, I8, I32, I64, U8, Index, Pointer, Value, Variable
from wherry.backends.cpu.panels import VECTORS, IntegerPanel


class MatrixUnit(ABC):
    def __init__(self, job: Job, panel: IntegerPanel, unpacked: Unpacked) -> None:
        self._job, self._k, self._panel, self._unpacked = job, job.k, panel, unpacked
        self._layout = panel.activations

    def begin(self) -> None:  # noqa: B027
        """Readies the unit for one call of the kernel."""

    def end(self) -> None:  # noqa: B027
        """Gives the unit up."""

    def arranged(self, quads: list[Value]) -> list[Value]:
        """A strip's quads as the unit reads them."""
        return quads

    @abstractmethod
    def multiply(self, item: Value, start: Value, first: Value, strips: Value) -> None:
        """Adds the unpacked strips, from strip `first` of a panel on, for the tile at `start`."""

    @contextmanager
    def _totals(
        self, item: Value, start: Value, first: Value, vector: Index
    ) -> Iterator[list[Variable]]:
        """One vector's totals for each token of the tile. They are stored at the end."""
        job, k, type = self._job, self._k, F32[self._panel.lanes]
        places = [
            job.output(item, (start + token).min(job.tokens - 1), vector)
            for token in range(self._layout.tile)
        ]
        totals = [k.zero(type) for _ in places]
        with k.when(first > 0):
            for total, place in zip(totals, places, strict=True):
                total.value = place.load(type)
        yield totals
        # Spare tokens share the last one's place, which it then overwrites.
        for total, place in reversed(list(zip(totals, places, strict=True))):
            place.store(total.value)


class Amx(MatrixUnit):
    """Tile registers 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights.

    A group's sums are stored two groups after they are begun, and scaled one later, so that the
    matrix unit and the vector units work at once.
    """

    _SUMS, _STORED_AFTER, _SCALED_AFTER = 4, 2, 3

    def begin(self) -> None:
        # Another library on this thread may have changed or released the configuration.
        size, tokens, width = self._panel.codes.size, self._layout.tile, self._panel.vector_bytes
        widths = [width] * 4 + [size] * 2 + [width] * 2
        heights = [tokens] * 6 + [size // 4] * 2
        config = struct.pack("<B15x8H16x8B8x", 1, *widths, *heights)
        self._instruction("ldtilecfg", self._k.table(config))
        self._sums = self._k.stack(U8, self._SUMS * tokens * width)

    def end(self) -> None:
        self._instruction("tilerelease")

    def multiply(self, item: Value, start: Value, first: Value, strips: Value) -> None:
        k, groups = self._k, self._layout.groups
        count, tile = strips * groups, self._job.tile(start, self._layout.tile)

        def each(turn: Value, number: int) -> Iterator[tuple[Value, int, int]]:
            """The strip, group and register of the sums with that number, if they exist."""
            with k.when((turn + number >= 0) & (turn + number < count)):
                yield turn // groups + number // groups, number % groups, number % self._SUMS

        for vector in k.loop(0, VECTORS):
            with self._totals(item, start, first, vector) as totals:
                for turn in k.loop(0, count + self._SCALED_AFTER, self._SUMS):
                    for number in range(self._SUMS):
                        for strip, group, sums in each(turn, number):
                            self._begin_sums(sums, tile(first + strip)[0], strip, vector, group)
                        for *_, sums in each(turn, number - self._STORED_AFTER):
                            width = k.index(self._panel.vector_bytes)
                            self._instruction("tilestored64", sums, self._stored(sums, 0), width)
                        for strip, group, sums in each(turn, number - self._SCALED_AFTER):
                            self._scale(sums, tile(first + strip), strip, vector, group, totals)

    def _begin_sums(
        self, sums: int, record: Pointer, strip: Value, vector: Value, group: int
    ) -> None:
        k, size = self._k, self._panel.codes.size
        activations, weights = 4 + sums % 2, 6 + sums % 2
        quads = self._unpacked.slot(strip, vector, group * size // 4)
        self._instruction("tilezero", sums)
        self._instruction(
            "tileloadd64", activations, record + group * size, k.index(self._layout.size)
        )
        self._instruction(
            "tileloadd64", weights, quads, k.index(VECTORS * self._panel.vector_bytes)
        )
        self._instruction("tdpbssd", sums, activations, weights)

    def _scale(
        self,
        sums: int,
        records: list[Pointer],
        strip: Value,
        vector: Value,
        group: int,
        totals: list[Variable],
    ) -> None:
        isa, factors = self._job.isa, self._unpacked.strip(strip).factors(vector, group)
        for token, (record, total) in enumerate(zip(records, totals, strict=True)):
            dots = self._stored(sums, token).load(I32[isa.lanes])
            add_dots(isa, self._panel, total, dots, factors, record, group)

    def _stored(self, sums: int, token: int) -> Pointer:
        return self._sums + (sums * self._layout.tile + token) * self._panel.vector_bytes

    def _instruction(self, name: str, *operands: int | Pointer | Value) -> None:
        """An integer among the operands names a tile register."""
        plain = (x.address if isinstance(x, Pointer) else x for x in operands)
        values = (self._k.constant(I8, x) if isinstance(x, int) else x for x in plain)
        self._k.call(f"llvm.x86.{name}", None, *values)


class I8mm(MatrixUnit):
    """SMMLA multiplies eight bytes of two tokens with eight bytes of two rows."""

    def arranged(self, quads: list[Value]) -> list[Value]:
        """Each two quads of four rows become eight bytes of rows 0 and 1, and of rows 2 and 3."""
        return [
            quads[n].view(I32).shuffle([row, row + 4, row + 1, row + 5], quads[n + 1].view(I32))
            for n in range(0, len(quads), 2)
            for row in (0, 2)
        ]

    def multiply(self, item: Value, start: Value, first: Value, strips: Value) -> None:
        tile = self._job.tile(start, self._layout.tile)
        with (
            self._totals(item, start, first, 0) as left,
            self._totals(item, start, first, 1) as right,
        ):
            for strip in self._k.loop(0, strips):
                records = tile(first + strip)
                for group in range(self._layout.groups):
                    for vector, totals in enumerate((left, right)):
                        factors = self._unpacked.strip(strip).factors(vector, group)
                        for token in range(0, len(totals), 2):
                            pair = slice(token, token + 2)
                            both = self._dots(records[pair], strip, vector, group)
                            for total, dots, record in zip(
                                totals[pair], both, records[pair], strict=True
                            ):
                                add_dots(
                                    self._job.isa, self._panel, total, dots, factors, record, group
                                )

    def _dots(self, records: list[Pointer], strip: Value, vector: int, group: int) -> list[Value]:
        """The sums of four rows, for each of two tokens."""
        k, octets = self._k, self._panel.codes.size // 8
        sums = [k.constant(I32[4], 0)] * 2
        for octet in range(group * octets, (group + 1) * octets):
            one, other = (record.load(I64[2], octet // 2 * 16) for record in records)
            x = one.shuffle([octet % 2, 2 + octet % 2], other).view(I8)
            rows = (self._unpacked.slot(strip, vector, 2 * octet + n).load(I8[16]) for n in (0, 1))
            sums = [
                k.call("llvm.aarch64.neon.smmla.v4i32.v16i8", I32[4], so_far, x, weights)
                for so_far, weights in zip(sums, rows, strict=True)
            ]
        return [sums[0].shuffle([n, n + 1, n + 4, n + 5], sums[1]) for n in (0, 2)]


UNITS: dict[str, type[MatrixUnit]] = {"amx": Amx, "i8mm": I8mm}
