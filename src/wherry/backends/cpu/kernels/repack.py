"""Turns a file's rows into panels, changing no value."""

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.blocks import BlockReader, bits_type
from wherry.backends.cpu.kernels.grids import FileBlock
from wherry.backends.cpu.lang import U32, Kernel, Pointer, Value
from wherry.backends.cpu.panels import (
    STRIP,
    STRIP_QUADS,
    VECTORS,
    BlockPanel,
    FloatPanel,
    GridPanel,
    Panel,
)


def repack(isa: Isa, panel: Panel) -> Kernel:
    """An item is a panel. Rows past the matrix's end repeat its last."""
    k = Kernel(f"repack_{panel.format.name}")
    out, source = k.pointers("out", "source")
    start, rows, columns, panel_bytes = k.integers("start", "rows", "columns", "panel_bytes")
    blocks, block_bytes = columns // panel.format.block, panel.format.block_bytes

    panels = (rows + (panel.rows - 1)) // panel.rows

    def starts(first: Value, count: int) -> list[Pointer]:
        return [source + (first + n).min(rows - 1) * blocks * block_bytes for n in range(count)]

    for item in k.items():
        first_row = (start + item) * panel.rows
        if isinstance(panel, FloatPanel):
            _write_floats(
                k, panel, starts(first_row, panel.rows), blocks, out + (start + item) * panel_bytes
            )
        else:
            for vector in k.loop(0, VECTORS):
                sources = starts(first_row + vector * isa.lanes, isa.lanes)
                for block in k.loop(0, blocks):
                    reader = BlockReader([row + block * block_bytes for row in sources])
                    part = panel.part(out, panels, blocks, vector, start + item, block)
                    if isinstance(panel, BlockPanel):
                        _write_part(panel, reader, part)
                    elif isinstance(panel, GridPanel):
                        _write_grid(panel, reader, part)
    return k


def _write_floats(
    k: Kernel, panel: FloatPanel, rows: list[Pointer], blocks: Value, target: Pointer
) -> None:
    """Whatever lies at some offset of a row lies at that many times `panel.rows` in the panel."""
    format = panel.format

    def move(at: Value, size: int) -> None:
        target.store(
            BlockReader([row + at for row in rows]).gather(bits_type(size), 0), at * panel.rows
        )

    for block in k.loop(0, blocks * format.block_bytes, format.block_bytes):
        for column in k.loop(0, format.block) if format.block > 1 else [k.index(0)]:
            move(block + column * format.value_bytes, format.value_bytes)
        if format.scale:
            move(block + format.scale.byte, U32.size)


def _write_grid(panel: GridPanel, reader: BlockReader, target: Pointer) -> None:
    FileBlock(panel.format, lambda at, size: reader.gather(bits_type(size), at)).repack(target)


def _write_part(panel: BlockPanel, reader: BlockReader, target: Pointer) -> None:
    parts = [reader.gather(bits_type(real.size), real.byte) for real in panel.format.reals]
    groups = [reader.quad(f, index) for f in panel.group_fields for index in range(f.count // 4)]
    parts += panel.group_planes.pack(groups) if groups else []
    offset = 0
    for strip in range(panel.format.block // STRIP):
        quads = range(strip * STRIP_QUADS, (strip + 1) * STRIP_QUADS)
        parts += panel.code_planes.pack([reader.quad(panel.format.codes, quad) for quad in quads])
        for part in parts:
            target.store(part, offset)
            offset += part.type.size
        parts = []
