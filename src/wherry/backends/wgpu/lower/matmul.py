"""The dispatches of matmuls, and of the routing that comes with those of experts."""

from collections.abc import Iterator

import numpy as np

from wherry.backends.gpu.fusion import Matmul
from wherry.backends.wgpu.device import Buffer, Dispatch
from wherry.backends.wgpu.fusion import NormedMatmul
from wherry.backends.wgpu.kernels import experts
from wherry.backends.wgpu.kernels.matmul import matmul
from wherry.backends.wgpu.kernels.rows import PART_COLUMNS
from wherry.backends.wgpu.kernels.shader import ACTIVATIONS
from wherry.backends.wgpu.lower.context import Dispatcher, LoweringContext, Shape
from wherry.backends.wgpu.packing import TILE_ROWS
from wherry.backends.wgpu.tiles import MatvecTile, PromptTile
from wherry.backends.wgpu.weights import row_places
from wherry.graph.ops import MoeCombine, MoeDispatch, Routing, Rows
from wherry.units import ceil_div, round_up


class MatmulLowering:
    def __init__(self, context: LoweringContext) -> None:
        self._context, empty = context, context.device.empty
        size = 4 * context.graph.max_rows(Rows.EXPERT_TOKENS, context.capacity)
        # By assignment: its expert, its weight, and its row once sorted. By row: its token.
        self._routes = {name: empty(size) for name in ("chosen", "shares", "rows", "tokens")}
        self._tiles = empty(4 + size * experts.TILE_FIELDS)

    def matmul(self, normed: NormedMatmul, norm: Dispatcher | None) -> Dispatcher:
        """`norm` is that of its result, for the steps in which the two stay apart."""
        op, before, after = normed.matmul, normed.before, normed.after
        context, first, kind = self._context, op.parts[0], op.out.rows
        weights, routing = tuple(part.weight for part in op.parts), first.routing
        matrix, affine = context.uploader.matrix(weights, bool(op.gating)), self._affine(op)
        rows = sum(part.out.width for part in op.parts)
        residual = before.x if before else first.residual
        arguments = context.tensors(out=op.out, x=first.x, residual=residual) | {
            "counts": self._tiles if routing else context.inputs,
            "count": context.place(kind),
            "is_routed": routing is not None,
            "affine": affine or context.device.unused,
            "has_affine": affine is not None,
            "has_residual": first.residual is not None,
            "is_gated": op.gating is not None,
            "activation": ACTIVATIONS.index(op.gating or "identity"),
            "rows": rows,
            "columns": first.x.width,
            "epsilon": before.epsilon if before else 0,
            "gains": context.uploader.vector(after.weight) if after else context.device.unused,
            "weighted": context.buffers[after.out] if after else context.device.unwritten,
            **matrix._asdict(),
        }

        def dispatcher(shape: Shape) -> Iterator[Dispatch]:
            count = shape.bucket.count(kind)
            tile = self._tile(routing, count)
            lanes = tile.row_lanes(matrix.slabs) if isinstance(tile, MatvecTile) else 0
            at_once = lanes * tile.rows if isinstance(tile, MatvecTile) else TILE_ROWS
            tiles = min(count, ceil_div(count, tile.tokens) + (routing.experts if routing else 0))
            work = count * rows * first.x.width // len(matrix.shards)
            spans, held = shape.bucket.adapter_spans, context.adapters
            # An adapter's kernels read what the norm gives, so then it stays apart.
            folds = bool(lanes) and not spans
            given = arguments | {"row_lanes": lanes, "has_gains": folds and bool(after)}
            given["has_norm"] = folds and bool(before)
            if spans and held and op in held.parts:
                step = {"inputs": context.inputs, "spans": context.place(("adapters", kind))}
                yield from held.dispatches(op, spans, given | step)
                given |= held.as_residual(op)
            for n, shard in enumerate(matrix.shards):
                start = 0 if routing else shard.shard_start
                end = rows if routing else min(rows, start + shard.shard_rows)
                yield Dispatch(
                    matmul(matrix.packing, tile),
                    given | shard._asdict(),
                    (tiles, ceil_div(end, at_once), 1),
                    (0, start // at_once, 0),
                    work,
                    () if n else op.parts,
                )
            if norm and not folds:
                yield from norm(shape)

        return dispatcher

    def moe_dispatch(self, op: MoeDispatch) -> Iterator[Dispatcher]:
        context, routing = self._context, op.routing
        given = self._routes | vars(routing) | context.tensors(scores=op.scores)
        bias = op.bias.floats() if op.bias else np.zeros(routing.experts, np.float32)
        given["bias"] = context.device.filled(bias)
        route = experts.route(context.device.features, routing.experts)
        yield context.each_row(route, Rows.TOKENS, 1, given)
        given |= context.counting(Rows.EXPERT_TOKENS) | {"tiles": self._tiles}

        def sort(shape: Shape) -> Iterator[Dispatch]:
            tile = {"tile": self._tile(routing, shape.bucket.assignments).tokens}
            yield Dispatch(experts.sort_by_expert(routing.experts), given | tile, (1, 1, 1))

        yield sort
        yield context.elementwise(op.out, op.x, sources=self._routes["tokens"])

    def moe_combine(self, op: MoeCombine) -> Dispatcher:
        given = self._routes | self._context.tensors(out=op.out, x=op.x)
        given |= {"width": op.out.width, "used": op.routing.used}
        parts = ceil_div(op.out.width, PART_COLUMNS)
        return self._context.each_row(experts.moe_combine(), Rows.TOKENS, parts, given)

    def _tile(self, routing: Routing | None, count: int) -> MatvecTile | PromptTile:
        """For experts, it goes by the number of tokens that one of them gets, roughly."""
        return self._context.tiles.for_tokens(ceil_div(count, routing.experts if routing else 1))

    def _affine(self, op: Matmul) -> Buffer | None:
        """Each row's factor and bias, unless they would change nothing."""
        if all(part.scale == 1 and not (part.bias or part.expert_scales) for part in op.parts):
            return None
        places, expert_rows = row_places([part.weight for part in op.parts], bool(op.gating))
        both = np.zeros((round_up(int(places[-1][-1]) + 1, expert_rows), 2), np.float32)
        for part, own in zip(op.parts, places, strict=True):
            scales = part.expert_scales.floats().repeat(part.out.width) if part.expert_scales else 1
            both[own, 0] = part.scale * scales
            both[own, 1] = part.bias.floats().ravel() if part.bias else 0
        return self._context.device.filled(both)
