"""The recurrent ops. A lane keeps its part of the state in registers, and goes token by token.

The first side of each grid is the step's chunks.
"""

from functools import cache

from wherry.backends.batch import RUN_FIELDS
from wherry.backends.wgpu.kernels.pages import Segments
from wherry.backends.wgpu.kernels.shader import SIGMOID, Kernel, each
from wherry.graph.ops import DELTA_EPSILON
from wherry.units import ceil_div

CONVOLVED_COLUMNS, DELTA_COLUMNS, _DELTA_PARTS = 64, 16, 8


def _shared(segments: Segments) -> str:
    return f"""
    var<storage> inputs: array<u32>;
    var<storage> x: array<f32>;
    var<storage, read_write> out: array<f32>;
    {segments.access("f32", 4, writes=True)}
    {SIGMOID}

    struct Chunk {{ row: u32, length: u32, known: u32, start: u32, page: u32, draft_page: u32 }}

    fn chunk_at(number: u32) -> Chunk {{
      let at = p.runs + number * {RUN_FIELDS}u;
      return Chunk({each("inputs[at + #u],", range(RUN_FIELDS))});
    }}

    fn saves(chunk: Chunk, done: u32) -> bool {{
      return done == chunk.known || done == chunk.length;
    }}

    fn page_after(chunk: Chunk, done: u32) -> u32 {{
      return select(chunk.draft_page, chunk.page, done == chunk.known);
    }}"""


@cache
def causal_conv1d(taps: int, segments: Segments) -> Kernel:
    """A lane has one channel."""
    past = range(taps - 1)
    text = f"""
    var<storage> taps: array<f32>;
    {_shared(segments)}

    fn run(group: vec3u) {{
      let chunk = chunk_at(group.x);
      let column = group.y * LANES + lane;
      if chunk.length == 0u || column >= p.width {{ return; }}
      let own = p.offset + column;
      {each(f"let tap# = taps[column * {taps}u + #u];", range(taps))}
      {each("var x# = select(load(chunk.page, own + #u * p.width), 0.0, chunk.start == 0u);", past)}
      for (var n = 0u; n < chunk.length; n++) {{
        let at = (chunk.row + n) * p.out_stride + column;
        let x{taps - 1} = x[at];
        let sum = 0.0 {each("+ tap# * x#", range(taps))};
        out[at] = select(sum, sum * sigmoid(sum), p.has_silu != 0u);
        {" ".join(f"x{n} = x{n + 1};" for n in past)}
        if saves(chunk, n + 1u) {{
          {each("store(page_after(chunk, n + 1u), own + #u * p.width, x#);", past)}
        }}
      }}
    }}"""
    return Kernel("causal_conv1d", CONVOLVED_COLUMNS, text)


@cache
def gated_delta_net(size: int, segments: Segments) -> Kernel:
    """The grid goes on with heads and runs of columns. A lane has some rows of one column.

    The state's answers to the key and to the query both come from the old state, so that a token
    takes one barrier.
    """
    rows, parts = range(ceil_div(size, _DELTA_PARTS)), range(_DELTA_PARTS)
    text = f"""
    var<storage> alpha: array<f32>;
    var<storage> beta: array<f32>;
    // For each head, its rate and its bias.
    var<storage> constants: array<vec2f>;
    // Tokens use the two halves in turn.
    var<workgroup> answers: array<vec2f, 2u * LANES>;
    var<workgroup> products: array<vec3f, {2 * _DELTA_PARTS}>;
    {_shared(segments)}

    fn softplus(x: f32) -> f32 {{
      let small = exp(-min(abs(x), 80.0));
      // A GPU's logarithm is coarse near one.
      let series = small * (1.0 - small * (0.5 - small / 3.0));
      return max(x, 0.0) + select(log(1.0 + small), series, small < 0.02);
    }}

    fn run(group: vec3u) {{
      let chunk = chunk_at(group.x);
      if chunk.length == 0u {{ return; }}
      let head = group.y;
      let column = group.z * {DELTA_COLUMNS}u + lane % {DELTA_COLUMNS}u;
      let part = lane / {DELTA_COLUMNS}u;
      let own = p.offset + (head * {size}u + part) * {size}u + column;
      {each(f"let has# = part + #u * {_DELTA_PARTS}u < {size}u;", rows)}
      {each("var s# = 0.0;", rows)}
      if chunk.start != 0u && column < {size}u {{
        {each(f"if has# {{ s# = load(chunk.page, own + #u * {_DELTA_PARTS * size}u); }}", rows)}
      }}
      for (var n = 0u; n < chunk.length; n++) {{
        let token = chunk.row + n;
        let query = token * p.x_stride + head / p.repeats % p.key_heads * {size}u + part;
        let key = query + p.key_heads * {size}u;
        {each(f"let q# = select(0.0, x[query + #u * {_DELTA_PARTS}u], has#);", rows)}
        {each(f"let k# = select(0.0, x[key + #u * {_DELTA_PARTS}u], has#);", rows)}
        let turn = n % 2u;
        answers[turn * LANES + lane] = vec2f() {each("+ s# * vec2f(q#, k#)", rows)};
        if lane % {DELTA_COLUMNS}u == 0u {{
          products[turn * {_DELTA_PARTS}u + part] =
            vec3f() {each("+ vec3f(q# * q#, k# * k#, q# * k#)", rows)};
        }}
        workgroupBarrier();
        let first = turn * LANES + lane % {DELTA_COLUMNS}u;
        var answer = vec2f() {each(f"+ answers[first + #u * {DELTA_COLUMNS}u]", parts)};
        let dots = vec3f() {each(f"+ products[turn * {_DELTA_PARTS}u + #u]", parts)};
        let units = inverseSqrt(dots.xy + {DELTA_EPSILON});
        let gate = token * p.alpha_stride + head;
        let decay = exp(max(constants[head].x * softplus(alpha[gate] + constants[head].y), -100.0));
        answer *= units * decay;
        let value = x[token * p.x_stride + (2u * p.key_heads + head) * {size}u + column];
        let change = (value - answer.y) * sigmoid(beta[gate]) * units.y;
        {each("s# = s# * decay + k# * change;", rows)}
        if part == 0u && column < {size}u {{
          let y = answer.x + dots.z * units.x * change;
          out[token * p.out_stride + head * {size}u + column] = y * {size**-0.5};
        }}
        if saves(chunk, n + 1u) && column < {size}u {{
          let page = page_after(chunk, n + 1u);
          {each(f"if has# {{ store(page, own + #u * {_DELTA_PARTS * size}u, s#); }}", rows)}
        }}
      }}
    }}"""
    return Kernel("gated_delta_net", DELTA_COLUMNS * _DELTA_PARTS, text)
