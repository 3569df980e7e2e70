"""Multiplies activations by packed weights, with one kernel for a few tokens and one for many.

The grid is tiles of tokens by tiles of rows. For experts, `counts` lists the tiles of tokens.
"""

from functools import cache
from itertools import groupby

from wherry.backends.wgpu.kernels.experts import TILE_FIELDS
from wherry.backends.wgpu.kernels.shader import (
    ACTIVATION,
    Features,
    Kernel,
    Statements,
    each,
    reductions,
)
from wherry.backends.wgpu.kernels.unpack import PIECE, Slab, declarations
from wherry.backends.wgpu.packing import PANEL_ROWS, TILE_ROWS, Packing
from wherry.backends.wgpu.tiles import PROMPT_LANES, MatvecTile, PromptTile

# These formats' weights may lie beyond a 16-bit float's range.
_WIDE = "F32", "BF16", "MXFP4", "FP8"


def _shared(packing: Packing, tokens: int) -> str:
    return f"""
    var<storage> counts: array<u32>;
    var<storage> x: array<vec4f>;
    var<storage> affine: array<vec4f>;
    var<storage> residual: array<vec4f>;
    var<storage> gains: array<vec2f>;
    var<storage, read_write> weighted: array<vec2f>;
    var<storage, read_write> out: array<f32>;
    {declarations(packing)}
    {ACTIVATION}

    // Its tokens, its first row, and the number that its expert's first row has among all.
    struct Tile {{ first: u32, end: u32, row: u32, expert_row: u32 }}

    fn own_tile(group: vec3u, rows: u32) -> Tile {{
      var tile = Tile(group.x * {tokens}u, counts[p.count], group.y * rows, 0u);
      if p.is_routed != 0u {{
        if group.x >= counts[0] {{ return Tile(); }}
        let at = 1u + group.x * {TILE_FIELDS}u;
        tile = Tile(counts[at + 1u], counts[at + 2u], tile.row, counts[at] * p.expert_rows);
      }}
      if tile.expert_row + tile.row - p.shard_start >= p.shard_rows {{ return Tile(); }}
      return tile;
    }}

    // The place of a row's first word.
    fn start_of(tile: Tile, own: u32) -> u32 {{
      let row = tile.expert_row + tile.row + own - p.shard_start;
      return row / {PANEL_ROWS}u * p.slabs * {packing.words * PANEL_ROWS}u + row % {PANEL_ROWS}u;
    }}

    // Takes an even row's sum and the next one's, which with gating make one result.
    fn finish(tile: Tile, token: u32, own: u32, sums: vec2f) {{
      let row = tile.row + own;
      if token >= tile.end || row >= p.rows {{ return; }}
      var y = sums;
      if p.has_affine != 0u {{
        let both = affine[(tile.expert_row + row) / 2u];
        y = y * both.xz + both.yw;
      }}
      if p.has_residual != 0u {{
        let four = residual[(token * p.residual_stride + row) / 4u];
        y += select(four.xy, four.zw, row % 4u != 0u);
      }}
      let at = token * p.out_stride;
      if p.is_gated != 0u {{
        out[at + row / 2u] = activated(y.x) * factor(y.y);
        return;
      }}
      if p.has_gains != 0u {{ weighted[(at + row) / 2u] = y * gains[row / 2u]; }}
      out[at + row] = y.x;
      if row + 1u < p.rows {{ out[at + row + 1u] = y.y; }}
    }}

    fn mad(a: vec4f, b: vec4f, c: f32) -> f32 {{
      return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, c))));
    }}"""


def matmul(packing: Packing, tile: MatvecTile | PromptTile) -> Kernel:
    if isinstance(tile, MatvecTile):
        return _matvec(packing, tile)
    return _prompt(packing, tile._replace(f16=tile.f16 and packing.format.name not in _WIDE))


