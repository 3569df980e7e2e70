"""The dispatches of attention ops, and the angles that RoPE needs for them."""

from collections.abc import Iterator

import numpy as np

from wherry.backends.batch import Batch
from wherry.backends.gpu.fusion import FusedAttention
from wherry.backends.wgpu.device import Buffer, Dispatch
from wherry.backends.wgpu.kernels.attention import (
    MOST_PARTS,
    AttentionTile,
    merge_parts,
    paged_attention,
    records_bytes,
)
from wherry.backends.wgpu.kernels.pages import Head, store_kv
from wherry.backends.wgpu.lower.context import (
    SPAN_TOKENS,
    Arguments,
    Dispatcher,
    LoweringContext,
    Shape,
)
from wherry.graph.ops import Attention, Blocks, RopeConfig, Rows
from wherry.protocol.step import Floats
from wherry.units import ceil_div

# A context is split until there are this many workgroups, which keep a large GPU busy.
_WORKGROUPS = 256
# The most that one dispatch does, since a system resets a GPU that is busy with one for seconds.
_MOST_MULTIPLY_ADDS = 1 << 35


class RopeTables:
    """The host works out the angles, since a GPU's sine is exact only near zero."""

    def __init__(self, context: LoweringContext) -> None:
        self._context = context
        self._buffers: dict[tuple[RopeConfig, Rows], Buffer] = {}

    def buffer(self, rope_config: RopeConfig, rows: Rows) -> Buffer:
        if (rope_config, rows) not in self._buffers:
            size = 8 * self._context.capacity.step_tokens * len(rope_config.frequencies)
            self._buffers[rope_config, rows] = self._context.device.empty(size)
        return self._buffers[rope_config, rows]

    def contents(self, batch: Batch) -> Iterator[tuple[Buffer, Floats]]:
        for (rope_config, rows), buffer in self._buffers.items():
            frequencies, scales = rope_config.by_axis, np.array(rope_config.scales, np.float32)
            lists = batch.long_rope, *batch.axes[: frequencies.shape[1]]
            is_long, *axes = np.array([batch.of_rows(own, rows) for own in lists], np.intp)
            angles = (np.array(axes, np.float32).T[..., None] * frequencies[is_long]).sum(1)
            own_scales = scales[axes[0] // rope_config.scale_span, None, None]
            yield buffer, np.stack([np.cos(angles), np.sin(angles)], -1) * own_scales


class AttentionLowering:
    def __init__(self, context: LoweringContext, rope_tables: RopeTables) -> None:
        self._context, self._rope_tables = context, rope_tables
        # By shape: the queries when they are turned, and the parts' records.
        self._scratch: dict[tuple[Head, int, int], tuple[Buffer, Buffer]] = {}

    def lower(self, fused: FusedAttention) -> Iterator[Dispatcher]:
        context, op, rows = self._context, fused.op, fused.out.rows
        head, heads, group = Head.of(op.cache), op.cache.heads, context.graph.group_of(op.cache)
        queries, records = self._scratch_for(op)
        shared = context.counting(rows) | {
            "offset": context.pages.offsets[op.cache] // head.quad_bytes,
            "heads": heads,
            "query_heads": heads * op.gqa_ratio,
            "gqa_ratio": op.gqa_ratio,
        }
        storing = shared | self._shaping(fused) | {"queries_out": queries, "scale": op.scale}
        storing |= {"pages": context.place(("pages", group)), "slots": context.place("slots")}

        def store(shape: Shape) -> Iterator[Dispatch]:
            kernel = store_kv(context.device.features, head, context.arena.segments)
            grid = shape.bucket.count(rows), heads * (op.gqa_ratio + 2 * bool(op.keys)), 1
            yield Dispatch(kernel, storing | context.arena.bindings, grid)

        yield store
        no_sinks = np.full(heads * op.gqa_ratio, -1e30, np.float32)
        attending = shared | context.tensors(out=fused.out) | {"queries": queries}
        attending |= {
            "records": records,
            "sinks": context.device.filled(op.sinks.floats() if op.sinks else no_sinks),
            "tables": context.place("tables"),
            "window": op.window,
            "ahead": op.ahead,
            "cap": op.cap,
            "sees_block": op.blocks is not Blocks.IGNORED,
            "is_alone": op.blocks is Blocks.ALONE,
        }
        yield lambda shape: (
            dispatch for kind in (0, 1) for dispatch in self._attend(op, attending, kind, shape)
        )

    def _attend(
        self, op: Attention, given: Arguments, kind: int, shape: Shape
    ) -> Iterator[Dispatch]:
        context, rows, heads = self._context, op.out.rows, op.cache.heads
        if not (spans := shape.bucket.spans[context.graph.attending_rows.index(rows)][kind]):
            return
        head, tile = Head.of(op.cache), self._tile(op, kind)
        runs, keys = _runs(op, tile, kind), min(shape.context, op.window + op.ahead + tile.keys)
        most = min(self._workgroups(head) // (spans * heads * runs), MOST_PARTS)
        # Two rounds take less time than merging them would.
        splits = max(1, min(most, keys // tile.keys)) if keys > 2 * tile.keys else 1
        arguments = given | context.arena.bindings
        arguments |= {
            "spans": context.place(("spans", rows, context.graph.group_of(op.cache), kind)),
            "span_rows": runs * tile.rows,
            "parts": splits,
        }
        kernel = paged_attention(head, tile, context.arena.segments)
        work = 2 * SPAN_TOKENS[kind] * keys * op.queries.width
        for first in range(0, spans, at_once := max(1, _MOST_MULTIPLY_ADDS // work)):
            grid = min(spans, first + at_once), heads * runs, splits
            yield Dispatch(kernel, arguments, grid, (first, 0, 0), work * (grid[0] - first))
        if splits > 1:
            grid = spans, heads, SPAN_TOKENS[kind] * op.gqa_ratio
            yield Dispatch(merge_parts(context.device.features, head), arguments, grid)

    def _shaping(self, op: FusedAttention) -> Arguments:
        context, device, arguments = self._context, self._context.device, Arguments()
        norms, has_norms = np.ones((3, op.op.cache.head_size), np.float32), 0
        for kind, name in enumerate(("queries", "keys", "values")):
            part = getattr(op, name) or op.queries
            arguments |= context.tensors(**{name: part.tensor}) | {f"{name}_column": part.column}
            arguments[f"{name}_epsilon"] = part.norm.epsilon if part.norm else 0
            if part.norm:
                norms[kind], has_norms = part.norm.weight.floats(), has_norms | 1 << kind
        for name, rope in (("query", op.queries.rope), ("key", (op.keys or op.queries).rope)):
            arguments[f"{name}_angles"] = (
                self._rope_tables.buffer(rope.rope_config, op.out.rows) if rope else device.unused
            )
        rope_config = op.queries.rope and op.queries.rope.rope_config
        return arguments | {
            "norms": device.filled(norms) if has_norms else device.unused,
            "has_norms": has_norms,
            "pairs": len(rope_config.frequencies) if rope_config else 0,
            "interleaved": bool(rope_config and rope_config.interleaved),
        }

    def _tile(self, op: Attention, kind: int) -> AttentionTile:
        room = self._context.device.limits.workgroup_bytes
        return AttentionTile.of(Head.of(op.cache), op.gqa_ratio, room, is_long=bool(kind))

    def _workgroups(self, head: Head) -> int:
        room = self._context.device.limits.binding_bytes
        return min(_WORKGROUPS, room // records_bytes(head))

    def _scratch_for(self, op: Attention) -> tuple[Buffer, Buffer]:
        context, head, heads = self._context, Head.of(op.cache), op.cache.heads
        if (key := (head, heads, op.gqa_ratio)) not in self._scratch:
            capacity, empty = context.capacity, context.device.empty
            self._scratch[key] = (
                empty(16 * capacity.step_tokens * heads * op.gqa_ratio * head.quads),
                empty(self._workgroups(head) * records_bytes(head)),
            )
        return self._scratch[key]


def _runs(op: Attention, tile: AttentionTile, kind: int) -> int:
    """The workgroups that share the rows of a span and a key head."""
    return ceil_div(SPAN_TOKENS[kind] * op.gqa_ratio, tile.rows)
