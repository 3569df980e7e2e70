"""Lays rows of activations out in tiles for a product, as signed bytes where its weights are."""

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.elementary import nearest_integer
from wherry.backends.cpu.kernels.rows import copy_row
from wherry.backends.cpu.lang import F32, I8, I16, I32, Kernel, Pointer, Value
from wherry.backends.cpu.panels import STRIP, Activations


def quantize(isa: Isa, layout: Activations) -> Kernel:
    """An item is a token."""
    k = Kernel("quantize")
    out, x = k.pointers("out", "x")
    blocks, stride = k.integers("blocks", "stride")
    for token in k.items():
        records = out + (token // isa.tile * blocks * isa.tile + token % isa.tile) * layout.size
        for block in k.loop(0, blocks):
            source = x + token * stride + block * layout.columns * 4
            record = records + block * isa.tile * layout.size
            if layout.quantized:
                _quantize_block(isa, k, layout, source, record)
            else:
                copy_row(isa, k, record, source, layout.columns)
    return k


def _quantize_block(
    isa: Isa, k: Kernel, layout: Activations, source: Pointer, record: Pointer
) -> None:
    # Compared as integers, a NaN is the largest of all, so it reaches the scale and the result.
    peak = k.constant(I32[isa.lanes], 0)
    for at in range(0, layout.columns, isa.lanes):
        peak = peak.max(source.load(I32[isa.lanes], at * 4) & 0x7FFFFFFF)
    largest = peak.fold(Value.max).view(F32)
    scale = largest / 127
    inverse = (largest > 1e-30).pick(largest.like(127) / largest, 0)
    record.store(scale, layout.scale_at)
    for strip in k.loop(0, layout.columns // STRIP):
        codes = nearest_integer(source.load(F32[STRIP], strip * STRIP * 4) * inverse)
        record.store(codes.to(I8), strip * STRIP)
        if layout.columns == STRIP:
            total = codes.sum()
            record.store(total.to(F32) * scale, layout.sums_at(STRIP))
            record.store(total * -layout.zero, layout.zero_sum_at)
        else:
            low, high = (codes.shuffle(range(at, at + 16)).sum().to(I16) for at in (0, 16))
            record.store(k.vector([low, high]), layout.sums_at(16) + strip * 4)
            record.store(low + high, layout.sums_at(STRIP) + strip * 2)
