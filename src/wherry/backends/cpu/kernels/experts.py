"""Sends tokens to their experts, and brings the results back.

An *assignment* is one expert for one token. Assignments are sorted by expert, so that each expert's
rows lie together and its weights are read once, and not at all if no token chose it.
"""

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.elementary import exp
from wherry.backends.cpu.kernels.rows import copy_row, row_stride
from wherry.backends.cpu.lang import F32, I32, I64, Kernel, Variable

# An assignment's record, in the tokens' order: its expert, its weight, and its row once sorted.
EXPERT, WEIGHT, ROW, ASSIGNMENT_BYTES = 0, 4, 8, 12
# After their number, a record for each expert in use: itself, its first row, its count of rows,
# and its first row among tiles, where each expert starts a new one.
GROUP_FIELDS = 4
GROUP_BYTES = 8 * GROUP_FIELDS


def route(isa: Isa, experts: int, used: int, normalizes: bool) -> Kernel:
    """An item is a token. Of equal scores, the lower expert wins."""
    k = Kernel("route")
    out, scores = k.pointers("out", "scores")
    left = k.stack(F32, experts)
    for token in k.items():
        row, assignments = (
            scores + token * row_stride(experts),
            out + token * used * ASSIGNMENT_BYTES,
        )
        copy_row(isa, k, left, row, experts)
        for rank in k.loop(0, used):
            best, peak = k.zero(I64), Variable(left.load(F32))
            for expert in k.loop(1, experts):
                with k.when(left.load(F32, expert * 4) > peak.value):
                    best.value, peak.value = expert, left.load(F32, expert * 4)
            assignments.store(best.value.to(I32), rank * ASSIGNMENT_BYTES + EXPERT)
            assignments.store(peak.value, rank * ASSIGNMENT_BYTES + WEIGHT)
            left.store(k.constant(F32, -3e38), best.value * 4)
        top, total = assignments.load(F32, WEIGHT), k.zero(F32)
        for index in k.loop(0, used if normalizes else experts):
            place = (
                assignments + index * ASSIGNMENT_BYTES + WEIGHT if normalizes else row + index * 4
            )
            total.value += exp(isa, place.load(F32) - top)
        for rank in k.loop(0, used):
            place = assignments + rank * ASSIGNMENT_BYTES + WEIGHT
            place.store(exp(isa, place.load(F32) - top) / total.value)
    return k


def sort_by_expert(isa: Isa, experts: int, used: int) -> Kernel:
    """The kernel's one item gives each sorted row its token in `out`, and its row among tiles."""
    k = Kernel("sort_by_expert")
    out, assignments, count, groups, tile_rows = k.pointers(
        "out", "assignments", "count", "groups", "tile_rows"
    )
    # For each expert: its count of rows and then its next row, and how far tiles lie ahead of that.
    rows, gaps = k.stack(I64, experts), k.stack(I64, experts)
    for expert in k.loop(0, experts):
        rows.store(k.index(0), expert * 8)
    for assignment in k.loop(0, count.load(I64)):
        own = rows + assignments.load(I32, assignment * ASSIGNMENT_BYTES + EXPERT).to(I64) * 8
        own.store(own.load(I64) + 1)
    in_use, row, tile_row = (k.zero(I64) for _ in range(3))
    for expert in k.loop(0, experts):
        size = rows.load(I64, expert * 8)
        with k.when(size > 0):
            record = k.vector([expert, row.value, size, tile_row.value])
            groups.store(record, in_use.value * GROUP_BYTES + 8)
            rows.store(row.value, expert * 8)
            gaps.store(tile_row.value - row.value, expert * 8)
            in_use.value += 1
            row.value += size
            tile_row.value += (size + (isa.common_tile - 1)) // isa.common_tile * isa.common_tile
    groups.store(in_use.value)
    for assignment in k.loop(0, count.load(I64)):
        at = assignments.load(I32, assignment * ASSIGNMENT_BYTES + EXPERT).to(I64) * 8
        place = rows.load(I64, at)
        rows.store(place + 1, at)
        assignments.store(place.to(I32), assignment * ASSIGNMENT_BYTES + ROW)
        out.store((assignment // used).to(I32), place * 4)
        tile_rows.store((place + gaps.load(I64, at)).to(I32), place * 4)
    return k


def moe_combine(isa: Isa, width: int, used: int) -> Kernel:
    """An item is a token. Its experts add up best first, whatever else is in the step."""
    k = Kernel("moe_combine")
    out, x, assignments = k.pointers("out", "x", "assignments")
    for token in k.items():
        for at, lanes in k.strips(width, 4 * isa.lanes):
            total = k.zero(F32[lanes])
            for rank in k.loop(0, used):
                assignment = assignments + (token * used + rank) * ASSIGNMENT_BYTES
                row = x + assignment.load(I32, ROW).to(I64) * row_stride(width)
                values, weight = row.load(F32[lanes], at * 4), assignment.load(F32, WEIGHT)
                total.value = isa.fma(values, weight, total.value)
            out.store(total.value, token * row_stride(width) + at * 4)
    return k
