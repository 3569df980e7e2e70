"""Writes a format's values out in a plainer and wider one, where a device has no kernel for it."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from wherry.errors import ModelFileError
from wherry.protocol.step import Floats
from wherry.system.cores import cores
from wherry.units import format_size
from wherry.weights.derived import derived
from wherry.weights.formats import GRIDS, MXFP4, PAIRED_MXFP4, BlockFormat, table_format
from wherry.weights.quantize import SLAB, pack
from wherry.weights.scaled import halves_paired
from wherry.weights.tensor import Bytes, Weight

# For each: how many weights share a scale, and the numbers that the scale multiplies.
_TABLES = {
    **{format.name: (format.group, sorted({*format.levels} - {0})) for format in GRIDS},
    **dict.fromkeys(("TQ1_0", "TQ2_0"), (32, [-1, 0, 1])),
}
WIDER = {name: table_format(f"wide_{name}", *table) for name, table in _TABLES.items()}
_NO_CODE = 255


@dataclass(frozen=True, eq=False, kw_only=True)
class WidenedWeight(Weight):
    format: BlockFormat
    source: Weight

    def raw(self) -> Bytes:
        """The bytes are made afresh by each call."""
        result, step = np.empty((self.rows, self.row_bytes), np.uint8), max(1, SLAB // self.columns)

        def convert(start: int) -> None:
            rows = slice(start, start + step)
            result[rows] = self._encoded(self.source.rows_at(rows))

        with ThreadPoolExecutor(cores().physical) as pool:
            list(pool.map(convert, range(0, self.rows, step)))
        self.source.release(range(self.rows))
        return result

    def rows_at(self, index: slice | list[int]) -> Floats:
        return self.source.rows_at(index)

    def _encoded(self, rows: Floats) -> Bytes:
        format = self.format
        scales, codes = self._fit(np.ascontiguousarray(rows.reshape(-1, format.group).T))
        blocks = np.zeros((format.block_bytes, rows.size // format.block), np.uint8)
        pack(blocks, format.codes, codes.T.reshape(-1, format.block).T)
        blocks[format.scales[0].byte :] = scales.view(np.uint8).reshape(blocks.shape[1], -1).T
        return blocks.T.reshape(len(rows), -1)

    def _fit(self, groups: Floats) -> tuple[Floats, Bytes]:
        """A group's largest weight has one of the magnitudes, and each is tried in turn."""
        field = self.format.codes
        code_of = np.full(field.top + 1, _NO_CODE, np.uint8)
        code_of[list(field.levels)] = range(len(field.levels))
        scales, codes = np.abs(groups).max(0), np.zeros(groups.shape, np.uint8)
        unsolved = np.flatnonzero(scales)
        for magnitude in (level - field.zero for level in field.levels[::-1] if level > field.zero):
            with np.errstate(invalid="ignore"):
                numbers = groups[:, unsolved] * (magnitude / scales[unsolved]) + field.zero
                whole = np.rint(numbers)
                found = code_of.take(whole.astype(np.uint8), mode="clip")
            fits = (np.abs(numbers - whole).max(0) < 1e-3) & (found.max(0) != _NO_CODE)
            codes[:, unsolved] = found
            scales[unsolved[fits]] /= magnitude
            unsolved = unsolved[~fits]
        if len(unsolved):
            raise ModelFileError(
                f"{self.name} holds values that its format cannot; download it again"
            )
        return scales, codes


def widened(weight: Weight) -> Weight:
    """The weight itself, unless its format needs widening or another order of bits."""
    if weight.format is PAIRED_MXFP4:
        return derived(weight.name, MXFP4, weight.shape, partial(_as_mxfp4, weight), weight)
    if wider := WIDER.get(weight.format.name):
        return WidenedWeight(weight.name, weight.shape, b"", format=wider, source=weight)
    return weight


def _as_mxfp4(weight: Weight) -> Bytes:
    blocks = weight.raw().reshape(-1, MXFP4.block_bytes)
    return np.hstack([blocks[:, :1], halves_paired(blocks[:, 1:], MXFP4).reshape(len(blocks), -1)])


def widening_notes(weights: Iterable[Weight]) -> tuple[str, ...]:
    if not (found := {weight for weight in weights if isinstance(weight, WidenedWeight)}):
        return ()
    names = " and ".join(sorted({weight.source.format.name for weight in found}))
    before, after = sum(w.source.size for w in found), sum(w.size for w in found)
    return (
        f"the weights in {names} have no kernel of their own and are widened at each load, from "
        f"{format_size(before)} to {format_size(after)}; a Q2_K or Q3_K file would load faster",
    )
