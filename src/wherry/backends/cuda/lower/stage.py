"""Turns fused ops into launches on fixed buffers."""

from collections.abc import Iterator
from functools import partial

import torch

from wherry.backends.cuda.device import Device, Launch
from wherry.backends.cuda.kernels.matmul import embed
from wherry.backends.cuda.kernels.rows import norm
from wherry.backends.cuda.kernels.values import ACTIVATIONS
from wherry.backends.cuda.lower import recurrent
from wherry.backends.cuda.lower.attention import AttentionLowering
from wherry.backends.cuda.lower.context import Launcher, LoweringContext
from wherry.backends.cuda.lower.matmul import MatmulLowering
from wherry.backends.cuda.packing import SLAB
from wherry.backends.cuda.weights import Uploader
from wherry.backends.gpu.fusion import Fused, FusedAttention, Matmul, ops_of
from wherry.backends.gpu.inputs import BatchBucket
from wherry.graph import ops
from wherry.graph.ops import Rows, Tensor
from wherry.graph.stages import Stage
from wherry.units import ceil_div, power_of_two


def lower(context: LoweringContext, device: Device) -> dict[Stage, list[Launcher]]:
    """Uploads the weights, and gives each stage's launchers in order."""
    lowering = _StageLowering(context, Uploader(device))
    return {stage: list(lowering.stage(stage, fused)) for stage, fused in context.fused.items()}


class _StageLowering:
    def __init__(self, context: LoweringContext, uploader: Uploader) -> None:
        self._context, self._uploader = context, uploader
        self._attention = AttentionLowering(context, uploader)
        self._matmuls = MatmulLowering(context, uploader)

    def stage(self, stage: Stage, fused: list[Fused]) -> Iterator[Launcher]:
        for tensor in stage.imports:
            yield from self._copy(tensor)
        for op in fused:
            *earlier, last = self._lower(op)
            yield from earlier
            yield last if isinstance(op, Matmul) else partial(_with_ops, last, ops_of(op))
            yield from self._copy(op.out)

    def _copy(self, tensor: Tensor) -> Iterator[Launcher]:
        buffers = self._context.buffers
        if copy := buffers.copy(tensor):
            yield self._context.elementwise(tensor, buffers.written(tensor), out=copy)

    def _lower(self, op: Fused) -> Iterator[Launcher]:
        context, buffers = self._context, self._context.buffers
        match op:
            case Matmul():
                yield self._matmuls.matmul(op)
            case ops.MoeDispatch():
                yield from self._matmuls.moe_dispatch(op)
            case ops.MoeCombine():
                yield self._matmuls.moe_combine(op)
            case FusedAttention():
                yield from self._attention.lower(op)
            case ops.CausalConv1d():
                yield recurrent.causal_conv1d(context, self._uploader, op)
            case ops.GatedDeltaNet():
                yield recurrent.gated_delta_net(context, self._uploader, op)
            case ops.Embed():
                yield self._embed(op)
            case ops.Norm():
                yield self._norm(op)
            case ops.Activation():
                yield context.elementwise(
                    op.out,
                    buffers.f32(op.x),
                    activation=ACTIVATIONS.index(op.kind),
                    before=float(op.before),
                    after=float(op.after),
                    BROADCASTS=op.x.width < op.out.width,
                    **{"other": buffers.f32(op.times), "HOW": "times"} if op.times else {},
                )
            case ops.Clamp():
                bounds = {"before": float(op.low), "after": float(op.high)}
                yield context.elementwise(op.out, buffers.f32(op.x), HOW="clamp", **bounds)
            case ops.Slice():
                yield context.elementwise(op.out, buffers.f32(op.x, op.start))
            case ops.Add():
                right = buffers.f32(op.right)
                yield context.elementwise(op.out, buffers.f32(op.left), other=right, HOW="plus")
            case ops.SelectRows():
                is_f16 = buffers.written(op.out)[0].dtype == torch.float16
                x = buffers.f16(op.x) if is_f16 else buffers.f32(op.x)
                yield context.elementwise(op.out, x, sources=context.inputs["outputs"])
            case _:
                raise ops.unknown_op(op, "cuda")

    def _embed(self, op: ops.Embed) -> Launcher:
        context = self._context
        matrix = self._uploader.matrix((op.table,))
        ids = {"token": "ids", "position": ("positions", Rows.TOKENS, 0)}
        return context.each_row(
            embed,
            Rows.TOKENS,
            ceil_div(matrix.columns, SLAB),
            out=context.buffers.written(op.out),
            matrix=matrix.arrays,
            row_scales=matrix.row_scales * op.scale,
            ids=context.inputs[ids.get(op.by, "token_types")],
            has_embedding=context.inputs["has_embedding"],
            given=(context.given.get(op.out, matrix.row_scales), op.out.width),
            rows=matrix.rows,
            width=matrix.columns,
            takes_given=int(op.out in context.given),
            P=matrix.packing,
        )

    def _norm(self, op: ops.Norm) -> Launcher:
        context = self._context
        weight, size = self._uploader.vector(op.weight), op.weight.columns
        return context.each_row(
            norm,
            op.out.rows,
            op.out.width // size,
            out=context.buffers.written(op.out),
            x=context.buffers.f32(op.x),
            weight=weight,
            bias=self._uploader.vector(op.bias) if op.bias else weight,
            size=size,
            epsilon=float(op.epsilon),
            IS_CENTRED=op.bias is not None,
            COLUMNS=power_of_two(size),
        )


def _with_ops(launcher: Launcher, own: tuple[ops.Op, ...], bucket: BatchBucket) -> Iterator[Launch]:
    for n, launch in enumerate(launcher(bucket)):
        yield launch if n else launch._replace(ops=own)
