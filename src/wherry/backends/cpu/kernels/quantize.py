"""Lays rows of activations out in tiles for a matmul, as signed bytes where its weights are."""

from wherry.backends.cpu.isa import Codes, Isa
from wherry.backends.cpu.kernels.elementary import to_bytes
from wherry.backends.cpu.kernels.rows import PIECE
from wherry.backends.cpu.lang import F32, I8, I32, I64, Kernel, Pointer, Value, Variable
from wherry.backends.cpu.panels import SCALE_AT, STRIP, Activations


def quantize(isa: Isa, layout: Activations) -> Kernel:
    """An item is a piece of a row. `places` may be null, or give each row's among the tiles."""
    k = Kernel("quantize")
    out, x, places = k.pointers("out", "x", "places")
    strips, stride, pieces = k.integers("strips", "stride", "pieces")
    length = pieces.equals(1).select(strips, PIECE // STRIP)
    for item in k.items():
        token, first = item // pieces, item % pieces * length
        row = Variable(token)
        with k.when(places.is_set()):
            row.value = places.load(I32, token * 4).to(I64)
        tile, member = row.value // layout.tile, row.value % layout.tile
        records = out + (tile * strips * layout.tile + member) * layout.size
        for strip in k.loop(first, (first + length).min(strips)):
            values = (x + token * stride).load(F32[STRIP], strip * STRIP * 4)
            record = records + strip * layout.tile * layout.size
            if layout.codes:
                _write_record(isa, layout, layout.codes, values, record)
            else:
                record.store(values)
    return k


def _write_record(
    isa: Isa, layout: Activations, codes: Codes, values: Value, record: Pointer
) -> None:
    whole, scale = to_bytes(values, isa.limits_pairs(codes))
    record.store(whole.to(I8))
    record.store(scale, SCALE_AT)
    for group in range(layout.groups):
        members = whole.shuffle(range(group * codes.size, (group + 1) * codes.size))
        if layout.has_first_sums:
            record.store(isa.first_sum(codes, members), layout.first_sum_at(group))
        if layout.has_offsets:
            record.store(members.sum().to(F32) * scale, layout.scaled_sum_at(group))