@cache
def _matvec(packing: Packing, tile: MatvecTile) -> Kernel:
    """A lane unpacks some slabs of a few rows in its registers, and the workgroup adds up."""
    tokens, rows = tile.tokens, tile.rows
    sums = range(tokens * rows)
    step, splits = "", "p.row_lanes"
    if tile.subgroups:
        splits = "max(p.row_lanes, min(subgroup_size, LANES))"
        step = f"""
            for (var distance = p.row_lanes; distance < stride; distance *= 2u) {{
              {each("sum# += subgroupShuffleXor(sum#, distance);", sums)}
            }}"""
    text = f"""
    var<storage> weights: array<{f"vec{rows}u" if rows > 1 else "u32"}>;
    var<workgroup> shares: array<f32, {tokens * rows * tile.lanes}>;
    {_shared(packing, tokens)}
    {reductions(Features(tile.subgroups))}

    // With a norm before it, `residual` holds what the norm reads.
    fn inverse_rms(start: u32) -> f32 {{
      if p.has_norm == 0u {{ return 1.0; }}
      var squares = 0.0;
      let end = p.x_stride / 4u;
      for (var n = lane; n < end; n += 4u * LANES) {{
        {each("let y# = residual[start + min(n + #u * LANES, end - 1u)];", range(4))}
        {each("squares += select(0.0, dot(y#, y#), n + #u * LANES < end);", range(4))}
      }}
      return inverseSqrt(workgroup_sum(squares) / f32(p.columns) + f.epsilon);
    }}

    fn run(group: vec3u) {{
      let rows = p.row_lanes * {rows}u;
      let tile = own_tile(group, rows);
      if tile.first >= tile.end {{ return; }}
      load_levels();
      let start = start_of(tile, lane % p.row_lanes * {rows}u) / {rows}u;
      {each("let row# = min(tile.first + #u, tile.end - 1u) * (p.x_stride / 4u);", range(tokens))}
      {each("var sum# = 0.0;", sums)}
      for (var slab = lane / p.row_lanes; slab < p.slabs; slab += LANES / p.row_lanes) {{
        let at = start + slab * {packing.words * PANEL_ROWS // rows}u;
        {each(f"let x# = row# + slab * {packing.columns // 4}u;", range(tokens))}
        {_slab_products(packing, tokens, rows)}
      }}
      {each("let scale# = inverse_rms(row#);", range(tokens))}
      {" ".join(f"sum{n} *= scale{n // rows};" for n in sums)}
      let stride = {splits};
      {step}
      {each(f"shares[(#u / {rows}u * LANES + lane) * {rows}u + #u % {rows}u] = sum#;", sums)}
      workgroupBarrier();
      for (var pair = 2u * lane; pair < {tokens}u * rows; pair += 2u * LANES) {{
        let token = pair / rows;
        var total = vec2f();
        for (var other = 0u; other < LANES; other += stride) {{
          let at = (token * LANES + other) * {rows}u + pair % rows;
          total += vec2f(shares[at], shares[at + 1u]);
        }}
        finish(tile, tile.first + token, pair % rows, total);
      }}
    }}"""
    name = "matvec" if tokens == 1 else "matvec_batch"
    return Kernel(f"{name}_{packing.format.name}", tile.lanes, text)


