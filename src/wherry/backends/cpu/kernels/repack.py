"""Turns a file's rows into panels, changing no value."""

from wherry.backends.cpu.isa import Isa
from wherry.backends.cpu.kernels.blocks import BlockReader
from wherry.backends.cpu.lang import U16, U32, Kernel, Pointer
from wherry.backends.cpu.panels import STRIP, STRIP_QUADS, FloatPanel, IntegerPanel, Panel


def repack(isa: Isa, panel: Panel) -> Kernel:
    """An item is a panel. Rows past the matrix's end repeat its last."""
    k = Kernel(f"repack_{panel.format.name}")
    out, source = k.pointers("out", "source")
    start, rows, columns, panel_bytes = k.integers("start", "rows", "columns", "panel_bytes")
    blocks, block_bytes = columns // panel.format.block, panel.format.block_bytes
    for item in k.items():
        first_row = (start + item) * panel.rows
        sources = [
            source + (first_row + row).min(rows - 1) * blocks * block_bytes
            for row in range(panel.rows)
        ]
        target = out + (start + item) * panel_bytes
        for block in k.loop(0, blocks):
            reader = BlockReader([row + block * block_bytes for row in sources])
            if isinstance(panel, FloatPanel):
                column = reader.gather(U32 if block_bytes == 4 else U16, 0)
                target.store(column, block * column.type.size)
            else:
                _write_block(panel, reader, target + block * panel.block_bytes)
    return k


def _write_block(panel: IntegerPanel, reader: BlockReader, target: Pointer) -> None:
    parts = [reader.gather(U16, place) for place in panel.halves]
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
