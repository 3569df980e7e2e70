"""The layout of the cache's pages, how kernels reach them, and the kernel that stores to them."""

from functools import cache
from typing import NamedTuple

from wherry.backends.gpu.pages import PAGE_UNIT
from wherry.backends.wgpu.kernels.shader import Features, Kernel, each, reductions
from wherry.graph.ops import Cache, KeyValueCache
from wherry.protocol.step import CACHE_BLOCK, PAGE_TOKENS
from wherry.units import ceil_div


class Segments(NamedTuple):
    """The cache lies in several buffers once it is larger than one binding can be."""

    number: int
    # Of all but the last.
    units: int

    def access(self, element: str, size: int, writes: bool) -> str:
        """The functions `load` and `store`, which take a page's place and an index from there."""
        each_unit, mode = PAGE_UNIT // size, ", read_write" * writes
        text = each(f"var<storage{mode}> cache#: array<{element}>;", range(self.number))
        functions = [(f"load(place: u32, at: u32) -> {element}", "return cache#[index];")]
        functions += [(f"store(place: u32, at: u32, y: {element})", "cache#[index] = y;")] * writes
        for signature, act in functions:
            body = f"let index = place * {each_unit}u + at; {each(act, [0])}"
            if self.number > 1:
                body = f"""
                    let unit = place + at / {each_unit}u;
                    let index = unit % {self.units}u * {each_unit}u + at % {each_unit}u;
                    switch unit / {self.units}u {{
                      {each(f"case #u: {{ {act} }}", range(1, self.number))}
                      default: {{ {each(act, [0])} }}
                    }}"""
            text += f"fn {signature} {{ {body} }}"
        return text


class Head(NamedTuple):
    """For each head, a page holds 16 keys and then 16 values, in *quads* of four numbers.

    Keys go quad by quad, and values token by token, as attention's lanes read them. In q8_0, each
    of the two halves ends with its scales, two to a word.
    """

    size: int
    is_bytes: bool

    @classmethod
    def of(cls, cache: KeyValueCache) -> "Head":
        return cls(cache.head_size, cache.format == "q8_0")

    @property
    def quads(self) -> int:
        return ceil_div(self.size, 4)

    @property
    def scale_words(self) -> int:
        return ceil_div(self.size, 2 * CACHE_BLOCK) * self.is_bytes

    @property
    def quad_bytes(self) -> int:
        return 4 if self.is_bytes else 8

    @property
    def half(self) -> int:
        """The length of the keys or of the values, in quads."""
        return PAGE_TOKENS * (self.quads + self.scale_words)

    def access(self, segments: Segments, writes: bool) -> str:
        return segments.access("u32" if self.is_bytes else "vec2u", self.quad_bytes, writes)


def page_bytes(cache: Cache) -> int:
    """The cache's part of a page here, where a head of an unusual size is padded."""
    if isinstance(cache, KeyValueCache):
        head = Head.of(cache)
        return 2 * cache.heads * head.half * head.quad_bytes
    return cache.page_bytes


