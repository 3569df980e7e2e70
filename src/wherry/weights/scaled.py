"""Joins a quantized checkpoint's codes and scales, which are separate tensors, into blocks.

Bits are only moved, so no value changes.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wherry.errors import ModelFileError
from wherry.protocol.step import Floats
from wherry.units import ceil_div
from wherry.weights.formats import BF16, F16, F32, FP8, MXFP4, NVFP4, BlockFormat, Format
from wherry.weights.quantize import SLAB
from wherry.weights.safetensors_file import F8_E4M3, F8_E8M0, U8
from wherry.weights.tensor import Bytes, Weight, decode

_Rows = NDArray[np.intp]
_FLOATS = (F32, F16, BF16)
_E4M3_NAN, _E8M0_NAN = 0x7F, 0xFF
_ACTIVATION_SCALES = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale"),
    *(".output_scale", ".output_zero_point", ".prob_scale", ".kv_scale"),
    *(f".{part}_{kind}" for part in "qkv" for kind in ("scale", "zero_point")),
    *(".k_proj.k_bias", ".v_proj.v_bias"),
)


class Tile(NamedTuple):
    """The part of a matrix that shares one scale."""

    rows: int
    columns: int


def is_activation_scale(name: str) -> bool:
    """True for a tensor with which other engines round activations or the cache to a grid."""
    return name.endswith(_ACTIVATION_SCALES)


def join_scales(
    tensors: Mapping[str, Weight], tiles: Collection[Tile], label: str
) -> dict[str, Weight]:
    """Each quantized matrix as `NAME.weight`, and an NVFP4 one's factor as `NAME.scale`."""
    parts, joined = _Parts(tensors, label), []
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if kind == "weight" and tensor.format == F8_E4M3:
            joined.append(_fp8(parts, module, tiles))
        elif kind in ("weight", "weight_packed") and tensor.format == U8:
            joined += _nvfp4(parts, module, kind)
        elif kind.endswith("_blocks") and tensor.format == U8:
            joined.append(_mxfp4(parts, name.removesuffix("_blocks")))
    return parts.untaken | {weight.name: weight for weight in joined}


