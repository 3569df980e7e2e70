"""Packs a matrix's rows as they arrive from the file, and looks rows up in a packed one."""

from functools import cache

from wherry.backends.wgpu.kernels.shader import Kernel, Statements, each
from wherry.backends.wgpu.kernels.unpack import PIECE, Slab, declarations
from wherry.backends.wgpu.packing import PANEL_ROWS, Packing

REPACK_WORDS, EMBED_SLABS = 64, 32


@cache
def repack() -> Kernel:
    """The grid is runs of words by runs of a panel's worth of rows, which `targets` places."""
    text = f"""
    var<storage> file: array<u32>;
    var<storage> order: array<u32>;
    var<storage> targets: array<u32>;
    var<storage, read_write> weights: array<u32>;

    fn byte_at(row: u32, word: u32, own: u32) -> u32 {{
      let place = word % p.slab_words * 4u + own;
      let byte = word / p.slab_words * p.slab_bytes + order[min(place, p.slab_bytes - 1u)];
      if place >= p.slab_bytes || byte >= p.row_bytes {{ return 0u; }}
      let at = row * p.row_bytes + byte;
      return ((file[at / 4u] >> (at % 4u * 8u)) & 255u) << (8u * own);
    }}

    fn run(group: vec3u) {{
      let row = group.y * {PANEL_ROWS}u + lane % {PANEL_ROWS}u;
      if row >= p.rows {{ return; }}
      let to = targets[row];
      let start = to / {PANEL_ROWS}u * p.row_words * {PANEL_ROWS}u + to % {PANEL_ROWS}u;
      let first = group.x * {REPACK_WORDS}u;
      let end = min(first + {REPACK_WORDS}u, p.row_words);
      for (var word = first + lane / {PANEL_ROWS}u; word < end; word += LANES / {PANEL_ROWS}u) {{
        weights[start + word * {PANEL_ROWS}u] = 0u {each("| byte_at(row, word, #u)", range(4))};
      }}
    }}"""
    return Kernel("repack", 128, text)


@cache
def embed(packing: Packing) -> Kernel:
    """The grid is tokens by runs of slabs, and a lane unpacks one slab."""
    code = Statements()
    slab = Slab.in_panel(packing, code)
    for number in range(packing.columns // PIECE):
        piece = slab.piece(number)
        for quad in range(4):
            code.add(f"out[to + {4 * number + quad}u] = ({piece.weights(quad)}) * f.scale;")
    text = f"""
    var<storage> inputs: array<u32>;
    var<storage> weights: array<u32>;
    var<storage> given: array<vec4f>;
    var<storage, read_write> out: array<vec4f>;
    {declarations(packing)}

    fn run(group: vec3u) {{
      load_levels();
      let slab = group.y * LANES + lane;
      if group.x >= inputs[p.count] || slab >= p.slabs {{ return; }}
      let to = group.x * (p.out_stride / 4u) + slab * {packing.columns // 4}u;
      if p.takes_given != 0u && inputs[p.has_embedding + group.x] != 0u {{
        for (var n = to; n < to + {packing.columns // 4}u; n++) {{ out[n] = given[n]; }}
        return;
      }}
      let row = inputs[p.ids + group.x] - p.shard_start;
      if row >= p.shard_rows {{ return; }}
      let at = (row / {PANEL_ROWS}u * p.slabs + slab) * {packing.words * PANEL_ROWS}u
        + row % {PANEL_ROWS}u;
      {code}
    }}"""
    return Kernel("embed", EMBED_SLABS, text)
