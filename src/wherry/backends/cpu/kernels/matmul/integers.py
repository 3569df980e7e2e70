"""The matmul of integer weights, and the order in which it goes through them."""

from collections.abc import Iterator
from typing import NamedTuple

from wherry.backends.cpu.kernels.grids import PanelBlock
from wherry.backends.cpu.kernels.matmul.job import LINE, Job, Tile, prefetch, prefetch_ahead
from wherry.backends.cpu.kernels.matmul.strips import BlockProduct, PackedBlock, Unpacked
from wherry.backends.cpu.kernels.matmul.units import UNITS, MatrixUnit
from wherry.backends.cpu.lang import U8, U32, Index, Pointer, Value
from wherry.backends.cpu.panels import STRIP_QUADS, VECTORS, BlockPanel, GridPanel, IntegerPanel
from wherry.units import ceil_div

MAX_UNPACKED_BYTES = 32 << 10
_FETCHING_TILES = 2


class _Run(NamedTuple):
    """Some blocks of one panel, which have been unpacked."""

    item: Value
    first: Value
    blocks: Value
    # The packed weights that are unpacked next.
    coming: list[Pointer]


def multiply_integers(job: Job, panel: IntegerPanel) -> None:
    k, isa = job.k, job.isa
    unpacked = Unpacked(k, panel, MAX_UNPACKED_BYTES)
    is_left = k.constant(job.tokens.equals(0).type, 1)
    if isa.matrix_unit:
        is_left = job.tokens < job.tuned("unit_tokens")
        with k.when(is_left.equals(0)):
            _on_unit(job, panel, unpacked, UNITS[isa.matrix_unit](job, panel, unpacked))
    # A codebook's entries are too dear to look up again for a second tile, or to unroll for each.
    if isinstance(panel, BlockPanel):
        is_few = job.tokens <= job.tuned("packed_tiles") * isa.tile
        with k.when(is_left & is_few):
            _few_tiles(job, panel)
        is_left &= is_few.equals(0)
    with k.when(is_left):
        _many_tiles(job, panel, unpacked)