@dataclass(frozen=True, eq=False, kw_only=True)
class _JoinedWeight(Weight):
    """A weight that is put together when it is read, so that a model never lies whole in memory."""

    assemble: Callable[[_Rows], Bytes]
    # The tensors that have a row for each of this one's.
    sources: tuple[Weight, ...]

    def raw(self) -> Bytes:
        """The bytes are made afresh by each call."""
        result, step = np.empty((self.rows, self.row_bytes), np.uint8), max(1, SLAB // self.columns)
        for start in range(0, self.rows, step):
            rows = np.arange(start, min(start + step, self.rows))
            result[start : start + step] = self.assemble(rows).reshape(len(rows), -1)
        return result

    def rows_at(self, index: slice | list[int]) -> Floats:
        blocks = self.assemble(np.arange(self.rows)[index])
        return decode(blocks.reshape(-1, self.row_bytes), self.format)

    def release(self, rows: range) -> None:
        for source in self.sources:
            source.release(rows)


class _Parts:
    def __init__(self, tensors: Mapping[str, Weight], label: str) -> None:
        self.untaken = dict(tensors)
        self.label = label

    def take(self, name: str, *formats: Format, shape: tuple[int, ...] | None = None) -> Weight:
        if name not in self.untaken:
            raise self.damaged(f"it lacks the tensor {name}")
        tensor = self.untaken.pop(name)
        if tensor.format not in formats:
            raise self.damaged(f"{name} is {tensor.format.name}, not {formats[0].name}")
        if 0 in tensor.shape or shape not in (None, tensor.shape):
            raise self.misshapen(tensor)
        return tensor

    def matrix(self, name: str, stored: Format, format: Format, per_byte: int) -> Weight:
        codes = self.take(name, stored)
        if len(codes.shape) != 2:
            raise self.misshapen(codes)
        if (columns := codes.columns * per_byte) % format.block:
            raise ModelFileError(
                f"{self.label} has {columns} columns in {name}, and {format.name} needs a multiple "
                f"of {format.block}; use the model's unquantized checkpoint"
            )
        # Some versions of compressed-tensors save zero points for symmetric schemes too.
        zeros = self.untaken.pop(f"{name.rpartition('.')[0]}.weight_zero_point", None)
        if zeros and (not zeros.size or zeros.raw().any()):
            raise self.damaged(f"{zeros.name} is not zero, as {format.name} needs")
        return codes

    def numbers(self, scales: Weight) -> Floats:
        values = scales.floats() if scales.format in _FLOATS else _powers_of_two(scales.raw())
        self.check_numbers(scales, np.isfinite(values).all())
        return values

    def check_numbers(self, tensor: Weight, are_sound: bool | np.bool_) -> None:
        if not are_sound:
            raise self.damaged(f"{tensor.name} holds impossible values")

    def misshapen(self, tensor: Weight) -> ModelFileError:
        return self.damaged(f"{tensor.name} has the unfitting shape {list(tensor.shape)}")

    def damaged(self, problem: str) -> ModelFileError:
        return ModelFileError(f"{self.label} is damaged: {problem}; download it again")


def _fp8(parts: _Parts, module: str, tiles: Collection[Tile]) -> Weight:
    codes = parts.matrix(f"{module}.weight", F8_E4M3, FP8, per_byte=1)
    # Despite its name, weight_scale_inv multiplies too.
    kind = "weight_scale_inv" if f"{module}.weight_scale_inv" in parts.untaken else "weight_scale"
    scales = parts.take(f"{module}.{kind}", *_FLOATS, F8_E8M0)
    candidates = (Tile(*codes.shape), Tile(1, codes.columns), *sorted(tiles))
    tile = next((tile for tile in candidates if _has_one_for_each(scales, tile, codes)), None)
    if tile is None:
        raise parts.misshapen(scales)
    tile_of_block = np.arange(0, codes.columns, FP8.block) // tile.columns
    factors = parts.numbers(scales).reshape(_grid(codes, tile))

    def assemble(rows: _Rows) -> Bytes:
        values = codes.raw()[rows].reshape(-1, FP8.block)
        parts.check_numbers(codes, (values & 0x7F).max() != _E4M3_NAN)
        own = factors[rows // tile.rows].take(tile_of_block, axis=1)
        return np.hstack([values, own.reshape(-1, 1).view(np.uint8)])

    return _JoinedWeight(codes.name, FP8, codes.shape, b"", assemble=assemble, sources=(codes,))


def _grid(matrix: Weight, tile: Tile) -> tuple[int, int]:
    """The tiles at the far edges may be cut short."""
    return ceil_div(matrix.rows, tile.rows), ceil_div(matrix.columns, tile.columns)


def _has_one_for_each(scales: Weight, tile: Tile, matrix: Weight) -> bool:
    # Writers differ in which axes of length one they keep.
    return [n for n in scales.shape if n > 1] == [n for n in _grid(matrix, tile) if n > 1]


def _powers_of_two(exponents: Bytes) -> Floats:
    powers = np.where(exponents == _E8M0_NAN, np.nan, 2.0 ** (exponents.astype(np.int32) - 127))
    return powers.astype(np.float32)


def _nvfp4(parts: _Parts, module: str, kind: str) -> list[Weight]:
    if "embed" in module.rpartition(".")[2]:
        raise ModelFileError(
            f"{parts.label} has the lookup table {module} in NVFP4, which wherry reads only for "
            "products; use a checkpoint that leaves its embeddings unquantized"
        )
    codes = parts.matrix(f"{module}.{kind}", U8, NVFP4, per_byte=2)
    shape = (codes.rows, 2 * codes.columns)
    scales = parts.take(
        f"{module}.weight_scale", F8_E4M3, shape=(codes.rows, shape[1] // NVFP4.group)
    )
    # ModelOpt stores the whole matrix's factor, and compressed-tensors its reciprocal.
    is_divisor = kind == "weight_packed"
    overall = parts.take(
        f"{module}.{'weight_global_scale' if is_divisor else 'weight_scale_2'}", *_FLOATS
    )
    if math.prod(overall.shape) != 1:
        raise parts.misshapen(overall)
    with np.errstate(divide="ignore", over="ignore"):
        factor = 1 / parts.numbers(overall) if is_divisor else parts.numbers(overall)
    parts.check_numbers(overall, np.isfinite(factor).all())
    return [
        _four_bit(parts, f"{module}.weight", NVFP4, shape, codes, scales),
        Weight(f"{module}.scale", F32, (1,), factor.tobytes()),
    ]


def _mxfp4(parts: _Parts, module: str) -> Weight:
    codes = parts.take(f"{module}_blocks", U8)
    if len(codes.shape) < 3 or codes.columns != MXFP4.block // 2:
        raise parts.misshapen(codes)
    scales = parts.take(f"{module}_scales", U8, F8_E8M0, shape=codes.shape[:-1])
    shape = (*scales.shape[:-1], scales.columns * MXFP4.block)
    by_row = replace(codes, shape=(scales.rows, shape[-1] // 2))
    return _four_bit(parts, f"{module}.weight", MXFP4, shape, by_row, scales)


def _four_bit(
    parts: _Parts,
    name: str,
    format: BlockFormat,
    shape: tuple[int, ...],
    codes: Weight,
    scales: Weight,
) -> Weight:
    """GGUF doubles the codes' values and halves the scales', so the bits of both carry over."""
    # GGUF's E4M3 scales have no sign, so the bytes above this one are unusable too.
    first_unusable = _E4M3_NAN if format is NVFP4 else _E8M0_NAN

    def assemble(rows: _Rows) -> Bytes:
        own = scales.raw()[rows].reshape(-1, format.groups)
        parts.check_numbers(scales, own.max() < first_unusable)
        return np.hstack([own, halves_paired(codes.raw()[rows], format).reshape(len(own), -1)])

    return _JoinedWeight(name, format, shape, b"", assemble=assemble, sources=(codes, scales))


def halves_paired(codes: Bytes, format: BlockFormat) -> Bytes:
    """A checkpoint's byte holds two neighbours. GGUF's holds one from each half of a group."""
    halves = codes.reshape(-1, 2, format.group // 4)
    first, second = halves[:, 0].ravel(), halves[:, 1].ravel()
    return np.stack([first & 0x0F | second << 4, first >> 4 | second & 0xF0], axis=-1)
