"""Turns each fused op into its dispatchers."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from wherry.backends.gpu.fusion import FusedAttention, Matmul
from wherry.backends.wgpu.device import Dispatch
from wherry.backends.wgpu.fusion import Fused, NormedMatmul, SandwichNorm, ops_of
from wherry.backends.wgpu.kernels import recurrence, rows
from wherry.backends.wgpu.kernels.pages import Segments
from wherry.backends.wgpu.kernels.shader import ACTIVATIONS, Kernel
from wherry.backends.wgpu.kernels.weights import EMBED_SLABS, embed
from wherry.backends.wgpu.lower.attention import AttentionLowering, RopeTables
from wherry.backends.wgpu.lower.context import Arguments, Dispatcher, LoweringContext, Shape
from wherry.backends.wgpu.lower.matmul import MatmulLowering
from wherry.graph import ops
from wherry.graph.ops import Rows
from wherry.graph.stages import Stage
from wherry.units import ceil_div


def lower(context: LoweringContext, rope_tables: RopeTables) -> dict[Stage, list[Dispatcher]]:
    """Uploads the weights, and gives each stage's dispatchers in order."""
    lowering = _StageLowering(context, rope_tables)
    return {stage: list(lowering.stage(fused)) for stage, fused in context.fused.items()}


class _StageLowering:
    def __init__(self, context: LoweringContext, rope_tables: RopeTables) -> None:
        self._context, self._vector = context, context.uploader.vector
        self._attention = AttentionLowering(context, rope_tables)
        self._matmuls = MatmulLowering(context)

    def stage(self, fused: list[Fused]) -> Iterator[Dispatcher]:
        for op in fused:
            *earlier, last = self._lower(op)
            yield from earlier
            is_named = isinstance(op, Matmul | NormedMatmul)
            yield last if is_named else partial(_with_ops, last, ops_of(op))

    def _lower(self, op: Fused) -> Iterator[Dispatcher]:
        context = self._context
        match op:
            case NormedMatmul():
                yield self._matmuls.matmul(op, self._norm(op.after) if op.after else None)
            case Matmul():
                yield self._matmuls.matmul(NormedMatmul(op), None)
            case ops.MoeDispatch():
                yield from self._matmuls.moe_dispatch(op)
            case ops.MoeCombine():
                yield self._matmuls.moe_combine(op)
            case FusedAttention():
                yield from self._attention.lower(op)
            case ops.CausalConv1d():
                yield self._causal_conv1d(op)
            case ops.GatedDeltaNet():
                yield self._gated_delta_net(op)
            case ops.Embed():
                yield from self._embed(op)
            case ops.Norm():
                yield self._norm(op)
            case SandwichNorm():
                yield self._sandwich_norm(op)
            case ops.Activation():
                yield context.elementwise(
                    *(op.out, op.x, op.times),
                    activation=ACTIVATIONS.index(op.kind),
                    before=op.before,
                    after=op.after,
                    how=rows.TIMES if op.times else rows.ALONE,
                )
            case ops.Clamp():
                yield context.elementwise(
                    op.out, op.x, how=rows.CLAMP, before=op.low, after=op.high
                )
            case ops.Slice():
                yield context.elementwise(op.out, op.x, x_column=op.start)
            case ops.Add():
                yield context.elementwise(op.out, op.left, op.right, how=rows.PLUS)
            case ops.SelectRows():
                first = context.place("outputs")
                yield context.elementwise(op.out, op.x, sources=context.inputs, first_source=first)
            case _:
                raise ops.unknown_op(op, "wgpu")

    def _embed(self, op: ops.Embed) -> Iterator[Dispatcher]:
        context, ids = self._context, {"token": "ids", "position": ("positions", Rows.TOKENS, 0)}
        matrix = context.uploader.matrix((op.table,))
        given = context.tensors(out=op.out) | matrix._asdict()
        given |= {
            "ids": context.place(ids.get(op.by, "token_types")),
            "scale": op.scale,
            "given": context.given.get(op.out, context.device.unused),
            "takes_given": op.out in context.given,
            "has_embedding": context.place("has_embedding"),
        }
        kernel, parts = embed(matrix.packing), ceil_div(matrix.slabs, EMBED_SLABS)
        for shard in matrix.shards:
            yield context.each_row(kernel, Rows.TOKENS, parts, given | shard._asdict())

    def _norm(self, op: ops.Norm) -> Dispatcher:
        context, size = self._context, op.weight.columns
        given = context.tensors(out=op.out, x=op.x) | {"size": size, "epsilon": op.epsilon}
        given["factors"] = self._vector(*filter(None, (op.weight, op.bias)))
        given["has_bias"] = op.bias is not None
        kernel = rows.norm(context.device.features, 256 if size > 512 else 64)
        return context.each_row(kernel, op.out.rows, op.out.width // size, given)

    def _sandwich_norm(self, op: SandwichNorm) -> Dispatcher:
        context, first, second = self._context, op.first, op.second
        given = context.tensors(x=first.x, residual=op.residual, sum=second.x, out=second.out) | {
            "factors": self._vector(first.weight, second.weight),
            "size": second.out.width,
            "after": op.after,
            "first_epsilon": first.epsilon,
            "second_epsilon": second.epsilon,
        }
        kernel = rows.sandwich_norm(context.device.features)
        return context.each_row(kernel, second.out.rows, 1, given)

    def _causal_conv1d(self, op: ops.CausalConv1d) -> Dispatcher:
        kernel = partial(recurrence.causal_conv1d, op.taps.columns)
        grid = ceil_div(op.out.width, recurrence.CONVOLVED_COLUMNS), 1
        given = {"taps": self._vector(op.taps), "width": op.out.width, "has_silu": op.has_silu}
        return self._each_chunk(op, kernel, grid, given)

    def _gated_delta_net(self, op: ops.GatedDeltaNet) -> Dispatcher:
        context, constants = self._context, np.stack([op.rates.floats(), op.biases.floats()], -1)
        given = context.tensors(alpha=op.alpha, beta=op.beta) | {"key_heads": op.key_heads}
        given |= {"repeats": op.repeats, "constants": context.device.filled(constants)}
        grid = op.alpha.width, ceil_div(op.size, recurrence.DELTA_COLUMNS)
        return self._each_chunk(op, partial(recurrence.gated_delta_net, op.size), grid, given)

    def _each_chunk(
        self,
        op: ops.CausalConv1d | ops.GatedDeltaNet,
        kernel: Callable[[Segments], Kernel],
        grid: tuple[int, int],
        given: Arguments,
    ) -> Dispatcher:
        context, arena = self._context, self._context.arena
        given |= context.tensors(out=op.out, x=op.x) | {"inputs": context.inputs}
        given |= {"runs": context.place("runs"), "offset": context.pages.offsets[op.state] // 4}

        def dispatcher(shape: Shape) -> Iterator[Dispatch]:
            # Every chunk has a span.
            chunks = sum(shape.bucket.spans[0])
            yield Dispatch(kernel(arena.segments), given | arena.bindings, (chunks, *grid))

        return dispatcher


def _with_ops(dispatcher: Dispatcher, own: tuple[ops.Op, ...], shape: Shape) -> Iterator[Dispatch]:
    for n, dispatch in enumerate(dispatcher(shape)):
        yield dispatch if n else dispatch._replace(ops=own)
