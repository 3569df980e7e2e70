"""Turns rows as a file stores them into the packing of a GPU, on that GPU."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from wherry.backends.cuda.packing import SLAB, SLAB_STRIPS, STRIP, Packing, packing_for
from wherry.weights.formats import BlockFormat, Field, FloatFormat, Format, Real
from wherry.weights.tensor import E4M3

# Each row's largest factor ends up below two to this power.
_TOP_EXPONENT = 15


class Repacked(NamedTuple):
    # Bytes, in the order and the shapes of `Packing.shapes`. What the packing lacks is None.
    arrays: list[Tensor | None]
    row_scales: Tensor


def repack(rows: Tensor, format: Format) -> Repacked:
    packing = packing_for(format)
    if isinstance(format, FloatFormat) and not format.scale:
        values = rows.view(getattr(torch, format.dtype)).float()
        row_scales = _row_scales(values)
        codes = (values / row_scales).half().view(torch.int16)
        return Repacked([_planes(codes, 16), None, None, None], row_scales[:, 0])
    blocks = rows.view(len(rows), -1, format.block_bytes)
    if isinstance(format, FloatFormat):
        assert format.scale
        return _packed(packing, blocks[..., : format.block], [_reals(blocks, (format.scale,))], [])
    assert isinstance(format, BlockFormat)
    factors = [_reals(blocks, format.scales)]
    if format.offset:
        factors.append(_reals(blocks, (format.offset,)))
    if format.offset_scale:
        factors.append(-_reals(blocks, (format.offset_scale,)))
    numbers = [_field(blocks, f) for f in (format.group_scales, format.group_offsets) if f]
    return _packed(packing, _field(blocks, format.codes), factors, numbers)


def _packed(
    packing: Packing, codes: Tensor, factors: list[Tensor], numbers: list[Tensor]
) -> Repacked:
    """`factors` and `numbers` are those of the scales, and then any of the offsets."""
    codes = codes.flatten(1).to(torch.int16)
    factors = [factors[0] * 2.0**packing.exponent, *factors[1:]]
    largest = factors
    if numbers:
        sizes = [(numbers[0].float() - packing.number_zero).abs(), *numbers[1:]]
        largest = [f * n.amax(2).clamp(min=1) for f, n in zip(factors, sizes, strict=True)]
    row_scales = _row_scales(torch.cat(largest, 1))
    halves = [(part / row_scales).half().view(torch.int16) for part in factors]
    if packing.factor_bits == 8:
        halves = [part >> 7 for part in halves]
    arrays = [
        _planes(codes & (1 << packing.low_bits) - 1, packing.low_bits),
        _planes(codes >> packing.low_bits, packing.high_bits) if packing.high_bits else None,
        _words(halves, packing.scales, packing.factor_bits),
        _words(numbers, SLAB // packing.group, packing.number_bits) if numbers else None,
    ]
    return Repacked(arrays, row_scales[:, 0])


def _row_scales(factors: Tensor) -> Tensor:
    exponents = torch.frexp(factors.abs().amax(1, keepdim=True)).exponent - _TOP_EXPONENT
    return (exponents.clamp(-126, 127) + 127 << 23).view(torch.float32)


def _runs(values: Tensor, length: int) -> Tensor:
    """Each row in runs of that length, of which the last is filled up with zeros."""
    return pad(values, (0, -values.shape[1] % length)).view(len(values), -1, length)


def _joined(fields: Tensor, bits: int) -> Tensor:
    """The fields along the third axis become one number, the first of them lowest."""
    joined = fields[:, :, 0].clone()
    for n in range(1, fields.shape[2]):
        joined |= fields[:, :, n] << n * bits
    return joined


def _planes(codes: Tensor, bits: int) -> Tensor:
    strips = _runs(codes, SLAB).view(len(codes), -1, min(16 // bits, SLAB_STRIPS), STRIP)
    planes = _joined(strips, bits)
    return (planes.to(torch.uint8) if bits == 1 else planes.view(torch.uint8)).transpose(0, 1)


def _words(parts: list[Tensor], each: int, bits: int) -> Tensor:
    """Runs of `each` from the parts in turn, with every round filled up to whole words."""
    fields = torch.cat([_runs(part.flatten(1), each) for part in parts], 2).int() & (1 << bits) - 1
    fields = pad(fields, (0, -fields.shape[2] % (32 // bits))).view(len(fields), -1, 32 // bits)
    return _joined(fields, bits).unsqueeze(2).view(torch.uint8).transpose(0, 1)


def _field(blocks: Tensor, field: Field) -> Tensor:
    """A field's unsigned codes."""
    codes = torch.zeros((*blocks.shape[:2], field.count), dtype=torch.uint8, device=blocks.device)
    for places, shifts, masks, lows in _pieces(field, blocks.device):
        codes |= (blocks.index_select(2, places) >> shifts & masks) << lows
    return codes ^ 1 << field.bits - 1 if field.signed else codes


@cache
def _pieces(field: Field, device: torch.device) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """The bytes and bits of each code's first piece, and then those of each one's second."""
    located = [field.locate(index) for index in range(field.count)]
    pieces = []
    for n in range(max(map(len, located))):
        rows = [
            (bits[n].byte, bits[n].shift, (1 << bits[n].width) - 1, sum(b.width for b in bits[:n]))
            if n < len(bits)
            else (0, 0, 0, 0)
            for bits in located
        ]
        places, shifts, masks, lows = torch.tensor(rows, device=device).T
        pieces.append((places, shifts.byte(), masks.byte(), lows.byte()))
    return pieces


def _reals(blocks: Tensor, reals: tuple[Real, ...]) -> Tensor:
    """Floats of one kind that lie side by side in each block, as one row for each row."""
    kind, start = reals[0].kind, reals[0].byte
    stored = blocks[..., start : start + len(reals) * reals[0].size].reshape(-1).clone()
    if kind in ("float32", "float16"):
        return stored.view(getattr(torch, kind)).float().view(len(blocks), -1)
    return _byte_floats(kind, blocks.device)[stored.int()].view(len(blocks), -1)


@cache
def _byte_floats(kind: str, device: torch.device) -> Tensor:
    if kind == "e8m0":
        return torch.tensor([2.0 ** (code - 128) for code in range(256)], device=device)
    # The code for "not a number" counts as zero, as it does in llama.cpp.
    return torch.tensor([0 if n == 127 else E4M3[n & 127] / 2 for n in range(256)], device=device)