def _slab_products(packing: Packing, tokens: int, rows: int) -> Statements:
    """For one token, a scale multiplies its group's sum. For more, it multiplies each weight."""
    code = Statements()

    def slab(row: int) -> Slab:
        def word(n: int) -> str:
            words = code.let(f"weights[at + {n * PANEL_ROWS // rows}u]")
            return f"{words}[{row}]" if rows > 1 else words

        return Slab(packing, code, word)

    slabs, format = [slab(row) for row in range(rows)], packing.format
    group = getattr(format, "group", packing.columns) // PIECE
    for _, numbers in groupby(range(packing.columns // PIECE), lambda number: number // group):
        dots, total = ["0.0"] * rows, ""
        for number in numbers:
            pieces = [slab.piece(number) for slab in slabs]
            for quad in range(4):
                xs = [code.let(f"x[x{token} + {4 * number + quad}u]") for token in range(tokens)]
                total = f"{total} + {xs[0]}" if total else xs[0]
                for row, piece in enumerate(pieces):
                    if tokens == 1:
                        dots[row] = code.let(f"mad({piece.quads[quad]}, {xs[0]}, {dots[row]})")
                        continue
                    weights = code.let(piece.weights(quad))
                    for n, x in zip(range(row, tokens * rows, rows), xs, strict=True):
                        code.add(f"sum{n} = mad({weights}, {x}, sum{n});")
        for row, piece in enumerate(pieces if tokens == 1 else ()):
            code.add(f"sum{row} += {dots[row]}{f' * {piece.scale}' if piece.scale else ''};")
            if piece.offset:
                code.add(f"sum{row} += {piece.offset} * {code.let(f'dot({total}, vec4f(1.0))')};")
    return code


@cache
def _prompt(packing: Packing, tile: PromptTile) -> Kernel:
    """Weights and activations pass through workgroup memory, 32 columns at a time.

    Half of the lanes unpack the first 16 columns of a row each, and half the rest. A subgroup then
    takes a single case of the switch. Even rows are kept apart from odd ones, so that a lane has
    both of a pair, and neighbouring lanes still read neighbouring addresses.
    """
    rows, tokens = range(tile.own_rows), range(tile.own_tokens)
    row_lanes, pairs = TILE_ROWS // tile.own_rows, tile.own_rows // 2
    token_lanes, pieces = PROMPT_LANES // row_lanes, packing.columns // PIECE
    kept = "vec4<f16>" if tile.f16 else "vec4f"
    cases = []
    for number in range(pieces):
        code = Statements()
        piece = Slab.in_panel(packing, code).piece(number)
        for quad in range(4):
            code.add(f"unpacked[own + {quad * TILE_ROWS}u] = {kept}({piece.weights(quad)});")
        cases.append(f"{f'case {number}u' if number else 'default'}: {{ {code} }}")
    products = (f"s{r}_{t} = mad(w{r}, a{t}, s{r}_{t});" for t in tokens for r in rows)
    results = (
        f"finish(tile, tile.first + token + {t * token_lanes}u, 2u * (row + {r * row_lanes}u), "
        f"vec2f(s{r}_{t}, s{r + pairs}_{t}));"
        for t in tokens
        for r in range(pairs)
    )
    loads = range(8 * tile.tokens // PROMPT_LANES)
    text = f"""
    var<storage> weights: array<u32>;
    var<workgroup> unpacked: array<{kept}, {8 * TILE_ROWS}>;
    // A ninth quad for each token spreads them over the memory's banks.
    var<workgroup> activations: array<vec4f, {9 * tile.tokens}>;
    {_shared(packing, tile.tokens)}

    fn run(group: vec3u) {{
      let tile = own_tile(group, {TILE_ROWS}u);
      if tile.first >= tile.end {{ return; }}
      load_levels();
      let start = start_of(tile, lane % {TILE_ROWS}u);
      let half = lane / {TILE_ROWS}u;
      let own = half * {4 * TILE_ROWS}u + lane % 2u * {TILE_ROWS // 2}u + lane % {TILE_ROWS}u / 2u;
      let row = lane % {row_lanes}u;
      let token = lane / {row_lanes}u;
      let loaded = tile.first + lane / 8u;
      {each("let x# = min(loaded + 16u * #u, tile.end - 1u) * (p.x_stride / 4u);", loads)}
      {" ".join(f"var s{r}_{t} = 0.0;" for t in tokens for r in rows)}
      for (var strip = 0u; strip < p.slabs * {pieces // 2}u; strip++) {{
        let at = start + strip / {pieces // 2}u * {packing.words * PANEL_ROWS}u;
        switch strip % {pieces // 2}u * 2u + half {{ {" ".join(cases)} }}
        let column = 8u * strip + lane % 8u;
        {each("activations[lane + lane / 8u + 144u * #u] = x[x# + column];", loads)}
        workgroupBarrier();
        for (var quad = 0u; quad < 8u; quad++) {{
          {each(f"let w# = vec4f(unpacked[quad * {TILE_ROWS}u + row + #u * {row_lanes}u]);", rows)}
          {each(f"let a# = activations[(token + #u * {token_lanes}u) * 9u + quad];", tokens)}
          {" ".join(products)}
        }}
        workgroupBarrier();
      }}
      {" ".join(results)}
    }}"""
    return Kernel(f"matmul_{packing.format.name}", PROMPT_LANES, text)
