"""Sends tokens to their experts, and brings the results back.

An *assignment* is one expert for one token. Assignments are sorted by expert, so that each expert's
rows lie together and its weights are read once, and not at all if no token chose it.
"""

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.elementary import exp, sigmoid
from wherry.backends.cpu.kernels.rows import row_stride
from wherry.backends.cpu.lang import F32, I32, I64, Kernel, Pointer, Value, Variable
from wherry.graph.ops import Routing

# An assignment's record, in the tokens' order: its expert, its weight, and its row once sorted.
EXPERT, WEIGHT, ROW, ASSIGNMENT_BYTES = 0, 4, 8, 12
# After their number, a record for each expert in use: itself, its first row, its count of rows,
# and its first row among tiles, where each expert starts a new one.
GROUP_FIELDS = 4
GROUP_BYTES = 8 * GROUP_FIELDS
_STRUCK = -3e38


def route(isa: Isa, routing: Routing) -> Kernel:
    """An item is a token. Of equal scores, the lower expert wins. `bias` may be null."""
    k, experts, used = Kernel("route"), routing.experts, routing.used
    out, scores, bias = k.pointers("out", "scores", "bias")
    left = k.stack(F32, experts)
    for token in k.items():
        row = scores + token * row_stride(experts)
        assignments = out + token * used * ASSIGNMENT_BYTES
        for at, lanes in k.strips(experts, isa.lanes):
            own = row.load(F32[lanes], at * 4)
            left.store(own := sigmoid(isa, own) if routing.is_sigmoid else own, at * 4)
            with k.when(bias.is_set()):
                left.store(own + bias.load(F32[lanes], at * 4), at * 4)
        if routing.groups > 1:
            _keep_best_groups(k, routing, left)
        for rank in k.loop(0, used):
            best = _take_best(k, left, experts)
            assignments.store(best.to(I32), rank * ASSIGNMENT_BYTES + EXPERT)
            assignments.store(row.load(F32, best * 4), rank * ASSIGNMENT_BYTES + WEIGHT)
        _weigh(isa, k, routing, row, assignments + WEIGHT)
    return k


def _take_best(k: Kernel, numbers: Pointer, count: int) -> Value:
    """Gives the place of the largest, which is then struck out."""
    best, peak = k.zero(I64), Variable(numbers.load(F32))
    for place in k.loop(1, count):
        with k.when(numbers.load(F32, place * 4) > peak.value):
            best.value, peak.value = place, numbers.load(F32, place * 4)
    numbers.store(k.constant(F32, _STRUCK), best.value * 4)
    return best.value


def _keep_best_groups(k: Kernel, routing: Routing, merits: Pointer) -> None:
    size, groups = routing.experts // routing.groups, k.stack(F32, routing.groups)
    for group in k.loop(0, routing.groups):
        first, second = (Variable(k.constant(F32, _STRUCK / 4)) for _ in range(2))
        for expert in k.loop(group * size, (group + 1) * size):
            own = merits.load(F32, expert * 4)
            first.value, second.value = first.value.max(own), second.value.max(first.value.min(own))
        groups.store(first.value + second.value if routing.is_sigmoid else first.value, group * 4)
    for _ in k.loop(0, routing.groups_used):
        _take_best(k, groups, routing.groups)
    for expert in k.loop(0, routing.experts):
        with k.when(groups.load(F32, expert // size * 4) > _STRUCK):
            merits.store(k.constant(F32, _STRUCK), expert * 4)


def _weigh(isa: Isa, k: Kernel, routing: Routing, scores: Pointer, chosen: Pointer) -> None:
    """Turns the chosen experts' scores into their weights."""
    top, total = chosen.load(F32), Variable(k.constant(F32, 1e-20))

    def weight(score: Value) -> Value:
        return sigmoid(isa, score) if routing.is_sigmoid else exp(isa, score - top)

    if routing.normalizes:
        for rank in k.loop(0, routing.used):
            total.value += weight(chosen.load(F32, rank * ASSIGNMENT_BYTES))
    elif routing.is_sigmoid:
        total.value += 1
    else:
        for expert in k.loop(0, routing.experts):
            total.value += weight(scores.load(F32, expert * 4))
    for rank in k.loop(0, routing.used):
        place = chosen + rank * ASSIGNMENT_BYTES
        place.store(weight(place.load(F32)) / total.value)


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
