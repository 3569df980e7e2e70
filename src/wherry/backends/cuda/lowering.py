"""Turns fused ops into launches on fixed buffers."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from wherry.backends.cuda import recurring
from wherry.backends.cuda.arena import Arena
from wherry.backends.cuda.attending import AttentionLowering, span_tokens
from wherry.backends.cuda.buffers import Buffers
from wherry.backends.cuda.device import Device, Launch
from wherry.backends.cuda.fusion import Attending, Fused, Product, fuse
from wherry.backends.cuda.inputs import Shape, StepInputs
from wherry.backends.cuda.kernels.product import look_up
from wherry.backends.cuda.kernels.rows import norm
from wherry.backends.cuda.kernels.values import ACTIVATIONS
from wherry.backends.cuda.launching import Launcher, Workshop
from wherry.backends.cuda.multiplying import ProductLowering
from wherry.backends.cuda.packing import SLAB
from wherry.backends.cuda.weights import Uploader
from wherry.graph import ops
from wherry.graph.graph import Graph
from wherry.graph.ops import Rows, Tensor
from wherry.graph.stages import Stage, page_layout
from wherry.step import Limits
from wherry.units import ceil_div, power_of_two


class Lowering:
    def __init__(
        self, graph: Graph, stages: Sequence[Stage], limits: Limits, device: Device
    ) -> None:
        own, place = [op for stage in stages for op in stage.ops], device.place
        fused, layout = {stage: fuse(stage) for stage in stages}, page_layout(graph, own)
        self.inputs = StepInputs(graph, limits, span_tokens(device.card, own), device)
        self.buffers = Buffers(graph, fused, limits, place)
        self.arena = Arena(graph.cache_groups, layout.sizes, limits, place)
        self.given = torch.empty((limits.step_tokens, graph.ops[0].out.width), device=place)
        most_rows = max(graph.capacity(rows, limits) for rows in Rows)
        in_order = torch.arange(most_rows, dtype=torch.int32, device=place)
        parts = self.inputs, self.buffers, self.arena, Uploader(device), in_order
        lowerer = _Lowerer(Workshop(graph, limits, layout, device.card, *parts), self.given)
        self._launchers = {stage: list(lowerer.stage(stage, fused[stage])) for stage in stages}

    def launches(self, stage: Stage, shape: Shape) -> list[Launch]:
        return [launch for launcher in self._launchers[stage] for launch in launcher(shape)]


class _Lowerer:
    def __init__(self, shop: Workshop, given: torch.Tensor) -> None:
        self._shop, self._given = shop, given
        self._attention, self._products = AttentionLowering(shop), ProductLowering(shop)

    def stage(self, stage: Stage, fused: list[Fused]) -> Iterator[Launcher]:
        for tensor in stage.imports:
            yield from self._copy(tensor)
        for op in fused:
            *earlier, last = self._lower(op)
            yield from earlier
            yield partial(_with_ops, last, _ops_of(op))
            yield from self._copy(op.out)

    def _copy(self, tensor: Tensor) -> Iterator[Launcher]:
        buffers = self._shop.buffers
        if copy := buffers.copy(tensor):
            yield self._shop.combine(tensor, buffers.written(tensor), out=copy)

    def _lower(self, op: Fused) -> Iterator[Launcher]:
        shop, buffers = self._shop, self._shop.buffers
        match op:
            case Product():
                yield self._products.product(op)
            case ops.Spread():
                yield from self._products.spread(op)
            case ops.Gather():
                yield self._products.gather(op)
            case Attending():
                yield from self._attention.lower(op)
            case ops.Convolve():
                yield recurring.convolve(shop, op)
            case ops.DeltaRule():
                yield recurring.delta_rule(shop, op)
            case ops.Embed():
                yield self._embed(op)
            case ops.Norm():
                yield self._norm(op)
            case ops.Activation():
                yield shop.combine(
                    op.out,
                    buffers.wide(op.x),
                    activation=ACTIVATIONS.index(op.kind),
                    before=float(op.before),
                    after=float(op.after),
                    SPREADS=op.x.width < op.out.width,
                    **{"other": buffers.wide(op.times), "HOW": "times"} if op.times else {},
                )
            case ops.Columns():
                yield shop.combine(op.out, buffers.wide(op.x, op.start))
            case ops.Add():
                right = buffers.wide(op.right)
                yield shop.combine(op.out, buffers.wide(op.left), other=right, HOW="plus")
            case ops.PickOutputs():
                is_narrow = buffers.written(op.out)[0].dtype == torch.float16
                x = buffers.narrow(op.x) if is_narrow else buffers.wide(op.x)
                yield shop.combine(op.out, x, sources=shop.inputs["outputs"])

    def _embed(self, op: ops.Embed) -> Launcher:
        shop = self._shop
        matrix = shop.uploader.matrix((op.table,))
        return shop.each_row(
            look_up,
            Rows.TOKENS,
            ceil_div(matrix.columns, SLAB),
            out=shop.buffers.written(op.out),
            matrix=matrix.arrays,
            row_scales=matrix.row_scales,
            ids=shop.inputs["ids" if op.by == "token" else (f"{op.by}s", Rows.TOKENS)],
            is_given=shop.inputs["is_given"],
            given=(self._given, self._given.shape[1]),
            rows=matrix.rows,
            width=matrix.columns,
            takes_given=int(op is shop.graph.ops[0]),
            P=matrix.packing,
        )

    def _norm(self, op: ops.Norm) -> Launcher:
        shop = self._shop
        gain, size = shop.uploader.vector(op.gain), op.gain.columns
        return shop.each_row(
            norm,
            op.out.rows,
            op.out.width // size,
            out=shop.buffers.written(op.out),
            x=shop.buffers.wide(op.x),
            gain=gain,
            bias=shop.uploader.vector(op.bias) if op.bias else gain,
            size=size,
            epsilon=float(op.epsilon),
            IS_CENTRED=op.bias is not None,
            COLUMNS=power_of_two(size),
        )


def _ops_of(op: Fused) -> tuple[ops.Op, ...]:
    return op.parts if isinstance(op, Product) else (op.op if isinstance(op, Attending) else op,)


def _with_ops(launcher: Launcher, own: tuple[ops.Op, ...], shape: Shape) -> Iterator[Launch]:
    for n, launch in enumerate(launcher(shape)):
        yield launch if n else launch._replace(ops=own)
