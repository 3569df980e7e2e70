"""Looks tokens up in a table that stays in the file's own format."""

import struct

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.blocks import (
    E4M3_SHORTFALL,
    BlockReader,
    bits_type,
    group_factors,
    load_floats,
    real_value,
)
from wherry.backends.cpu.kernels.grids import FileBlock
from wherry.backends.cpu.kernels.rows import copy_row, row_stride
from wherry.backends.cpu.lang import F32, I32, I64, U8, U32, Kernel, Pointer, Value
from wherry.backends.cpu.panels import STRIP
from wherry.weights.formats import BlockFormat, Field, FloatFormat, GridFormat, Real, Runnable


def embed(isa: Isa, format: Runnable, width: int, is_scaled: bool) -> Kernel:
    """An item is a token. Where its `has_embedding` flag is set, its row comes from `given`."""
    k = Kernel(f"embed_{format.name}")
    out, table, ids, has_embedding, given = k.pointers(
        "out", "table", "ids", "has_embedding", "given"
    )
    scale = k.real("scale")
    for token in k.items():
        row, flag = out + token * row_stride(width), has_embedding.load(I32, token * 4)
        with k.when(flag.differs(0)):
            copy_row(isa, k, row, given + token * row_stride(width), width)
        with k.when(flag.equals(0)):
            source = table + ids.load(I32, token * 4).to(I64) * format.row_bytes(width)
            if isinstance(format, FloatFormat) and format.block == 1:
                _decode_floats(isa, k, format, source, row, width)
            else:
                for index in k.loop(0, width // format.block):
                    block, target = (
                        source + index * format.block_bytes,
                        row + index * format.block * 4,
                    )
                    if isinstance(format, FloatFormat):
                        _decode_floats(isa, k, format, block, target, format.block)
                    elif isinstance(format, GridFormat):
                        _decode_grid(isa, format, block, target)
                    else:
                        _decode_block(isa, format, block, target)
            for at, lanes in k.strips(width, isa.lanes) if is_scaled else ():
                row.store(row.load(F32[lanes], at * 4) * scale, at * 4)
    return k


def _decode_floats(
    isa: Isa, k: Kernel, format: FloatFormat, source: Pointer, target: Pointer, count: int
) -> None:
    for at, lanes in k.strips(count, isa.lanes):
        floats = load_floats(isa, format, source + at * format.value_bytes, lanes)
        if format.scale:
            floats = floats * E4M3_SHORTFALL * source.load(F32, format.scale.byte)
        target.store(floats, at * 4)


def _decode_grid(isa: Isa, format: GridFormat, block: Pointer, target: Pointer) -> None:
    grid = FileBlock(format, lambda at, size: block.load(bits_type(size)[1], at))
    f = block.address.function
    levels = f.table(struct.pack("16f", *format.levels))
    for strip, (quads, scales) in enumerate(grid.strips(isa)):
        ranks = f.stack(U32, len(quads))
        ranks.store(f.vector([quad[0] for quad in quads]))
        for group, scale in enumerate(scales):
            for n in f.loop(group * format.group, (group + 1) * format.group):
                level = levels.load(F32, ranks.load(U8, n).to(I64) * 4)
                target.store(level * scale[0], (n + strip * STRIP) * 4)


def _decode_block(isa: Isa, format: BlockFormat, block: Pointer, target: Pointer) -> None:
    reader = BlockReader([block])

    def numbers(field: Field, quads: range) -> Value:
        codes = block.address.function.vector([reader.quad(field, quad)[0] for quad in quads]).view(
            U8
        )
        # The plain version serves a vector of any length.
        levels = Isa.look_up(isa, field.levels, codes) if field.levels else codes
        return (levels.to(I32) - field.zero).to(F32)

    def real(real: Real) -> Value:
        return real_value(isa, real, block.load(bits_type(real.size), real.byte))

    def group_number(field: Field, group: int) -> Value:
        return numbers(field, range(group // 4, group // 4 + 1))[group % 4]

    quads = format.group // 4
    for group in range(format.groups):
        scale, offset = group_factors(format, group, real, group_number)
        values = numbers(format.codes, range(group * quads, (group + 1) * quads)) * scale
        target.store(values if offset is None else values + offset, group * format.group * 4)
