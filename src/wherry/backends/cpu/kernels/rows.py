"""Kernels that work on one row at a time. An item is a row, or a piece of one."""

from collections.abc import Callable

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels import elementary
from wherry.backends.cpu.kernels.elementary import cos_and_sin, sqrt
from wherry.backends.cpu.lang import F32, I32, I64, Index, Kernel, Pointer, Value
from wherry.graph.ops import SILU_CAP
from wherry.units import ceil_div, round_up

# The widest panel. A matmul writes whole panels, so rows are padded to a multiple of it.
PADDING = 32
# The columns in a piece. Several threads can then share a lone token's wide row.
PIECE = 1024


def row_stride(width: int) -> int:
    """The bytes between rows.

    An extra cache line keeps neighbours out of each other's cache sets.
    """
    return 4 * round_up(width, PADDING) + 64


def copy_row(isa: Isa, k: Kernel, target: Pointer, source: Pointer, width: int) -> None:
    for at, lanes in k.strips(width, isa.lanes):
        target.store(source.load(F32[lanes], at * 4), at * 4)


def select_rows(isa: Isa, width: int) -> Kernel:
    k = Kernel("select_rows")
    out, x, rows = k.pointers("out", "x", "rows")
    for item in k.items():
        source = x + rows.load(I32, item * 4).to(I64) * row_stride(width)
        copy_row(isa, k, out + item * row_stride(width), source, width)
    return k


def add(isa: Isa, width: int) -> Kernel:
    k = Kernel("add")
    out, left, right = k.pointers("out", "left", "right")
    for row in k.items():
        for at, lanes in k.strips(width, isa.lanes):
            place = row * row_stride(width) + at * 4
            out.store(left.load(F32[lanes], place) + right.load(F32[lanes], place), place)
    return k


def clamp(isa: Isa, width: int) -> Kernel:
    k = Kernel("clamp")
    (out, x), low, high = k.pointers("out", "x"), k.real("low"), k.real("high")
    for row in k.items():
        for at, lanes in k.strips(width, isa.lanes):
            place = row * row_stride(width) + at * 4
            out.store(x.load(F32[lanes], place).max(low).min(high), place)
    return k


def slice_columns(isa: Isa, width: int, whole_width: int) -> Kernel:
    k = Kernel("slice_columns")
    out, x = k.pointers("out", "x")
    (start,) = k.integers("start")
    for row in k.items():
        source = x + row * row_stride(whole_width) + start * 4
        copy_row(isa, k, out + row * row_stride(width), source, width)
    return k


def join_heads(isa: Isa, heads: int, left_size: int, right_size: int) -> Kernel:
    k = Kernel("join_heads")
    (out, left, right), size = k.pointers("out", "left", "right"), left_size + right_size
    for row in k.items():
        for head in k.loop(0, heads):
            target = out + row * row_stride(heads * size) + head * size * 4
            for side, own, start in (left, left_size, 0), (right, right_size, left_size):
                source = side + row * row_stride(heads * own) + head * own * 4
                copy_row(isa, k, target + start * 4, source, own)
    return k


def activation(isa: Isa, width: int, kind: str, is_gated: bool, is_one_column: bool) -> Kernel:
    """An item is a piece."""
    k = Kernel(kind)
    out, x, times = k.pointers("out", "x", "times")
    before, after = k.real("before"), k.real("after")

    def activate(row: Value, at: Index, lanes: int) -> None:
        place = row * row_stride(width) + at * 4
        if is_one_column:
            value = x.load(F32, row * row_stride(1)).splat(lanes) * before
        else:
            value = x.load(F32[lanes], place) * before
        value = value if kind == "identity" else getattr(elementary, kind)(isa, value)
        if is_gated:
            other = times.load(F32[lanes], place)
            value *= other.min(SILU_CAP).max(-SILU_CAP) + 1 if kind == "capped_silu" else other
        out.store(value * after, place)

    # Several vectors at once, since each step of an exponential waits for the last.
    wide = 4 * isa.lanes
    pieces, rest = ceil_div(width, PIECE), width % wide
    for item in k.items():
        row, first = item // pieces, item % pieces * PIECE
        for at in k.loop(first, (first + PIECE).min(width - rest), wide):
            activate(row, at, wide)
        if rest:
            with k.when(first + PIECE >= width):
                activate(row, width - rest, rest)
    return k


