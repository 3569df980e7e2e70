"""Rounds floats to a block format.

Arrays here have one column per group or block, so that sums over a group run along whole rows.
"""

from collections import defaultdict
from functools import cache

import numpy as np
from numpy.typing import NDArray

from wherry.protocol.step import Floats
from wherry.weights.formats import FP8, BlockFormat, Field, Format, Real
from wherry.weights.tensor import E4M3, Bytes

# Weights converted at once: few enough for the working arrays to stay in a core's cache.
SLAB = 1 << 17
# Each group tries grids that are this many steps longer or shorter than its range.
_STRETCHES = np.linspace(-1, 1, 11, dtype=np.float32)
_TINY = np.float32(1e-30)


def encode(rows: Floats, format: Format) -> Bytes:
    if format is FP8:
        return _encode_fp8(rows)
    if not isinstance(format, BlockFormat):
        return _encode_floats(rows, format).view(np.uint8)
    groups = np.ascontiguousarray(rows.reshape(-1, format.group).T)
    blocks = np.zeros((format.block_bytes, rows.size // format.block), np.uint8)
    low, high = _range(format.codes)
    has_offsets = format.offset is not None or format.offset_scale is not None
    if has_offsets:
        steps, offsets = _fit_with_offset(groups, high)
    else:
        steps, offsets = _fit_through_zero(groups, low, high), np.zeros(groups.shape[1], np.float32)
    steps = _store_per_group(blocks, steps, format.scales[0], format.group_scales)
    if format.offset is not None:
        offsets = _store_per_group(blocks, offsets, format.offset, None)
    elif format.offset_scale is not None:
        offsets = -_store_per_group(blocks, -offsets, format.offset_scale, format.group_offsets)
    codes = np.rint((groups - offsets) * _inverse(steps)).clip(low, high)
    pack(blocks, format.codes, _stored(format.codes, codes.T.reshape(-1, format.block).T))
    return np.ascontiguousarray(blocks.T).reshape(len(rows), -1)


def _encode_floats(rows: Floats, format: Format) -> NDArray[np.generic]:
    if format.name == "BF16":
        bits = rows.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return rows.clip(-65504, 65504).astype(np.float16) if format.name == "F16" else rows


def _encode_fp8(rows: Floats) -> Bytes:
    blocks, magnitudes = rows.reshape(-1, FP8.block), E4M3[:127]
    scales = np.abs(blocks).max(1, keepdims=True) / magnitudes[-1]
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    codes = midpoints.searchsorted(np.abs(blocks) * _inverse(scales)) + 128 * (blocks < 0)
    return np.hstack([codes.astype(np.uint8), scales.view(np.uint8)]).reshape(len(rows), -1)


def _range(field: Field) -> tuple[int, int]:
    # A byte's lowest value is left out, since other engines' kernels negate weights.
    return -min(field.zero, 127), (1 << field.bits) - 1 - field.zero


def _inverse(x: Floats) -> Floats:
    inverse: Floats = np.divide(1, x, out=np.zeros_like(x), where=np.abs(x) > _TINY)
    return inverse


def _dot(a: Floats, b: Floats) -> Floats:
    total: Floats = np.einsum("ij,ij->j", a, b)
    return total


def _extreme(columns: Floats) -> Floats:
    """Each column's value of the greatest magnitude."""
    top, bottom = columns.max(0), columns.min(0)
    extreme: Floats = np.where(top > -bottom, top, bottom)
    return extreme


def _importance(groups: Floats) -> Floats:
    """Errors in large weights do the most harm."""
    importance: Floats = np.abs(groups) + np.sqrt(_dot(groups, groups) / len(groups))
    return importance


def _fit_through_zero(groups: Floats, low: int, high: int) -> Floats:
    """Each group's step, by weighted least squares on the best of several grids."""
    extreme = _extreme(groups)
    if low == -high:
        return (np.abs(extreme) / high).astype(np.float32)
    importance = _importance(groups)
    weighted, unit = importance * groups, groups * _inverse(extreme)
    best_step, best_gain = np.zeros_like(extreme), np.zeros_like(extreme)
    for stretch in _STRETCHES:
        codes = np.rint(unit * (low + stretch)).clip(low, high)
        agreement = _dot(weighted, codes)
        step = agreement * _inverse(_dot(importance * codes, codes))
        is_better = step * agreement > best_gain
        best_step = np.where(is_better, step, best_step)
        best_gain = np.where(is_better, step * agreement, best_gain)
    return best_step


def _fit_with_offset(groups: Floats, high: int) -> tuple[Floats, Floats]:
    """Each group's step and offset, which K-quants cannot store above zero."""
    bottom = np.minimum(groups.min(0), 0)
    spread = groups.max(0) - bottom
    importance = _importance(groups)
    unit, total = (groups - bottom) * _inverse(spread), importance.sum(0)
    value_sum = _dot(importance, groups)
    best_step, best_offset, best_gain = spread / high, bottom, np.zeros_like(bottom)
    for stretch in _STRETCHES:
        codes = np.rint(unit * (high + stretch)).clip(0, high)
        weighted = importance * codes
        code_sum, square_sum, agreement = (
            weighted.sum(0),
            _dot(weighted, codes),
            _dot(weighted, groups),
        )
        determinant = total * square_sum - code_sum * code_sum
        offset = np.minimum(
            (square_sum * value_sum - code_sum * agreement) * _inverse(determinant), 0
        )
        step = (agreement - offset * code_sum) * _inverse(square_sum)
        # How far the weighted squared error falls below that of all zeros.
        gain = step * agreement + offset * value_sum
        is_better = (gain > best_gain) & (determinant > 1e-4 * total * square_sum) & (step > 0)
        best_step = np.where(is_better, step, best_step)
        best_offset = np.where(is_better, offset, best_offset)
        best_gain = np.where(is_better, gain, best_gain)
    return best_step, best_offset


def _store_per_group(blocks: Bytes, values: Floats, place: Real, field: Field | None) -> Floats:
    """Stores a float for each block, times an integer for each group. Returns what they make."""
    columns = values.reshape(blocks.shape[1], -1).T
    low, high = _range(field) if field else (0, 1)
    half = (_extreme(columns) / (low or high)).clip(-65504, 65504).astype(np.float16)
    blocks[place.byte : place.byte + 2] = half.view(np.uint8).reshape(-1, 2).T
    scale = half.astype(np.float32)
    if field is None:
        return scale
    numbers = np.rint(columns * _inverse(scale)).clip(low, high)
    pack(blocks, field, _stored(field, numbers))
    made: Floats = (numbers * scale).T.ravel()
    return made


def _stored(field: Field, numbers: Floats) -> Bytes:
    return (numbers + field.zero).astype(np.uint8) ^ np.uint8(field.zero if field.signed else 0)


def pack(blocks: Bytes, field: Field, codes: Bytes) -> None:
    for (low, shift, width), (indexes, places) in _placements(field).items():
        blocks[places] |= (codes[indexes] >> low & (1 << width) - 1) << shift


@cache
def _placements(field: Field) -> dict[tuple[int, int, int], tuple[list[int], list[int]]]:
    """The bytes to which codes go, for each (bit of the code, bit of the byte, width)."""
    found: dict[tuple[int, int, int], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index in range(field.count):
        low = 0
        for byte, shift, width in field.locate(index):
            found[low, shift, width][0].append(index)
            found[low, shift, width][1].append(byte)
            low += width
    return found
