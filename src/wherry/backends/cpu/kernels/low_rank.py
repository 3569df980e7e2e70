"""The two thin matmuls of LoRA, for rows that may each have another adapter.

A span is a few neighbouring rows with one adapter. A row's sums have the same order in any span.
"""

from wherry.backends.adapters import PANEL_OUTPUTS, RANK_UNIT
from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.rows import PIECE, row_stride
from wherry.backends.cpu.lang import F32, I64, U16, Kernel, Pointer, Value
from wherry.graph.adapters import MAX_RANK
from wherry.units import ceil_div, round_up

# A span has its first row, its count of rows and its adapter's address, in 8 bytes each.
SPAN_ROWS, SPAN_BYTES = 4, 24
INNER_STRIDE = row_stride(MAX_RANK)


def _span(
    spans: Pointer, item: Value, record: Value, matrix: int
) -> tuple[Value, Value, Pointer, Value]:
    span = spans + item * SPAN_BYTES
    adapter = span.follow(16)
    weights = adapter + adapter.load(I64, record + 8 * matrix)
    return span.load(I64), span.load(I64, 8), weights, adapter.load(I64, record + 16)


def lora_down(isa: Isa, width: int) -> Kernel:
    """An item is a span. The matrix has a row of halves for each rank."""
    k = Kernel("lora_down")
    (out, x, spans), (record,) = k.pointers("out", "x", "spans"), k.integers("record")
    for item in k.items():
        first, count, weights, rank = _span(spans, item, record, 0)
        source, target = x + first * row_stride(width), out + first * INNER_STRIDE
        for rows in k.cases(count, SPAN_ROWS):
            together = RANK_UNIT if rows < 3 else 2
            for r in k.loop(0, rank, together):
                sums = {
                    (n, j): k.zero(F32[isa.lanes]) for n in range(rows) for j in range(together)
                }
                own, rests = weights + r * (2 * width), {}
                for at, lanes in k.strips(width, isa.lanes):
                    own.prefetch(at * 2 * together + 2 * width * together, near=False)
                    halves = (own.load(U16[lanes], at * 2 + 2 * width * j) for j in range(together))
                    floats = list(map(isa.from_half, halves))
                    xs = [
                        source.load(F32[lanes], at * 4 + n * row_stride(width)) for n in range(rows)
                    ]
                    for (n, j), total in sums.items():
                        if lanes == isa.lanes:
                            total.value = isa.fma(xs[n], floats[j], total.value)
                        else:
                            rests[n, j] = (xs[n] * floats[j]).sum()
                for (n, j), total in sums.items():
                    whole = total.value.sum() + rests.get((n, j), 0)
                    target.store(whole, (r + j) * 4 + n * INNER_STRIDE)
    return k


def lora_up(isa: Isa, width: int) -> Kernel:
    """An item is a piece of a span, to which it adds. The matrix is in panels, rank by rank."""
    k = Kernel("lora_up")
    (out, inner, spans), (record,) = k.pointers("out", "inner", "spans"), k.integers("record")
    pieces, lanes = ceil_div(width, PIECE), isa.lanes
    for item in k.items():
        first, count, weights, rank = _span(spans, item // pieces, record, 1)
        start, source = item % pieces * PIECE, inner + first * INNER_STRIDE
        stop = (rank > 0).select((start + PIECE).min(round_up(width, PANEL_OUTPUTS)), 0)
        for rows in k.cases(count, SPAN_ROWS):
            vectors = min(PANEL_OUTPUTS // lanes, 4 if rows < 3 else 2)
            for at in k.loop(start, stop, vectors * lanes):
                panel = (
                    weights + (at // PANEL_OUTPUTS * PANEL_OUTPUTS * rank + at % PANEL_OUTPUTS) * 2
                )
                sums = {(n, j): k.zero(F32[lanes]) for n in range(rows) for j in range(vectors)}
                for r in k.loop(0, rank):
                    own = panel + r * (2 * PANEL_OUTPUTS)
                    own.prefetch(2048, near=False)
                    floats = [
                        isa.from_half(own.load(U16[lanes], 2 * lanes * j)) for j in range(vectors)
                    ]
                    factors = [source.load(F32, r * 4 + n * INNER_STRIDE) for n in range(rows)]
                    for (n, j), total in sums.items():
                        total.value = isa.fma(floats[j], factors[n], total.value)
                for (n, j), total in sums.items():
                    place = out + (first + n) * row_stride(width) + (at + j * lanes) * 4
                    place.store(place.load(F32[lanes]) + total.value)
    return k