def norm(isa: Isa, width: int, span: int, is_centred: bool, repeats_weight: bool) -> Kernel:
    """Each `span` values of a row are normalized by themselves. Layer norm is the centred kind."""
    k = Kernel("norm")
    out, x, weight, bias = k.pointers("out", "x", "weight", "bias")
    epsilon = k.real("epsilon")
    for row in k.items():
        for start in k.loop(0, width, span):
            place = row * row_stride(width) + start * 4
            source, target = x + place, out + place
            own = weight if repeats_weight else weight + start * 4
            if is_centred:
                mean = _total(isa, k, source, span, Value.__add__) / span
                for at, lanes in k.strips(span, isa.lanes):
                    target.store(source.load(F32[lanes], at * 4) - mean, at * 4)
                source = target
            squares = _total(isa, k, source, span, lambda total, x: isa.fma(x, x, total))
            factor = epsilon.like(1) / sqrt(squares / span + epsilon)
            for at, lanes in k.strips(span, isa.lanes):
                scaled = source.load(F32[lanes], at * 4) * factor * own.load(F32[lanes], at * 4)
                target.store(
                    scaled + bias.load(F32[lanes], at * 4) if is_centred else scaled, at * 4
                )
    return k


def _total(
    isa: Isa, k: Kernel, source: Pointer, count: int, add: Callable[[Value, Value], Value]
) -> Value:
    wide = 4 * isa.lanes
    totals = {lanes: k.zero(F32[lanes]) for lanes in (wide, count % wide) if lanes}
    for at, lanes in k.strips(count, wide):
        totals[lanes].value = add(totals[lanes].value, source.load(F32[lanes], at * 4))
    first, *rest = (total.value.sum() for total in totals.values())
    return sum(rest, first)


def rope_table(isa: Isa, pairs: int, axes: int) -> Kernel:
    """Each token gets a row with the cosines of its pairs and then their sines."""
    k = Kernel("rope_table")
    out, positions, long_rope = k.pointers("out", "positions", "long_rope")
    frequencies, scales = k.pointers("frequencies", "scales")
    scale_span, axis_bytes = k.integers("scale_span", "axis_bytes")
    for token in k.items():
        position, row = positions.load(I32, token * 4), out + token * row_stride(2 * pairs)
        own = frequencies + long_rope.load(I32, token * 4).to(I64) * (axes * pairs * 4)
        scale = scales.load(F32, position.to(I64) // scale_span * 4)
        for at, lanes in k.strips(pairs, isa.lanes):
            first, *others = (
                own.load(F32[lanes], (at + axis * pairs) * 4)
                * positions.load(I32, token * 4 + axis_bytes * axis).to(F32)
                for axis in range(axes)
            )
            cos, sin = cos_and_sin(isa, sum(others, first))
            row.store(cos * scale, at * 4)
            row.store(sin * scale, (at + pairs) * 4)
    return k


def rope(isa: Isa, width: int, head_size: int, pairs: int, interleaved: bool) -> Kernel:
    k = Kernel("rope")
    out, x, table = k.pointers("out", "x", "table")
    for token in k.items():
        turns = table + token * row_stride(2 * pairs)
        for start in k.loop(0, width, head_size):
            place = token * row_stride(width) + start * 4
            source, target = x + place, out + place
            for at, lanes in k.strips(pairs, isa.lanes):
                cos, sin = (turns.load(F32[lanes], (at + half) * 4) for half in (0, pairs))
                if interleaved:
                    both = source.load(F32[2 * lanes], at * 8)
                    a, b = (both.shuffle(range(odd, 2 * lanes, 2)) for odd in (0, 1))
                else:
                    a, b = (source.load(F32[lanes], (at + half) * 4) for half in (0, pairs))
                a, b = a * cos - b * sin, a * sin + b * cos
                if interleaved:
                    woven = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
                    target.store(a.shuffle(woven, b), at * 8)
                else:
                    target.store(a, at * 4)
                    target.store(b, (at + pairs) * 4)
            copy_row(isa, k, target + pairs * 8, source + pairs * 8, head_size - 2 * pairs)
    return k
