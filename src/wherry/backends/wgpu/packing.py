"""How a matrix lies on an adapter: the file's own bytes, in another order.

A row is cut into *slabs*, each the fewest blocks that fill whole words. A *panel* holds the first
word of 32 rows, then their second, and so on. So neighbouring lanes read neighbouring words, and
every lane finds a weight's bits at the same place, which is known when the kernel is written.
"""

from dataclasses import dataclass
from functools import cache, cached_property

from wherry.units import ceil_div, round_up
from wherry.weights.formats import BlockFormat, Format, Runnable

PANEL_ROWS = 32
# The most rows that a workgroup takes. Each expert of a matrix, and each shard, has a multiple.
TILE_ROWS = 64
# Every slab divides this, unless it is a single block. A tensor's rows are padded to it with zeros.
ROW_UNIT = 128
_FEWEST_COLUMNS = 32


@dataclass(frozen=True)
class Packing:
    format: Runnable

    @cached_property
    def blocks(self) -> int:
        format = self.format
        count = ceil_div(_FEWEST_COLUMNS, format.block)
        while count * format.block_bytes % 4 and count * format.block < ROW_UNIT:
            count *= 2
        return count

    @property
    def columns(self) -> int:
        return self.blocks * self.format.block

    @property
    def words(self) -> int:
        return ceil_div(self.blocks * self.format.block_bytes, 4)

    @cached_property
    def order(self) -> list[int]:
        """For each byte of a slab, the file's byte. Codes come first, so that four share a word."""
        format, size = self.format, self.format.block_bytes
        codes: list[int] = []
        if isinstance(format, BlockFormat):
            for first in range(0, format.block, 4):
                for quad in zip(*map(format.codes.locate, range(first, first + 4)), strict=True):
                    if len({bits.byte for bits in quad}) == 4:
                        codes += (bits.byte for bits in quad)
        first_bytes = (block * size + byte for block in range(self.blocks) for byte in codes)
        return list(dict.fromkeys((*first_bytes, *range(self.blocks * size))))

    @cached_property
    def places(self) -> dict[int, int]:
        """The inverse of `order`."""
        return {byte: place for place, byte in enumerate(self.order)}

    def slabs(self, columns: int) -> int:
        return ceil_div(columns, self.columns)

    def size(self, rows: int, columns: int) -> int:
        return round_up(rows, TILE_ROWS) * self.slabs(columns) * self.words * 4


@cache
def packing_for(format: Format) -> Packing:
    assert isinstance(format, Runnable)
    return Packing(format)
