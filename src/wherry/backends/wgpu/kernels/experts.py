"""Sends tokens to their experts, and brings the results back.

An *assignment* is one expert for one token. Assignments are sorted by expert, and a matmul's tile
of tokens never spans two experts.
"""

from functools import cache

from wherry.backends.wgpu.kernels.rows import PART_COLUMNS
from wherry.backends.wgpu.kernels.shader import HIDDEN, SIGMOID, Features, Kernel, reductions

# After their number, a record for each tile: its expert, its first row, and that expert's end.
TILE_FIELDS = 3


@cache
def route(features: Features, experts: int) -> Kernel:
    """The grid is tokens. An expert's rank is the number that beat it. The lower wins a tie."""
    text = f"""
    var<storage> inputs: array<u32>;
    var<storage> scores: array<f32>;
    var<storage> bias: array<f32>;
    var<storage, read_write> chosen: array<u32>;
    var<storage, read_write> shares: array<f32>;
    var<workgroup> own: array<f32, {experts}>;
    var<workgroup> best: array<u32, {experts}>;
    {reductions(features)}
    {SIGMOID}

    fn weight(token: u32, expert: u32, peak: f32) -> f32 {{
      let score = scores[token * p.scores_stride + expert];
      if p.is_sigmoid != 0u {{ return sigmoid(score); }}
      return exp(score - peak);
    }}

    fn run(group: vec3u) {{
      if group.x >= inputs[p.count] {{ return; }}
      for (var n = lane; n < {experts}u; n += LANES) {{
        own[n] = scores[group.x * p.scores_stride + n];
        if p.is_sigmoid != 0u {{ own[n] = sigmoid(own[n]) + bias[n]; }}
        // Scores that are not numbers would leave some ranks unfilled.
        best[n] = n;
      }}
      workgroupBarrier();
      var peak = {HIDDEN};
      for (var n = lane; n < {experts}u; n += LANES) {{
        var rank = 0u;
        for (var rival = 0u; rival < {experts}u; rival++) {{
          rank += u32(own[rival] > own[n] || (own[rival] == own[n] && rival < n));
        }}
        best[rank] = n;
        peak = max(peak, own[n]);
      }}
      peak = workgroup_max(peak);
      var total = 0.0;
      for (var n = lane; n < select({experts}u, p.used, p.normalizes != 0u); n += LANES) {{
        total += weight(group.x, best[n], peak);
      }}
      total = select(workgroup_sum(total) + 1e-20, 1.0, p.is_sigmoid > p.normalizes);
      if lane < p.used {{
        chosen[group.x * p.used + lane] = best[lane];
        shares[group.x * p.used + lane] = weight(group.x, best[lane], peak) / total;
      }}
    }}"""
    return Kernel("route", 128, text)


@cache
def sort_by_expert(experts: int) -> Kernel:
    """One workgroup gives each assignment a row, and each row its token.

    The order within an expert is left to chance, since no row's result depends on its place.
    """
    text = f"""
    var<storage> inputs: array<u32>;
    var<storage> chosen: array<u32>;
    var<storage, read_write> rows: array<u32>;
    var<storage, read_write> tokens: array<u32>;
    var<storage, read_write> tiles: array<u32>;
    var<workgroup> sizes: array<atomic<u32>, {experts}>;
    var<workgroup> starts: array<u32, {experts}>;

    fn run(group: vec3u) {{
      let count = inputs[p.count];
      for (var n = lane; n < {experts}u; n += LANES) {{ atomicStore(&sizes[n], 0u); }}
      workgroupBarrier();
      for (var n = lane; n < count; n += LANES) {{ rows[n] = atomicAdd(&sizes[chosen[n]], 1u); }}
      workgroupBarrier();
      for (var expert = lane; expert < {experts}u; expert += LANES) {{
        var start = 0u;
        var tile = 0u;
        for (var n = 0u; n < expert; n++) {{
          let size = atomicLoad(&sizes[n]);
          start += size;
          tile += (size + p.tile - 1u) >> countTrailingZeros(p.tile);
        }}
        starts[expert] = start;
        let end = start + atomicLoad(&sizes[expert]);
        for (var first = start; first < end; first += p.tile) {{
          let at = 1u + tile * {TILE_FIELDS}u;
          tiles[at] = expert;
          tiles[at + 1u] = first;
          tiles[at + 2u] = end;
          tile++;
        }}
        if expert == {experts - 1}u {{ tiles[0] = tile; }}
      }}
      workgroupBarrier();
      for (var n = lane; n < count; n += LANES) {{
        let row = starts[chosen[n]] + rows[n];
        rows[n] = row;
        tokens[row] = n / p.used;
      }}
    }}"""
    return Kernel("sort_by_expert", 256, text)


@cache
def moe_combine() -> Kernel:
    """The grid is tokens by parts."""
    text = """
    var<storage> inputs: array<u32>;
    var<storage> x: array<f32>;
    var<storage> rows: array<u32>;
    var<storage> shares: array<f32>;
    var<storage, read_write> out: array<f32>;

    fn run(group: vec3u) {
      let column = group.y * LANES + lane;
      if group.x >= inputs[p.count] || column >= p.width { return; }
      var total = 0.0;
      for (var n = group.x * p.used; n < (group.x + 1u) * p.used; n++) {
        total += x[rows[n] * p.out_stride + column] * shares[n];
      }
      out[group.x * p.out_stride + column] = total;
    }"""
    return Kernel("moe_combine", PART_COLUMNS, text)
