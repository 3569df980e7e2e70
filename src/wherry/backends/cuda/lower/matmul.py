"""The launches of matmuls, and of the routing that comes with those of experts."""

from collections.abc import Iterator

import torch

from wherry.backends.cuda import tiles
from wherry.backends.cuda.device import Launch
from wherry.backends.cuda.kernels import experts
from wherry.backends.cuda.kernels.matmul import matmul
from wherry.backends.cuda.kernels.values import ACTIVATIONS
from wherry.backends.cuda.lower.context import PART_COLUMNS, Launcher, LoweringContext
from wherry.backends.cuda.packing import SLAB
from wherry.backends.cuda.weights import Uploader, row_places
from wherry.backends.gpu.fusion import Matmul
from wherry.backends.gpu.inputs import BatchBucket
from wherry.graph.ops import MoeCombine, MoeDispatch, Routing, Rows
from wherry.units import ceil_div, power_of_two

_ASSIGNMENTS_AT_ONCE = 1024


class MatmulLowering:
    def __init__(self, context: LoweringContext, uploader: Uploader) -> None:
        self._context, self._uploader = context, uploader
        assignments = context.graph.max_rows(Rows.EXPERT_TOKENS, context.capacity)
        # By assignment: its expert, its weight, and its row once sorted. By row: its token.
        self._chosen, self._rows, self._tokens = (
            context.empty(assignments, dtype=torch.int32) for _ in range(3)
        )
        self._shares = context.empty(assignments)
        self._tiles = context.empty(
            1 + assignments * experts.TILE_FIELDS.value, dtype=torch.int32
        ).zero_()

    def matmul(self, op: Matmul) -> Launcher:
        context, first, kind = self._context, op.parts[0], op.out.rows
        weights, routing, gpu = tuple(part.weight for part in op.parts), first.routing, context.gpu
        matrix = self._uploader.matrix(weights, in_turns=bool(op.gating))
        scales, biases = matrix.row_scales.clone(), torch.zeros_like(matrix.row_scales)
        for part, own in zip(op.parts, row_places(weights, bool(op.gating)), strict=True):
            scales[own] *= part.scale
            if part.expert_scales:
                scales[own] *= self._uploader.vector(part.expert_scales).repeat_interleave(
                    part.out.width
                )
            if part.bias:
                biases[own] = self._uploader.vector(part.bias)
        x, out = context.buffers.f16(first.x), context.buffers.written(op.out)
        rows, slabs = sum(part.out.width for part in op.parts), ceil_div(matrix.columns, SLAB)
        # The kernel leaves unused ones alone, but they must be of the usual types to share it.
        unused = scales, SLAB
        arguments = {
            "out": unused if op.gating else out,
            "gated": out if op.gating else x,
            "x": x,
            "residual": context.buffers.f32(first.residual) if first.residual else unused,
            "matrix": matrix.arrays,
            "row_scales": scales,
            "biases": biases,
            "count": self._tiles if routing else context.inputs[kind],
            "rows": rows,
            "all_rows": matrix.rows,
            "slabs": slabs,
            "has_residual": int(first.residual is not None),
            "gating": ACTIVATIONS.index(op.gating or "identity"),
            "P": matrix.packing,
        }

        def launcher(bucket: BatchBucket) -> Iterator[Launch]:
            if count := bucket.count(kind):
                tokens = _expert_tokens(routing, count) if routing else count
                tile = tiles.matmul_tile(gpu, matrix.packing, rows, slabs, tokens)
                tiling = {"ROWS": tile.rows, "TOKENS": tile.tokens, "SPLITS": tile.splits}
                pacing = {"STAGES": tile.stages, "num_warps": tile.warps, "maxnreg": tile.registers}
                most = ceil_div(count, tile.tokens) + (routing.experts if routing else 0)
                grid = min(count, most), ceil_div(rows, tile.rows)
                given, held = arguments | tiling | pacing, context.adapters
                if bucket.adapter_spans and held and op in held.parts:
                    yield from held.launches(op, bucket.adapter_spans)
                    given |= {"residual": held.changes(op), "has_residual": 1}
                yield Launch(matmul, grid, given, op.parts)

        return launcher

    def moe_dispatch(self, op: MoeDispatch) -> Iterator[Launcher]:
        context, routing, gpu = self._context, op.routing, self._context.gpu
        yield context.each_row(
            experts.route,
            Rows.TOKENS,
            chosen=self._chosen,
            shares=self._shares,
            scores=context.buffers.f32(op.scores),
            bias=self._uploader.vector(op.bias)
            if op.bias
            else context.empty(routing.experts).zero_(),
            IS_SIGMOID=routing.is_sigmoid,
            experts=routing.experts,
            used=routing.used,
            normalizes=int(routing.normalizes),
            COLUMNS=power_of_two(routing.experts),
            RANKS=power_of_two(routing.used),
        )
        results = {"tokens": self._tokens, "rows": self._rows, "tiles": self._tiles}
        given = {
            "chosen": self._chosen,
            "count": context.inputs[Rows.EXPERT_TOKENS],
            "used": routing.used,
        }
        sizes = {"BINS": power_of_two(routing.experts + 1, 32), "ASSIGNMENTS": _ASSIGNMENTS_AT_ONCE}

        def sort(bucket: BatchBucket) -> Iterator[Launch]:
            tile = tiles.matmul_tokens(gpu, _expert_tokens(routing, bucket.assignments))
            yield Launch(
                experts.sort_by_expert, (routing.experts,), results | given | sizes | {"tile": tile}
            )

        yield sort
        yield context.elementwise(op.out, context.buffers.f32(op.x), sources=self._tokens)

    def moe_combine(self, op: MoeCombine) -> Launcher:
        return self._context.each_row(
            experts.moe_combine,
            Rows.TOKENS,
            ceil_div(op.out.width, PART_COLUMNS),
            out=self._context.buffers.written(op.out),
            x=self._context.buffers.f32(op.x),
            rows=self._rows,
            shares=self._shares,
            width=op.out.width,
            used=op.routing.used,
            COLUMNS=PART_COLUMNS,
        )


def _expert_tokens(routing: Routing, assignments: int) -> int:
    """The number of tokens that one expert gets, roughly."""
    return ceil_div(assignments, routing.experts)
