"""The launches of recurrent ops."""

from collections.abc import Iterator

import torch

from wherry.backends.cuda import tiles
from wherry.backends.cuda.device import Launch
from wherry.backends.cuda.inputs import Shape
from wherry.backends.cuda.kernels import recurrence
from wherry.backends.cuda.launching import Arguments, Launcher, Workshop
from wherry.graph.ops import Convolve, DeltaRule
from wherry.units import ceil_div, power_of_two

_CONVOLVED_TOKENS = 16


def convolve(shop: Workshop, op: Convolve) -> Launcher:
    width, length = op.out.width, op.taps.columns
    taps = shop.uploader.vector(op.taps).view(width, length).T.contiguous()
    columns = tiles.columns_at_once(shop.card, _CONVOLVED_TOKENS * 2, width)
    sizes = {"width": width, "LENGTH": length, "TOKENS": _CONVOLVED_TOKENS, "COLUMNS": columns}
    return _each_chunk(
        shop, op, recurrence.convolve, (ceil_div(width, columns),), sizes | {"taps": taps}
    )


def delta_rule(shop: Workshop, op: DeltaRule) -> Launcher:
    rows = power_of_two(op.size)
    columns = tiles.columns_at_once(shop.card, rows, op.size)
    arguments = {
        "alpha": shop.buffers.wide(op.alpha),
        "beta": shop.buffers.wide(op.beta),
        "rates": shop.uploader.vector(op.rates),
        "biases": shop.uploader.vector(op.biases),
        "key_heads": op.key_heads,
        "SIZE": op.size,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    grid = op.alpha.width, ceil_div(op.size, columns)
    return _each_chunk(shop, op, recurrence.delta_rule, grid, arguments)


def _each_chunk(
    shop: Workshop, op: Convolve | DeltaRule, kernel: object, grid: tuple[int, ...], own: Arguments
) -> Launcher:
    arguments = own | {
        "out": shop.buffers.written(op.out),
        "x": shop.buffers.wide(op.x),
        "states": shop.pages_of(op.state).view(torch.float32),
        "runs": shop.inputs["runs"],
    }

    def launcher(shape: Shape) -> Iterator[Launch]:
        # Every chunk has a span.
        yield Launch(kernel, (sum(shape.spans[0]), *grid), arguments)

    return launcher
