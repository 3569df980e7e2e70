"""The two thin matmuls of LoRA, for rows that may each have another adapter.

The grids are spans, by the parts of a matmul, by pieces of its inputs or of its outputs.
"""

import triton
import triton.language as tl

from wherry.backends import adapters
from wherry.backends.cuda.kernels.values import get, put
from wherry.backends.gpu import adapters as block

# The tensor cores take no fewer rows, and no fewer ranks.
SPAN_ROWS, _RANKS = tl.constexpr(16), tl.constexpr(16)
OUTPUTS, _INPUTS = tl.constexpr(128), tl.constexpr(128)
_SPAN_FIELDS, _PART_FIELDS = map(tl.constexpr, (block.ADAPTER_SPAN_FIELDS, block.PART_FIELDS))
_PARTS, _SPLITS = tl.constexpr(block.MOST_PARTS), tl.constexpr(block.SPLITS)
_PANEL = tl.constexpr(adapters.PANEL_OUTPUTS)


@triton.jit
def _own(
    held: tl.tensor, spans: tl.tensor, parts: tl.tensor, MATRIX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows as a column, which of them there are, its matrix and its rank."""
    span, own = spans + tl.program_id(0) * _SPAN_FIELDS, tl.arange(0, SPAN_ROWS)[:, None]
    adapter = held + tl.load(span + 2)
    record = adapter + tl.load(parts + tl.program_id(1) * _PART_FIELDS)
    fields = record.to(tl.pointer_type(tl.int32))
    matrix = (adapter + tl.load(fields + 2 * MATRIX)).to(tl.pointer_type(tl.float16))
    return tl.load(span) + own, own < tl.load(span + 1), matrix, tl.load(fields + 4)


@triton.jit(do_not_specialize=["width", "most_rank"])
def lora_down(
    inner: tl.tensor,
    x: tl.tuple,
    held: tl.tensor,
    spans: tl.tensor,
    parts: tl.tensor,
    width: tl.tensor,
    most_rank: tl.tensor,
) -> None:
    token, is_token, matrix, rank = _own(held, spans, parts, 0)
    out = inner + ((token * _PARTS + tl.program_id(1)) * _SPLITS + tl.program_id(2)) * most_rank
    for first in range(0, rank, _RANKS):
        r, sums = first + tl.arange(0, _RANKS), tl.zeros((SPAN_ROWS, _RANKS), tl.float32)
        for start in range(tl.program_id(2) * _INPUTS, width, _SPLITS * _INPUTS):
            at = start + tl.arange(0, _INPUTS)
            is_weight = (at[:, None] < width) & (r < rank)
            weights = tl.load(matrix + r * width + at[:, None], is_weight, other=0.0)
            sums = tl.dot(get(x, token, at, is_token & (at < width)), weights.to(tl.float32), sums)
        tl.store(out + r, sums, is_token & (r < rank))


@triton.jit(do_not_specialize=["most_rank", "has_residual"])
def lora_up(
    out: tl.tuple,
    inner: tl.tensor,
    residual: tl.tuple,
    held: tl.tensor,
    spans: tl.tensor,
    parts: tl.tensor,
    most_rank: tl.tensor,
    has_residual: tl.tensor,
) -> None:
    token, is_token, matrix, rank = _own(held, spans, parts, 1)
    part = parts + tl.program_id(1) * _PART_FIELDS
    at, width = tl.program_id(2) * OUTPUTS + tl.arange(0, OUTPUTS), tl.load(part + 3)
    source = inner + (token * _PARTS + tl.program_id(1)) * _SPLITS * most_rank
    mask = is_token & (at < width)
    sums = get(residual, token, at, mask & (has_residual != 0))
    for first in range(0, rank, _RANKS):
        r, factors = first + tl.arange(0, _RANKS), tl.zeros((SPAN_ROWS, _RANKS), tl.float32)
        for split in tl.static_range(_SPLITS):
            factors += tl.load(source + split * most_rank + r, is_token & (r < rank), other=0.0)
        places = matrix + (at // _PANEL * rank + r[:, None]) * _PANEL + at % _PANEL
        weights = tl.load(places, (r[:, None] < rank) & (at < width), other=0.0)
        sums = tl.dot(factors, weights.to(tl.float32), sums)
    put(out, token, tl.load(part + 1) + at * tl.load(part + 2), sums, mask)