def _few_tiles(job: Job, panel: BlockPanel) -> None:
    """Memory is read in order, and a later tile finds the panel in cache."""
    # Only one token leaves the registers for a second panel.
    is_paired = job.tokens.equals(1) & job.tuned("pairs_panels").differs(0)
    pairs = is_paired.select((job.last - job.first) // 2, 0)
    for item in job.k.loop(job.first, job.first + pairs):
        _packed(job, panel, [item, item + pairs], 0, 1)
    for item in job.k.loop(job.first + 2 * pairs, job.last):
        for start, size in job.each_tile(job.isa.tile):
            _packed(job, panel, [item], start, size)


def _packed(job: Job, panel: BlockPanel, items: list[Value], start: Index, size: int) -> None:
    """Multiplies whole panels, side by side, with one tile."""
    share = ceil_div(panel.part_bytes, job.block_strips)
    tile, totals = job.tile(start, size), [job.zeros(size) for _ in items]
    for index in job.k.loop(0, job.blocks):
        parts = [_parts(job, panel, item, index) for item in items]
        products = [
            BlockProduct(
                job,
                panel,
                PackedBlock(job.isa, job.k, panel, own).block,
                _from_block(job, tile, index),
                sums,
            )
            for own, sums in zip(parts, totals, strict=True)
        ]
        for strip in _each_strip(job):
            prefetch_ahead(
                job, size, [part + strip * share for own in parts for part in own], share
            )
            for product in products:
                product.add(strip)
        for product in products:
            product.finish()
    for item, own_totals in zip(items, totals, strict=True):
        job.store(own_totals, item, start)


def _many_tiles(job: Job, panel: IntegerPanel, unpacked: Unpacked) -> None:
    # Prefetching is spread over some tiles, where there are sure to be several.
    fetching = _FETCHING_TILES if isinstance(panel, BlockPanel) else 1
    for run in _runs(job, panel, unpacked, None):
        for start, size in job.each_tile(job.isa.tile):
            tile, totals = job.tile(start, size), job.zeros(size)
            with job.k.when(run.first > 0):
                job.load(totals, run.item, start)
            for index in job.k.loop(0, run.blocks):
                own = _from_block(job, tile, run.first + index)
                product = BlockProduct(job, panel, unpacked.block(index), own, totals)
                turn = start // job.isa.tile * run.blocks + index
                _prefetch_coming(job, panel, run, turn, fetching)
                for strip in _each_strip(job):
                    product.add(strip)
                product.finish()
            job.store(totals, run.item, start)


def _on_unit(job: Job, panel: IntegerPanel, unpacked: Unpacked, unit: MatrixUnit) -> None:
    unit.begin()
    for run in _runs(job, panel, unpacked, unit):
        for start in job.k.loop(0, job.tokens, panel.activations.tile):
            for index in job.k.loop(0, run.blocks):
                _prefetch_coming(job, panel, run, start // panel.tile * run.blocks + index, 2)
            unit.multiply(
                run.item, start, run.first * job.block_strips, run.blocks * job.block_strips
            )
    unit.end()


def _runs(
    job: Job, panel: IntegerPanel, unpacked: Unpacked, unit: MatrixUnit | None
) -> Iterator[_Run]:
    """A run of columns is done for all of the panels, while its activations are in cache."""
    k, block_bytes = job.k, unpacked.strip_bytes * job.block_strips
    length = (job.tuned("unpacked_bytes").min(MAX_UNPACKED_BYTES) // block_bytes).max(1)
    for first in k.loop(0, job.blocks, length):
        blocks = (job.blocks - first).min(length)
        for item in job.items():
            for index in k.loop(0, blocks):
                parts = _parts(job, panel, item, first + index)
                _unpack(job, panel, parts, unpacked, index, unit)
            is_last = (item + 1).equals(job.last)
            coming = is_last.select(job.first, item + 1), is_last.select(first + length, first)
            yield _Run(item, first, blocks, _parts(job, panel, *coming))


def _unpack(
    job: Job,
    panel: IntegerPanel,
    parts: list[Pointer],
    unpacked: Unpacked,
    index: Value,
    unit: MatrixUnit | None,
) -> None:
    def keep(strip: Index, vector: Index, quads: list[Value], factors: list[Value]) -> None:
        if unit:
            quads = unit.arranged([quad.view(U8) - panel.codes.zero for quad in quads])
        unpacked.keep(index * job.block_strips + strip, vector, [*quads, *factors])

    if isinstance(panel, BlockPanel):
        block, groups = PackedBlock(job.isa, job.k, panel, parts).block, panel.activations.groups
        for vector in range(VECTORS * panel.has_integer_scales):
            unpacked.keep_scale(index, vector, block.scale(vector))
        for at in _each_strip(job):
            strip = block.strip(at)
            for vector in range(VECTORS):
                quads = [strip.quad(vector, n) for n in range(STRIP_QUADS)]
                keep(
                    at, vector, quads, [x for n in range(groups) for x in strip.factors(vector, n)]
                )
        return
    assert isinstance(panel, GridPanel)
    for number in job.k.loop(0, VECTORS):
        part = Pointer(number.equals(0).select(parts[0].address, parts[1].address))
        grid = PanelBlock(panel.format, part, panel.lanes)
        for n, (ranks, scales) in enumerate(grid.strips(job.isa)):
            quads = [job.isa.look_up(panel.levels, quad.view(U8)).view(U32) for quad in ranks]
            keep(n, number, quads, scales)


def _prefetch_coming(job: Job, panel: IntegerPanel, run: _Run, turn: Value, tiles: int) -> None:
    """Fetches a part of the next run's weights, which takes `tiles` turns for each block."""
    size = LINE * ceil_div(panel.part_bytes, tiles * LINE)
    with job.k.when(turn * size < run.blocks * panel.part_bytes):
        for part in run.coming:
            prefetch(part + turn * size, size, near=False)


def _from_block(job: Job, tile: Tile, block: Value) -> Tile:
    return lambda strip: tile(block * job.block_strips + strip)


def _each_strip(job: Job) -> Iterator[Index]:
    yield from job.k.loop(0, job.block_strips) if job.block_strips > 1 else [0]


def _parts(job: Job, panel: IntegerPanel, item: Value, index: Value) -> list[Pointer]:
    return [panel.part(job.weights, job.panels, job.blocks, n, item, index) for n in range(VECTORS)]
