"""Layers that carry a state from token to token. They go one token at a time, in any step."""

from math import gcd
from typing import NamedTuple

from wherry.backends.batch import RUN_FIELDS
from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.elementary import exp, sigmoid, silu, softplus, sqrt
from wherry.backends.cpu.kernels.rows import row_stride
from wherry.backends.cpu.lang import F32, I32, I64, Kernel, Pointer, Value, Variable
from wherry.graph.ops import DELTA_EPSILON
from wherry.units import ceil_div

# That one item of a convolution has.
CHANNELS = 512


class _Run(NamedTuple):
    """A chunk. The state after its known tokens goes to `kept`, and after drafts to `tried`."""

    first_row: Value
    length: Value
    known: Value
    is_fresh: Value
    kept: Pointer
    tried: Pointer

    def around(self, token: Value, at: Value) -> list[Pointer]:
        """A place in the state before a token, and in that after it."""
        kinds = token <= self.known, token < self.known
        return [
            Pointer(is_kept.select(self.kept.address, self.tried.address)) + at for is_kept in kinds
        ]


class _Runs:
    def __init__(self, k: Kernel) -> None:
        self._runs, self._pages = k.pointers("runs", "pages")
        self._offset, self._stride = k.integers("cache_offset", "page_stride")

    def __getitem__(self, index: Value) -> _Run:
        record = self._runs + index * 4 * RUN_FIELDS
        row, length, known, start, *pages = (
            record.load(I32, 4 * n).to(I64) for n in range(RUN_FIELDS)
        )
        kept, tried = (self._pages + page * self._stride + self._offset for page in pages)
        return _Run(row, length, known, start.equals(0), kept, tried)


