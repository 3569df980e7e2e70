"""Where a matmul finds its operands, and where it leaves its results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.lang import F32, I64, Index, Kernel, Pointer, Value, Variable
from wherry.backends.cpu.panels import STRIP, VECTORS, Panel

LINE = 64
NEVER = 1 << 30
# By token, and then by vector of rows.
Totals = list[list[Variable]]
# Gives some tokens' records for a strip.
Tile = Callable[[Index], list[Pointer]]


class Tuning(NamedTuple):
    """Choices that change no result. Kernels read them from memory, so none needs compiling."""

    # 1 if a lone token is multiplied with two panels at a time, which doubles the streams of reads.
    pairs_panels: int = 0
    # How many bytes ahead weights are prefetched for one or two tokens, or 0 for not at all.
    prefetch_bytes: int = 2048
    # For up to this many tiles of tokens, weights are unpacked in registers as they are used.
    packed_tiles: int = 2
    # For more, this many bytes are unpacked at a time, to stay in the L1 cache.
    unpacked_bytes: int = 12 << 10
    # The fewest tokens that go to the processor's matrix unit.
    unit_tokens: int = NEVER


@dataclass(frozen=True)
class Job:
    """Panels `first` to `last` of one matrix. `bias` and `residual` may be null."""

    isa: Isa
    k: Kernel
    panel: Panel
    out: Pointer
    weights: Pointer
    tiles: Pointer
    tokens: Value
    bias: Pointer
    residual: Pointer
    scale: Value
    first: Value
    last: Value
    # The matrix's blocks in a panel and its panels, and the bytes between rows of `out`.
    blocks: Value
    panels: Value
    stride: Value
    tuning: Pointer
    # The matrices whose strips lie side by side in each tile.
    heads: int = 1

    @property
    def block_strips(self) -> int:
        return self.panel.columns // STRIP

    def tuned(self, name: str) -> Value:
        return self.tuning.load(I64, 8 * Tuning._fields.index(name))

    def items(self) -> Iterator[Value]:
        return self.k.loop(self.first, self.last)

    def each_tile(self, tile: int) -> Iterator[tuple[Value, int]]:
        """Yields each tile's first token, and its size in a branch of its own."""
        # A short tile is slow, so the last whole one takes it in where there are registers.
        widest = self.isa.widest_tile
        for start in self.k.loop(0, (self.tokens - (widest - tile)).max(self.tokens.min(1)), tile):
            left = self.tokens - start
            yield from (
                (start, n) for n in self.k.cases((left <= widest).select(left, tile), widest)
            )

    def tile(self, start: Index, size: int) -> Tile:
        """`size` tokens from `start` on. They lie in one stored tile, or begin one."""
        layout, token = self.panel.activations, self.k.index(start)
        member, strips = token % layout.tile, self.blocks * (self.block_strips * self.heads)
        first = self.tiles + (strips * (token - member) + member) * layout.size

        def records(strip: Index) -> list[Pointer]:
            starts = (first + strips * (n * layout.size) for n in range(0, size, layout.tile))
            # LLVM would otherwise give each record a counter, and spill them.
            own = [(at + strip * (layout.tile * layout.size)).opaque() for at in starts]
            return [own[n // layout.tile] + n % layout.tile * layout.size for n in range(size)]

        return records

    def zeros(self, size: int) -> Totals:
        return [[self.k.zero(F32[self.isa.lanes]) for _ in range(VECTORS)] for _ in range(size)]

    def output(self, item: Value, token: Index, vector: Index = 0) -> Pointer:
        return self.out + self._place(item, token) + vector * (4 * self.isa.lanes)

    def load(self, totals: Totals, item: Value, start: Index) -> None:
        for token, own in enumerate(totals):
            for vector, total in enumerate(own):
                total.value = self.output(item, start + token, vector).load(total.value.type)

    def store(self, totals: Totals, item: Value, start: Index) -> None:
        for token, own in enumerate(totals):
            for vector, total in enumerate(own):
                self.output(item, start + token, vector).store(total.value)

    def finish(self) -> None:
        """Scales the sums, and adds the bias and the residual."""
        k, type = self.k, F32[self.panel.rows]
        is_plain = self.scale.equals(1) & (self.bias.is_set() | self.residual.is_set()).equals(0)
        for token in k.loop(0, is_plain.select(k.index(0), self.tokens)):
            for item in self.items():
                place = self._place(item, token)
                total = Variable(self.out.load(type, place) * self.scale)
                for rows, at in ((self.bias, item * type.size), (self.residual, place)):
                    with k.when(rows.is_set()):
                        total.value += rows.load(type, at)
                self.out.store(total.value, place)

    def _place(self, item: Value, token: Index) -> Value:
        return self.stride * token + item * self.panel.rows * 4


def prefetch(start: Pointer, size: int, near: bool = True) -> None:
    for line in range(0, size, LINE):
        start.prefetch(line, near=near)


def prefetch_ahead(job: Job, tokens: int, places: list[Pointer], size: int) -> None:
    """Prefetches for a tile that reads its weights from memory, `size` bytes in each stream."""
    ahead = job.tuned("prefetch_bytes") if tokens <= 2 else job.k.index(Tuning().prefetch_bytes)
    with job.k.when(ahead > 0):
        for place in places:
            prefetch(place + ahead, size)
