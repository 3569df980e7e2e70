"""The matmul of float weights."""

from wherry.backends.cpu.kernels.blocks import E4M3_SHORTFALL, load_floats
from wherry.backends.cpu.kernels.matmul.job import Job, Tile, Totals, prefetch_ahead
from wherry.backends.cpu.lang import F32, Pointer, Value
from wherry.backends.cpu.panels import STRIP, VECTORS, FloatPanel

_UNROLLED = 4


def multiply_floats(job: Job, panel: FloatPanel) -> None:
    for start, size in job.each_tile(panel.activations.tile):
        tile = job.tile(start, size)
        for item in job.items():
            totals = job.zeros(size)
            for index in job.k.loop(0, job.blocks):
                block = job.weights + (item * job.blocks + index) * panel.block_bytes
                _add_block(job, panel, block, tile, index, totals)
            job.store(totals, item, start)


def _add_block(
    job: Job, panel: FloatPanel, block: Pointer, tile: Tile, index: Value, totals: Totals
) -> None:
    isa, k, format = job.isa, job.k, panel.format
    column_bytes = panel.rows * format.value_bytes
    sums = job.zeros(len(totals)) if format.scale else totals
    for strip in k.loop(0, job.block_strips):
        records = tile(index * job.block_strips + strip)
        for first in k.loop(0, STRIP, _UNROLLED):
            columns = block + (strip * STRIP + first) * column_bytes
            prefetch_ahead(job, len(totals), [columns], _UNROLLED * column_bytes)
            for column in range(_UNROLLED):
                place = columns + column * column_bytes
                weights = _vectors(load_floats(isa, format, place, panel.rows))
                for record, token_sums in zip(records, sums, strict=True):
                    x = (record + first * 4).load(F32, column * 4)
                    for vector, total in zip(weights, token_sums, strict=True):
                        total.value = isa.fma(vector, x, total.value)
    if format.scale:
        scales = block.load(F32[panel.rows], format.scale.byte * panel.rows) * E4M3_SHORTFALL
        for token_sums, token_totals in zip(sums, totals, strict=True):
            for scale, part, total in zip(_vectors(scales), token_sums, token_totals, strict=True):
                total.value = isa.fma(part.value, scale, total.value)


def _vectors(rows: Value) -> list[Value]:
    lanes = rows.type.lanes // VECTORS
    return [rows.shuffle(range(n * lanes, (n + 1) * lanes)) for n in range(VECTORS)]