def causal_conv1d(isa: Isa, width: int, length: int, has_silu: bool) -> Kernel:
    """An item is some channels of a chunk. The state is the last inputs.

    `taps` go by rows, and a row of biases follows them.
    """
    k = Kernel("causal_conv1d")
    out, x, taps = k.pointers("out", "x", "taps")
    runs, parts, type = _Runs(k), ceil_div(width, CHANNELS), F32[gcd(width, isa.lanes)]
    for item in k.items():
        run, first = runs[item // parts], item % parts * CHANNELS
        for channel in k.loop(first, (first + CHANNELS).min(width), type.lanes):
            places = [(channel + n * width) * 4 for n in range(length)]
            zero = k.constant(type, 0)
            past = [
                Variable(run.is_fresh.select(zero, run.kept.load(type, at))) for at in places[:-1]
            ]
            for token in k.loop(0, run.length):
                place = (run.first_row + token) * row_stride(width) + channel * 4
                values = [*(each.value for each in past), x.load(type, place)]
                total = taps.load(type, (channel + length * width) * 4)
                for value, at in zip(values, places, strict=True):
                    total = isa.fma(value, taps.load(type, at), total)
                out.store(silu(isa, total) if has_silu else total, place)
                for each, value in zip(past, values[1:], strict=True):
                    each.value = value
                for end, state in ((run.known, run.kept), (run.length, run.tried)):
                    with k.when(end.equals(token + 1)):
                        for value, at in zip(values[1:], places, strict=False):
                            state.store(value, at)
    return k


def gated_delta_net(isa: Isa, heads: int, key_heads: int, size: int, repeats: int) -> Kernel:
    """An item is one head of a chunk.

    A state's columns do not touch each other. So it is stored in bands of a few, and each band
    goes through all of the tokens while it is in the nearest cache.
    """
    k = Kernel("gated_delta_net")
    out, x, alpha, beta, rates, biases = k.pointers("out", "x", "alpha", "beta", "rates", "biases")
    runs, band = _Runs(k), F32[gcd(size, 4 * isa.lanes)]
    for item in k.items():
        run, head = runs[item // heads], item % heads
        for column in k.loop(0, size, band.lanes):
            at = (head * size + column) * size * 4
            with k.when(run.is_fresh):
                for row in k.loop(0, size):
                    run.kept.store(k.constant(band, 0), at + row * band.size)
            for token in k.loop(0, run.length):
                line = run.first_row + token
                given = x + line * row_stride((2 * key_heads + heads) * size)
                key_head = head // repeats % key_heads
                query, key = (given + (key_head + n * key_heads) * size * 4 for n in (0, 1))
                value = given.load(band, ((head + 2 * key_heads) * size + column) * 4)
                own = line * row_stride(heads) + head * 4
                pace = softplus(isa, alpha.load(F32, own) + biases.load(F32, head * 4))
                decay = exp(isa, pace * rates.load(F32, head * 4))
                source, target = run.around(token, at)
                key_factor, recalled = _inverse_length(isa, k, key, size), k.zero(band)
                for row in k.loop(0, size):
                    held = source.load(band, row * band.size)
                    recalled.value = isa.fma(held, key.load(F32, row * 4), recalled.value)
                change = value - recalled.value * (decay * key_factor)
                change *= sigmoid(isa, beta.load(F32, own)) * key_factor
                answer = k.zero(band)
                for row in k.loop(0, size):
                    faded = source.load(band, row * band.size) * decay
                    held = isa.fma(change, key.load(F32, row * 4), faded)
                    target.store(held, row * band.size)
                    answer.value = isa.fma(held, query.load(F32, row * 4), answer.value)
                result = answer.value * (_inverse_length(isa, k, query, size) * size**-0.5)
                out.store(result, line * row_stride(heads * size) + (head * size + column) * 4)
    return k


def mamba2(isa: Isa, heads: int, head_size: int, groups: int, size: int) -> Kernel:
    """An item is one head of a chunk. Its state lies in bands of channels, as the delta rule's."""
    k, width = Kernel("mamba2"), heads * head_size
    out, x, steps, gate = k.pointers("out", "x", "steps", "gate")
    rates, biases, skips = k.pointers("rates", "biases", "skips")
    runs, band = _Runs(k), F32[gcd(head_size, 4 * isa.lanes)]
    for item in k.items():
        run, head = runs[item // heads], item % heads
        for channel in k.loop(head * head_size, (head + 1) * head_size, band.lanes):
            at = channel * size * 4
            with k.when(run.is_fresh):
                for row in k.loop(0, size):
                    run.kept.store(k.constant(band, 0), at + row * band.size)
            for token in k.loop(0, run.length):
                line = run.first_row + token
                given = x + line * row_stride(width + 2 * groups * size)
                b = given + (head // (heads // groups) * size + width) * 4
                own = steps.load(F32, line * row_stride(heads) + head * 4)
                step = softplus(isa, own + biases.load(F32, head * 4))
                decay = exp(isa, step * rates.load(F32, head * 4))
                value, (source, target) = given.load(band, channel * 4), run.around(token, at)
                gain, answer = value * step, Variable(value * skips.load(F32, head * 4))
                for row in k.loop(0, size):
                    faded = source.load(band, row * band.size) * decay
                    target.store(
                        held := isa.fma(gain, b.load(F32, row * 4), faded), row * band.size
                    )
                    c = b.load(F32, (row + groups * size) * 4)
                    answer.value = isa.fma(held, c, answer.value)
                place = line * row_stride(width) + channel * 4
                out.store(answer.value * silu(isa, gate.load(band, place)), place)
    return k


def _inverse_length(isa: Isa, k: Kernel, vector: Pointer, size: int) -> Value:
    squares = k.zero(F32[gcd(size, 4 * isa.lanes)])
    for at in k.loop(0, 4 * size, squares.value.type.size):
        values = vector.load(squares.value.type, at)
        squares.value = isa.fma(values, values, squares.value)
    return k.constant(F32, 1) / sqrt(squares.value.sum() + DELTA_EPSILON)
