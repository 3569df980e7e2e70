"""The two thin matmuls of LoRA, for rows that may each have another adapter.

The grids are spans, by the parts of a matmul, by pieces of its inputs or of its outputs.
"""

from functools import cache

from wherry.backends.adapters import PANEL_OUTPUTS
from wherry.backends.gpu.adapters import ADAPTER_SPAN_FIELDS, MOST_PARTS, PART_FIELDS, SPLITS
from wherry.backends.wgpu.kernels.shader import Kernel, each

# A span's rows are the four numbers of a vector.
SPAN_ROWS, OUTPUTS = 4, 128
# The lanes that share out one rank's inputs, and the ranks that a workgroup has at once.
_SHARERS, _RANKS = 16, 16
_SHARED = f"""
    var<storage> inputs: array<u32>;
    var<storage> held: array<u32>;
    var<storage> parts: array<u32>;

    // `matrix` counts 16-bit floats.
    struct Span {{ first: u32, count: u32, matrix: u32, rank: u32 }}

    fn own_span(group: vec3u, matrix: u32) -> Span {{
      let at = p.spans + group.x * {ADAPTER_SPAN_FIELDS}u;
      let record = (inputs[at + 2u] + parts[group.y * {PART_FIELDS}u]) / 4u;
      let start = inputs[at + 2u] + held[record + 2u * matrix];
      return Span(inputs[at], inputs[at + 1u], start / 2u, held[record + 4u]);
    }}

    fn weight(at: u32) -> f32 {{
      let pair = unpack2x16float(held[at / 2u]);
      return select(pair.x, pair.y, at % 2u != 0u);
    }}

    fn inner_start(token: u32, part: u32) -> u32 {{
      return (token * {MOST_PARTS}u + part) * {SPLITS}u * p.most_rank;
    }}"""


@cache
def lora_down() -> Kernel:
    rows = range(SPAN_ROWS)
    text = f"""
    var<storage> x: array<f32>;
    var<storage, read_write> inner: array<f32>;
    var<workgroup> shares: array<vec4f, LANES>;
    {_SHARED}

    fn run(group: vec3u) {{
      let span = own_span(group, 0u);
      if span.count == 0u {{ return; }}
      {each("let row# = (span.first + min(#u, span.count - 1u)) * p.x_stride;", rows)}
      let sharer = lane % {_SHARERS}u;
      for (var first = 0u; first < span.rank; first += {_RANKS}u) {{
        let r = min(first + lane / {_SHARERS}u, span.rank - 1u);
        var sums = vec4f();
        for (var n = group.z * {_SHARERS}u + sharer; n < p.width; n += {SPLITS * _SHARERS}u) {{
          let own = vec4f(x[row0 + n], x[row1 + n], x[row2 + n], x[row3 + n]);
          sums += weight(span.matrix + r * p.width + n) * own;
        }}
        shares[lane] = sums;
        workgroupBarrier();
        if sharer < span.count && first + lane / {_SHARERS}u < span.rank {{
          var total = vec4f();
          {each("total += shares[lane - sharer + #u];", range(_SHARERS))}
          let at = inner_start(span.first + sharer, group.y) + group.z * p.most_rank;
          inner[at + r] = total[sharer];
        }}
        workgroupBarrier();
      }}
    }}"""
    return Kernel("lora_down", _SHARERS * _RANKS, text)


@cache
def lora_up() -> Kernel:
    text = f"""
    var<storage> inner: array<f32>;
    var<storage> residual: array<f32>;
    var<storage, read_write> changes: array<f32>;
    var<workgroup> factors: array<vec4f, LANES>;
    {_SHARED}

    fn factor(span: Span, part: u32, row: u32, r: u32) -> f32 {{
      let at = inner_start(span.first + min(row, span.count - 1u), part) + r;
      return {" + ".join(f"inner[at + {n}u * p.most_rank]" for n in range(SPLITS))};
    }}

    fn run(group: vec3u) {{
      let span = own_span(group, 1u);
      let part = group.y * {PART_FIELDS}u;
      let width = parts[part + 3u];
      if span.count == 0u || group.z * LANES >= width {{ return; }}
      let at = min(group.z * LANES + lane, width - 1u);
      let start = span.matrix + at / {PANEL_OUTPUTS}u * span.rank * {PANEL_OUTPUTS}u;
      var sums = vec4f();
      for (var first = 0u; first < span.rank; first += LANES) {{
        if first + lane < span.rank {{
          {each("let own# = factor(span, group.y, #u, first + lane);", range(SPAN_ROWS))}
          factors[lane] = vec4f(own0, own1, own2, own3);
        }}
        workgroupBarrier();
        for (var r = first; r < min(span.rank, first + LANES); r++) {{
          sums += weight(start + r * {PANEL_OUTPUTS}u + at % {PANEL_OUTPUTS}u) * factors[r - first];
        }}
        workgroupBarrier();
      }}
      if group.z * LANES + lane >= width {{ return; }}
      for (var row = 0u; row < span.count; row++) {{
        let token = span.first + row;
        var y = sums[row];
        if p.has_residual != 0u {{ y += residual[token * p.residual_stride + at]; }}
        changes[token * p.changes_stride + parts[part + 1u] + at * parts[part + 2u]] = y;
      }}
    }}"""
    return Kernel("lora_up", OUTPUTS, text)
