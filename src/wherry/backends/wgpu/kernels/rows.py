"""The kernels that work on each row by itself."""

from functools import cache

from wherry.backends.wgpu.kernels.shader import ACTIVATION, Features, Kernel, reductions

# That a workgroup has, of a kernel that goes number by number.
PART_COLUMNS = 128
# With the last, a number is kept between `before` and `after`.
ALONE, TIMES, PLUS, CLAMP = range(4)


@cache
def elementwise() -> Kernel:
    """The grid is rows by parts. With `gathers`, the rows of `x` are those that `sources` names."""
    text = f"""
    var<storage> inputs: array<u32>;
    var<storage> sources: array<u32>;
    var<storage> x: array<f32>;
    var<storage> other: array<f32>;
    var<storage, read_write> out: array<f32>;
    {ACTIVATION}

    fn run(group: vec3u) {{
      let column = group.y * LANES + lane;
      if group.x >= inputs[p.count] || column >= p.width {{ return; }}
      var row = group.x;
      if p.gathers != 0u {{ row = sources[p.first_source + row]; }}
      let own = x[row * p.x_stride + p.x_column + select(column, 0u, p.broadcasts != 0u)];
      var y = activated(own * f.before) * f.after;
      let at = group.x * p.out_stride + column;
      if p.how == {TIMES}u {{ y *= factor(other[at]); }}
      if p.how == {PLUS}u {{ y += other[at]; }}
      if p.how == {CLAMP}u {{ y = clamp(own, f.before, f.after); }}
      out[at] = y;
    }}"""
    return Kernel("elementwise", PART_COLUMNS, text)


@cache
def norm(features: Features, lanes: int) -> Kernel:
    """The grid is rows by slices. `factors` holds the weight, and then any bias."""
    text = f"""
    var<storage> inputs: array<u32>;
    var<storage> x: array<f32>;
    var<storage> factors: array<f32>;
    var<storage, read_write> out: array<f32>;
    {reductions(features)}

    fn run(group: vec3u) {{
      if group.x >= inputs[p.count] {{ return; }}
      let at = group.x * p.out_stride + group.y * p.size;
      var mean = 0.0;
      if p.has_bias != 0u {{
        for (var n = lane; n < p.size; n += LANES) {{ mean += x[at + n]; }}
        mean = workgroup_sum(mean) / f32(p.size);
      }}
      var squares = 0.0;
      for (var n = lane; n < p.size; n += LANES) {{
        squares += (x[at + n] - mean) * (x[at + n] - mean);
      }}
      let scale = inverseSqrt(workgroup_sum(squares) / f32(p.size) + f.epsilon);
      for (var n = lane; n < p.size; n += LANES) {{
        var y = (x[at + n] - mean) * scale * factors[n];
        if p.has_bias != 0u {{ y += factors[p.size + n]; }}
        out[at + n] = y;
      }}
    }}"""
    return Kernel("norm", lanes, text)


@cache
def sandwich_norm(features: Features) -> Kernel:
    """The grid is rows. `factors` holds the weights of the first norm, and then of the second."""
    text = f"""
    var<storage> inputs: array<u32>;
    var<storage> x: array<f32>;
    var<storage> residual: array<f32>;
    var<storage> factors: array<f32>;
    var<storage, read_write> sum: array<f32>;
    var<storage, read_write> out: array<f32>;
    {reductions(features)}

    fn run(group: vec3u) {{
      if group.x >= inputs[p.count] {{ return; }}
      let at = group.x * p.out_stride;
      var squares = 0.0;
      for (var n = lane; n < p.size; n += LANES) {{ squares += x[at + n] * x[at + n]; }}
      var scale = inverseSqrt(workgroup_sum(squares) / f32(p.size) + f.first_epsilon);
      squares = 0.0;
      for (var n = lane; n < p.size; n += LANES) {{
        let y = (x[at + n] * scale * factors[n] + residual[at + n]) * f.after;
        sum[at + n] = y;
        squares += y * y;
      }}
      scale = inverseSqrt(workgroup_sum(squares) / f32(p.size) + f.second_epsilon);
      for (var n = lane; n < p.size; n += LANES) {{
        out[at + n] = sum[at + n] * scale * factors[p.size + n];
      }}
    }}"""
    return Kernel("sandwich_norm", 256, text)