@cache
def store_kv(features: Features, head: Head, segments: Segments) -> Kernel:
    """Applies a head's norm and RoPE. The grid is tokens by query heads, key heads and value heads.

    `norms` holds a weight for each of the three, and the angles are a cosine and a sine for a pair.
    """
    size, quads = head.size, head.quads
    packed = "vec2u(halves(y.xy), halves(y.zw))"
    scales = ""
    if head.is_bytes:
        packed = f"pack4xI8(vec4i(round(y / steps[quad / {CACHE_BLOCK // 4}u])))"
        scales = f"""
          if lane < {2 * head.scale_words}u {{
            var peak = 1e-30;
            let first = lane * {CACHE_BLOCK}u;
            for (var n = first; n < min(first + {CACHE_BLOCK}u, {size}u); n++) {{
              peak = max(peak, abs(turned[n]));
            }}
            steps[lane] = peak / 127.0;
          }}
          workgroupBarrier();
          if lane < {head.scale_words}u {{
            let both = halves(vec2f(steps[2u * lane], steps[2u * lane + 1u]));
            store(place, half + ({quads}u + lane) * {PAGE_TOKENS}u + slot, both);
          }}"""
    text = f"""
    var<storage> inputs: array<u32>;
    var<storage> queries: array<f32>;
    var<storage> keys: array<f32>;
    var<storage> values: array<f32>;
    var<storage> norms: array<f32>;
    var<storage> query_angles: array<vec2f>;
    var<storage> key_angles: array<vec2f>;
    var<storage, read_write> queries_out: array<vec4f>;
    var<workgroup> plain: array<f32, {size}>;
    var<workgroup> turned: array<f32, {4 * quads}>;
    var<workgroup> steps: array<f32, {max(1, 2 * head.scale_words)}>;
    {head.access(segments, writes=True)}
    {reductions(features)}

    // Some GPUs pack by cutting bits off, so the numbers are rounded first.
    fn halves(two: vec2f) -> u32 {{
      let bits = bitcast<vec2u>(clamp(two, vec2f(-65504.0), vec2f(65504.0)));
      let rounded = (bits + 0xfffu + ((bits >> vec2u(13u)) & vec2u(1u))) & vec2u(0xffffe000u);
      return pack2x16float(bitcast<vec2f>(rounded));
    }}

    fn run(group: vec3u) {{
      let token = group.x;
      if token >= inputs[p.count] {{ return; }}
      var kind = 0u;
      var head = group.y;
      if head >= p.query_heads {{
        kind = 1u + (head - p.query_heads) / p.heads;
        head = (head - p.query_heads) % p.heads;
      }}
      var squares = 0.0;
      for (var n = lane; n < {size}u; n += LANES) {{
        let at = head * {size}u + n;
        switch kind {{
          case 0u: {{ plain[n] = queries[token * p.queries_stride + p.queries_column + at]; }}
          case 1u: {{ plain[n] = keys[token * p.keys_stride + p.keys_column + at]; }}
          default: {{ plain[n] = values[token * p.values_stride + p.values_column + at]; }}
        }}
        squares += plain[n] * plain[n];
      }}
      if ((p.has_norms >> kind) & 1u) != 0u {{
        let epsilon = vec3f(f.queries_epsilon, f.keys_epsilon, f.values_epsilon)[kind];
        let scale = inverseSqrt(workgroup_sum(squares) / {size}.0 + epsilon);
        for (var n = lane; n < {size}u; n += LANES) {{
          plain[n] *= scale * norms[kind * {size}u + n];
        }}
      }}
      workgroupBarrier();
      let pairs = select(p.pairs, 0u, kind == 2u);
      for (var n = lane; n < {4 * quads}u; n += LANES) {{
        var y = select(0.0, plain[min(n, {size - 1}u)], n < {size}u);
        if n < 2u * pairs {{
          let is_second = select(n >= pairs, n % 2u == 1u, p.interleaved != 0u);
          let distance = select(pairs, 1u, p.interleaved != 0u);
          let at = token * pairs + select(n % pairs, n / 2u, p.interleaved != 0u);
          let angle = select(query_angles[at], key_angles[at], kind == 1u);
          let partner = plain[select(n + distance, n - distance, is_second)];
          y = y * angle.x + partner * select(-angle.y, angle.y, is_second);
        }}
        turned[n] = y;
      }}
      workgroupBarrier();
      if kind == 0u {{
        for (var quad = lane; quad < {quads}u; quad += LANES) {{
          queries_out[(token * p.query_heads + head) * {quads}u + quad] = quad_at(quad) * f.scale;
        }}
        return;
      }}
      let place = inputs[p.pages + token];
      let slot = inputs[p.slots + token];
      let half = p.offset + (2u * head + kind - 1u) * {head.half}u;
      {scales}
      for (var quad = lane; quad < {quads}u; quad += LANES) {{
        let y = quad_at(quad);
        let at = select(slot * {quads}u + quad, quad * {PAGE_TOKENS}u + slot, kind == 1u);
        store(place, half + at, {packed});
      }}
    }}

    fn quad_at(quad: u32) -> vec4f {{
      return vec4f({each("turned[4u * quad + #u],", range(4))});
    }}"""
    return Kernel("store_kv", 64, text)
