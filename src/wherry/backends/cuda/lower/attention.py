"""The launches of attention ops."""

from collections.abc import Iterator
from functools import partial

import torch

from wherry.backends.cuda import tiles
from wherry.backends.cuda.buffers import Buffer
from wherry.backends.cuda.device import Launch
from wherry.backends.cuda.heads import Heads
from wherry.backends.cuda.kernels.attention import merge_splits, paged_attention
from wherry.backends.cuda.kernels.pages import store_kv
from wherry.backends.cuda.kernels.rows import rope_table
from wherry.backends.cuda.kernels.values import HIDDEN
from wherry.backends.cuda.lower.context import Arguments, Launcher, LoweringContext
from wherry.backends.cuda.weights import Uploader
from wherry.backends.devices import DeviceInfo
from wherry.backends.gpu.fusion import FusedAttention
from wherry.backends.gpu.inputs import BatchBucket
from wherry.graph.ops import Blocks, RopeConfig, Rows
from wherry.units import ceil_div, power_of_two


class AttentionLowering:
    def __init__(self, context: LoweringContext, uploader: Uploader) -> None:
        self._context, self._uploader = context, uploader
        self._rope_tables: dict[tuple[RopeConfig, Rows], Buffer] = {}
        # The queries when they are turned, and the parts of split spans.
        self._scratch: dict[Heads, tuple[torch.Tensor, tuple[torch.Tensor, ...]]] = {}

    def lower(self, op: FusedAttention) -> Iterator[Launcher]:
        context, heads, cache, rows = self._context, Heads.of(op.op), op.op.cache, op.out.rows
        for part in filter(None, (op.queries, op.keys)):
            if part.rope and (part.rope.rope_config, rows) not in self._rope_tables:
                yield self._rope_table(part.rope.rope_config, rows)
        queries, partials = self._scratch_for(heads)
        group, own = context.graph.group_of(cache), context.pages_of(cache)
        paging = {"cache": (own, own.view(torch.float16)), "H": heads}
        storing = (
            paging
            | self._shaping(op, partials[0])
            | {
                "queries_out": queries,
                "pages": context.inputs["pages", group],
                "slots": context.inputs["slots"],
                "count": context.inputs[rows],
            }
        )
        yield partial(_store_kv, context.gpu, heads, rows, bool(op.keys), storing)
        sinks = context.empty(heads.count * heads.gqa_ratio).fill_(HIDDEN.value)
        merging = {"out": context.buffers.written(op.out), "partials": partials, "H": heads}
        attention_arguments = (
            merging
            | paging
            | {
                "queries": queries,
                "sinks": self._uploader.vector(op.op.sinks) if op.op.sinks else sinks,
                "tables": context.inputs["tables"],
                "window": op.op.window,
                "ahead": op.op.ahead,
                "sees_block": int(op.op.blocks is not Blocks.IGNORED),
                "is_alone": int(op.op.blocks is Blocks.ALONE),
                "scale": float(op.op.scale),
                "CAP": op.op.cap,
            }
        )
        spans = [context.inputs["spans", rows, group, kind] for kind in (0, 1)]
        yield partial(
            _paged_attention,
            context.gpu,
            heads,
            context.graph.attending_rows.index(rows),
            spans,
            attention_arguments,
            merging,
        )

    def _shaping(self, op: FusedAttention, unused: torch.Tensor) -> Arguments:
        context, rotated = self._context, (op.queries, op.keys or op.queries)
        rope_config = op.queries.rope and op.queries.rope.rope_config
        sources = {name: getattr(op, name) or op.queries for name in ("queries", "keys", "values")}
        return {name: context.buffers.f32(p.tensor, p.column) for name, p in sources.items()} | {
            "weights": tuple(
                self._uploader.vector(p.norm.weight) if p.norm else unused for p in rotated
            ),
            "epsilons": tuple(float(p.norm.epsilon if p.norm else 0) for p in rotated),
            "angles": tuple(
                self._rope_tables[p.rope.rope_config, op.out.rows] if p.rope else (unused, 0)
                for p in rotated
            ),
            "NORMS": tuple(part.norm is not None for part in rotated),
            "PAIRS": len(rope_config.frequencies) if rope_config else 0,
            "INTERLEAVED": bool(rope_config and rope_config.interleaved),
        }

    def _rope_table(self, rope_config: RopeConfig, rows: Rows) -> Launcher:
        context, pairs = self._context, len(rope_config.frequencies)
        axes = rope_config.by_axis.shape[1]
        out = self._rope_tables[rope_config, rows] = (
            context.empty(context.capacity.step_tokens, 2 * pairs),
            2 * pairs,
        )
        return context.each_row(
            rope_table,
            rows,
            out=out,
            positions=tuple(context.inputs["positions", rows, n] for n in range(axes)),
            long_rope=context.inputs["long_rope", rows],
            frequencies=out[0].new_tensor(rope_config.by_axis),
            AXES=axes,
            scales=out[0].new_tensor(rope_config.scales),
            pairs=pairs,
            scale_span=rope_config.scale_span,
            COLUMNS=power_of_two(pairs),
        )

    def _scratch_for(self, heads: Heads) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        if heads not in self._scratch:
            context, width = self._context, heads.count * heads.gqa_ratio * heads.size
            queries = context.empty(context.capacity.step_tokens, width, dtype=torch.float16)
            tile = tiles.attention_tile(context.gpu, heads, is_prompt=True)
            rows = tiles.attention_programs(context.gpu) * tile.rows
            self._scratch[heads] = (
                queries,
                tuple(map(context.empty, (rows * heads.columns, rows, rows))),
            )
        return self._scratch[heads]


def _store_kv(
    gpu: DeviceInfo,
    heads: Heads,
    rows: Rows,
    has_keys: bool,
    arguments: Arguments,
    bucket: BatchBucket,
) -> Iterator[Launch]:
    if count := bucket.count(rows):
        # It holds a head's values, their partners, and a cosine and a sine for each.
        at_once = tiles.rows_at_once(gpu, 4 * heads.columns, count)
        grid = ceil_div(count, at_once), heads.count * (heads.gqa_ratio + has_keys)
        yield Launch(store_kv, grid, arguments | {"TOKENS": at_once})


def _paged_attention(
    gpu: DeviceInfo,
    heads: Heads,
    which_rows: int,
    records: list[torch.Tensor],
    attention_arguments: Arguments,
    merging: Arguments,
    bucket: BatchBucket,
) -> Iterator[Launch]:
    for kind, count in enumerate(bucket.spans[which_rows]):
        if not count:
            continue
        tile = tiles.attention_tile(gpu, heads, is_prompt=bool(kind))
        splits, spans = tiles.attention_splits(gpu, count * heads.count), {"spans": records[kind]}
        tiling = {"ROWS": tile.rows, "KEYS": tile.keys}
        pacing = {"num_warps": tile.warps, "num_stages": tile.stages}
        yield Launch(
            paged_attention,
            (count, heads.count, splits),
            attention_arguments | spans | tiling | pacing,
        )
        if splits > 1:
            sizes = {"splits": splits, "rows": tile.rows, "SPLITS": tiles.MOST_SPLITS}
            yield Launch(merge_splits, (count, heads.count, tile.rows), merging | spans | sizes)
