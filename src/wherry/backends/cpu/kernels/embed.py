"""Looks tokens up in a table that stays in the file's own format."""

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.blocks import BlockReader, load_floats
from wherry.backends.cpu.kernels.rows import copy_row, row_stride
from wherry.backends.cpu.lang import F32, I32, I64, U8, U16, Kernel, Pointer, Value
from wherry.weights.formats import BlockFormat, Field, FloatFormat


def embed(isa: Isa, format: FloatFormat | BlockFormat, width: int) -> Kernel:
    """An item is a token. Where its `is_given` flag is set, its row comes from `given`."""
    k = Kernel(f"embed_{format.name}")
    out, table, ids, is_given, given = k.pointers("out", "table", "ids", "is_given", "given")
    for token in k.items():
        row, flag = out + token * row_stride(width), is_given.load(I32, token * 4)
        with k.when(flag.differs(0)):
            copy_row(isa, k, row, given + token * row_stride(width), width)
        with k.when(flag.equals(0)):
            source = table + ids.load(I32, token * 4).to(I64) * format.row_bytes(width)
            if isinstance(format, FloatFormat):
                for at, lanes in k.strips(width, isa.lanes):
                    floats = load_floats(isa, format, source + at * format.block_bytes, lanes)
                    row.store(floats, at * 4)
            else:
                for block in k.loop(0, width // format.block):
                    target = row + block * format.block * 4
                    _decode_block(isa, format, source + block * format.block_bytes, target)
    return k


def _decode_block(isa: Isa, format: BlockFormat, block: Pointer, target: Pointer) -> None:
    reader = BlockReader([block])

    def numbers(field: Field, quad: int) -> Value:
        return (reader.quad(field, quad).view(U8).to(I32) - field.zero).to(F32)

    def half(place: int) -> Value:
        return isa.from_half(block.load(U16, place))

    quads = format.group // 4
    for group in range(format.block // format.group):
        scale = half(format.scale)
        offset = scale.like(0) if format.offset is None else half(format.offset)
        if format.group_scales:
            scale *= numbers(format.group_scales, group // 4)[group % 4]
        if format.group_offsets and format.offset_scale is not None:
            offset -= (
                half(format.offset_scale) * numbers(format.group_offsets, group // 4)[group % 4]
            )
        for quad in range(group * quads, (group + 1) * quads):
            target.store(numbers(format.codes, quad) * scale + offset, quad * 16)
