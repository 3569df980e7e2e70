"""The launches of products, and of the routing that comes with those of experts."""

from collections.abc import Iterator

import torch

from wherry.backends.cuda import tiles
from wherry.backends.cuda.device import Launch
from wherry.backends.cuda.fusion import Product
from wherry.backends.cuda.inputs import Shape
from wherry.backends.cuda.kernels import experts
from wherry.backends.cuda.kernels.product import product
from wherry.backends.cuda.kernels.values import ACTIVATIONS
from wherry.backends.cuda.launching import PART_COLUMNS, Launcher, Workshop
from wherry.backends.cuda.packing import SLAB
from wherry.backends.cuda.weights import row_places
from wherry.graph.ops import Gather, Routing, Rows, Spread
from wherry.units import ceil_div, power_of_two

_PICKS_AT_ONCE = 1024


class ProductLowering:
    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        picks = shop.graph.capacity(Rows.PICKS, shop.limits)
        # By pick: its expert, its weight, and its row once sorted. By row: its token.
        self._chosen, self._rows, self._tokens = (
            shop.empty(picks, dtype=torch.int32) for _ in range(3)
        )
        self._shares = shop.empty(picks)
        self._tiles = shop.empty(1 + picks * experts.TILE_FIELDS.value, dtype=torch.int32).zero_()

    def product(self, op: Product) -> Launcher:
        shop, first, kind = self._shop, op.parts[0], op.out.rows
        weights, routing, card = tuple(part.weight for part in op.parts), first.routing, shop.card
        matrix = shop.uploader.matrix(weights, in_turns=bool(op.gating))
        scales, biases = matrix.row_scales.clone(), torch.zeros_like(matrix.row_scales)
        for part, own in zip(op.parts, row_places(weights, bool(op.gating)), strict=True):
            scales[own] *= part.gain
            if part.gains:
                scales[own] *= shop.uploader.vector(part.gains).repeat_interleave(part.out.width)
            if part.bias:
                biases[own] = shop.uploader.vector(part.bias)
        x, out = shop.buffers.narrow(first.x), shop.buffers.written(op.out)
        rows, slabs = sum(part.out.width for part in op.parts), ceil_div(matrix.columns, SLAB)
        # The kernel leaves unused ones alone, but they must be of the usual types to share it.
        unused = scales, SLAB
        arguments = {
            "out": unused if op.gating else out,
            "gated": out if op.gating else x,
            "x": x,
            "residual": shop.buffers.wide(first.residual) if first.residual else unused,
            "matrix": matrix.arrays,
            "row_scales": scales,
            "biases": biases,
            "count": self._tiles if routing else shop.inputs[kind],
            "rows": rows,
            "all_rows": matrix.rows,
            "slabs": slabs,
            "has_residual": int(first.residual is not None),
            "gating": ACTIVATIONS.index(op.gating or "identity"),
            "P": matrix.packing,
        }

        def launcher(shape: Shape) -> Iterator[Launch]:
            if count := shape.count(kind):
                tokens = _expert_tokens(routing, count) if routing else count
                tile = tiles.product_tile(card, matrix.packing, rows, slabs, tokens)
                tiling = {"ROWS": tile.rows, "TOKENS": tile.tokens, "SPLITS": tile.splits}
                pacing = {"STAGES": tile.stages, "num_warps": tile.warps, "maxnreg": tile.registers}
                most = ceil_div(count, tile.tokens) + (routing.experts if routing else 0)
                grid = min(count, most), ceil_div(rows, tile.rows)
                yield Launch(product, grid, arguments | tiling | pacing)

        return launcher

    def spread(self, op: Spread) -> Iterator[Launcher]:
        shop, routing, card = self._shop, op.routing, self._shop.card
        yield shop.each_row(
            experts.route,
            Rows.TOKENS,
            chosen=self._chosen,
            shares=self._shares,
            scores=shop.buffers.wide(op.scores),
            experts=routing.experts,
            used=routing.used,
            normalizes=int(routing.normalizes),
            COLUMNS=power_of_two(routing.experts),
            RANKS=power_of_two(routing.used),
        )
        results = {"tokens": self._tokens, "rows": self._rows, "tiles": self._tiles}
        given = {"chosen": self._chosen, "count": shop.inputs[Rows.PICKS], "used": routing.used}
        sizes = {"BINS": power_of_two(routing.experts + 1, 32), "PICKS": _PICKS_AT_ONCE}

        def sort(shape: Shape) -> Iterator[Launch]:
            tile = tiles.product_tokens(card, _expert_tokens(routing, shape.picks))
            yield Launch(
                experts.sort_picks, (routing.experts,), results | given | sizes | {"tile": tile}
            )

        yield sort
        yield shop.combine(op.out, shop.buffers.wide(op.x), sources=self._tokens)

    def gather(self, op: Gather) -> Launcher:
        return self._shop.each_row(
            experts.gather,
            Rows.TOKENS,
            ceil_div(op.out.width, PART_COLUMNS),
            out=self._shop.buffers.written(op.out),
            x=self._shop.buffers.wide(op.x),
            rows=self._rows,
            shares=self._shares,
            width=op.out.width,
            used=op.routing.used,
            COLUMNS=PART_COLUMNS,
        )


def _expert_tokens(routing: Routing, picks: int) -> int:
    """About as many as one expert gets."""
    return ceil_div(picks, routing.experts)
