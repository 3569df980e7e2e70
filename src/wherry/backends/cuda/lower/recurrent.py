"""The launches of recurrent ops."""

from collections.abc import Iterator

import torch

from wherry.backends.cuda import tiles
from wherry.backends.cuda.device import Launch
from wherry.backends.cuda.kernels import recurrence
from wherry.backends.cuda.lower.context import Arguments, Launcher, LoweringContext
from wherry.backends.cuda.weights import Uploader
from wherry.backends.gpu.inputs import BatchBucket
from wherry.graph.ops import CausalConv1d, GatedDeltaNet
from wherry.units import ceil_div, power_of_two

_CONVOLVED_TOKENS = 16


def causal_conv1d(context: LoweringContext, uploader: Uploader, op: CausalConv1d) -> Launcher:
    width, length = op.out.width, op.taps.columns
    taps = uploader.vector(op.taps).view(width, length).T.contiguous()
    columns = tiles.columns_at_once(context.gpu, _CONVOLVED_TOKENS * 2, width)
    sizes = {"width": width, "LENGTH": length, "TOKENS": _CONVOLVED_TOKENS, "COLUMNS": columns}
    return _each_chunk(
        context,
        op,
        recurrence.causal_conv1d,
        (ceil_div(width, columns),),
        sizes | {"taps": taps, "HAS_SILU": op.has_silu},
    )


def gated_delta_net(context: LoweringContext, uploader: Uploader, op: GatedDeltaNet) -> Launcher:
    rows = power_of_two(op.size)
    columns = tiles.columns_at_once(context.gpu, rows, op.size)
    arguments = {
        "alpha": context.buffers.f32(op.alpha),
        "beta": context.buffers.f32(op.beta),
        "rates": uploader.vector(op.rates),
        "biases": uploader.vector(op.biases),
        "key_heads": op.key_heads,
        "repeats": op.repeats,
        "SIZE": op.size,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    grid = op.alpha.width, ceil_div(op.size, columns)
    return _each_chunk(context, op, recurrence.gated_delta_net, grid, arguments)


def _each_chunk(
    context: LoweringContext,
    op: CausalConv1d | GatedDeltaNet,
    kernel: object,
    grid: tuple[int, ...],
    own: Arguments,
) -> Launcher:
    arguments = own | {
        "out": context.buffers.written(op.out),
        "x": context.buffers.f32(op.x),
        "states": context.pages_of(op.state).view(torch.float32),
        "runs": context.inputs["runs"],
    }

    def launcher(bucket: BatchBucket) -> Iterator[Launch]:
        # Every chunk has a span.
        yield Launch(kernel, (sum(bucket.spans[0]), *grid), arguments)

    return launcher
