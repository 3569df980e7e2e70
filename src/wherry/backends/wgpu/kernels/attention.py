"""Paged attention with an online softmax.

A *row* is one query head of one token. A *team* of 16 lanes has four rows and a share of the keys.
For scores, each lane takes one slot of some pages; for values, some columns of the head. A long
context is split into *parts* among workgroups, whose results `merge_parts` joins.
"""

from functools import cache
from typing import NamedTuple

from wherry.backends.gpu.inputs import SPAN_FIELDS
from wherry.backends.wgpu.kernels.pages import Head, Segments
from wherry.backends.wgpu.kernels.shader import HIDDEN, Features, Kernel, each, reductions
from wherry.protocol.step import CACHE_BLOCK, PAGE_TOKENS
from wherry.units import ceil_div, power_of_two, round_up

MOST_PARTS, _TEAMS, _BLOCK_QUADS = 128, 8, CACHE_BLOCK // 4
# The queries take at most half of a workgroup's memory, and no more than this.
_QUERY_BYTES = 16384


class AttentionTile(NamedTuple):
    # Its teams are these many with different rows, times these many with different keys.
    row_teams: int
    key_teams: int
    # That a team takes in one round.
    pages: int

    @classmethod
    def of(cls, head: Head, gqa_ratio: int, workgroup_bytes: int, is_long: bool) -> "AttentionTile":
        room = min(_QUERY_BYTES, workgroup_bytes // 2) // (16 * power_of_two(head.size))
        most = max(1, min(_TEAMS, room))
        if is_long:
            return cls(most, 1, 4)
        teams = power_of_two(ceil_div(gqa_ratio, 4), 1, most)
        return cls(teams, _TEAMS // teams, 2)

    @property
    def rows(self) -> int:
        return 4 * self.row_teams

    @property
    def keys(self) -> int:
        """The keys that a workgroup takes in one round."""
        return self.key_teams * self.pages * PAGE_TOKENS


def records_bytes(head: Head) -> int:
    """A workgroup's records. Each is a row's weighted values, its peak and its total weight."""
    return 4 * _TEAMS * 16 * (head.quads + 1)


def _shared(head: Head) -> str:
    return f"""
    var<storage> inputs: array<u32>;
    var<storage> sinks: array<f32>;
    var<storage, read_write> out: array<f32>;

    struct Span {{
      first_row: u32, length: u32, start: u32, end: u32, block: u32, block_end: u32, table: u32
    }}

    fn span_at(number: u32) -> Span {{
      let at = p.spans + number * {SPAN_FIELDS}u;
      return Span({each("inputs[at + #u],", range(SPAN_FIELDS))});
    }}

    fn record_of(span: u32, head: u32, row: u32, part: u32) -> u32 {{
      return (((span * p.heads + head) * p.span_rows + row) * p.parts + part) * {head.quads + 1}u;
    }}

    fn write(span: Span, head: u32, row: u32, quad: u32, mixed: vec4f, peak: f32, total: f32) {{
      let own = head * p.gqa_ratio + row % p.gqa_ratio;
      let y = mixed / (total + exp(clamp(sinks[own] - peak, -100.0, 80.0)));
      let at = (span.first_row + row / p.gqa_ratio) * p.out_stride + own * {head.size}u + 4u * quad;
      {each(f"if 4u * quad + #u < {head.size}u {{ out[at + #u] = y[#]; }}", range(4))}
    }}"""


@cache
def paged_attention(head: Head, tile: AttentionTile, segments: Segments) -> Kernel:
    """The grid is spans, by key heads and runs of rows, by splits of the context."""
    quads, pages, teams = head.quads, range(tile.pages), tile.row_teams * tile.key_teams
    padded, own_quads = round_up(quads, _BLOCK_QUADS), range(ceil_div(quads, PAGE_TOKENS))
    numbers, scale = "vec4f(unpack2x16float(bits.x), unpack2x16float(bits.y))", "1.0"
    if head.is_bytes:
        numbers = "vec4f(unpack4xI8(bits))"
        word = f"load(place, half + ({quads}u + block / 2u) * {PAGE_TOKENS}u + slot)"
        scale = f"unpack2x16float({word})[block % 2u]"
    same_keys = PAGE_TOKENS * tile.row_teams
    joining = "return own;"
    if tile.key_teams > 1:
        others = f"peaks[lane % {same_keys}u + #u * {same_keys}u]"
        joining = f"""
            workgroupBarrier();
            peaks[lane] = own;
            workgroupBarrier();
            var sum = vec4f();
            var top = own;
            {each(f"sum += {others}; top = max(top, {others});", range(tile.key_teams))}
            return select(sum, top, is_peak);"""
    scoring = "".join(
        f"""{{
          let at = own_queries + 4u * ({_BLOCK_QUADS}u * block + {n}u);
          let query = mat4x4f({each("turned[at + #u],", range(4))});
          let quad = min({_BLOCK_QUADS}u * block + {n}u, {quads - 1}u);
          let key = keys + quad * {PAGE_TOKENS}u + slot;
          {each("dots# += query * quad_at(place#, key);", pages)}
        }}"""
        for n in range(min(quads, _BLOCK_QUADS))
    )
    mixing = each(
        f"""{{
          let quad = min(slot + {PAGE_TOKENS}u * #u, {quads - 1}u);
          let value = quad_at(place, values + n * {quads}u + quad)
            * scale_at(place, values, n, quad / {_BLOCK_QUADS}u);
          mixed# += mat4x4f(value * weight.x, value * weight.y, value * weight.z, value * weight.w);
        }}""",
        own_quads,
    )
    each_page = "".join(
        f"""{{
          let place = place{page};
          let seen = end - min(end, (first + {page}u) * {PAGE_TOKENS}u);
          for (var n = 0u; n < min(seen, {PAGE_TOKENS}u); n++) {{
            let weight = weights[{page}u * LANES + lane - slot + n];
            total += weight;
            {mixing}
          }}
        }}"""
        for page in pages
    )
    text = f"""
    var<storage> queries: array<vec4f>;
    var<storage, read_write> records: array<vec4f>;
    // For each team's rows, a vector for each column.
    var<workgroup> turned: array<vec4f, {tile.row_teams * 4 * padded}>;
    var<workgroup> peaks: array<vec4f, LANES>;
    var<workgroup> weights: array<vec4f, {tile.pages}u * LANES>;
    {head.access(segments, writes=False)}
    {_shared(head)}

    fn quad_at(place: u32, at: u32) -> vec4f {{ let bits = load(place, at); return {numbers}; }}
    fn scale_at(place: u32, half: u32, slot: u32, block: u32) -> f32 {{ return {scale}; }}

    fn query_at(span: Span, head: u32, wanted: u32, quad: u32) -> vec4f {{
      if quad >= {quads}u {{ return vec4f(); }}
      let row = min(wanted, span.length * p.gqa_ratio - 1u);
      let own = (span.first_row + row / p.gqa_ratio) * p.heads + head;
      return queries[(own * p.gqa_ratio + row % p.gqa_ratio) * {quads}u + quad];
    }}

    // A key that a row does not see gets a score that has no weight.
    fn masked(scores: vec4f, key: u32, indexes: vec4u, bounds: vec3u) -> vec4f {{
      let age = vec4i(indexes) - i32(key);
      let is_known = (age >= vec4i(-i32(p.ahead))) | vec4(key < bounds.z);
      let is_there = bounds.x <= key && key < bounds.y;
      let is_seen = (age < vec4i(i32(p.window))) & is_known & vec4(is_there);
      var own = scores;
      if f.cap != 0.0 {{ own = tanh(clamp(scores / f.cap, vec4f(-15.0), vec4f(15.0))) * f.cap; }}
      return select(vec4f({HIDDEN}), own, is_seen);
    }}

    fn weight_of(scores: vec4f, peak: vec4f) -> vec4f {{
      return select(exp(max(scores - peak, vec4f(-100.0))), vec4f(), scores == vec4f({HIDDEN}));
    }}

    // The sum or the peak of a vector, over the teams that have the same rows.
    fn joined(own: vec4f, is_peak: bool) -> vec4f {{ {joining} }}

    fn finish(span: Span, at: vec3u, row: u32, quad: u32, mixed: vec4f, sums: vec2f) {{
      if lane >= {same_keys}u || row >= span.length * p.gqa_ratio || quad >= {quads}u {{
        return;
      }}
      if p.parts == 1u {{
        write(span, at.y, row, quad, mixed, sums.x, sums.y);
        return;
      }}
      let record = record_of(at.x, at.y, row, at.z);
      records[record + quad] = mixed;
      if quad == 0u {{ records[record + {quads}u] = sums.xyxy; }}
    }}

    fn run(group: vec3u) {{
      let span = span_at(group.x);
      let head = group.y % p.heads;
      let first_row = group.y / p.heads * {tile.rows}u;
      if first_row >= span.length * p.gqa_ratio {{ return; }}
      for (var n = lane; n < {tile.row_teams * padded}u; n += LANES) {{
        let row = first_row + n / {padded}u * 4u;
        let quad = n % {padded}u;
        let four = transpose(mat4x4f({each("query_at(span, head, row + #u, quad),", range(4))}));
        {each("turned[4u * n + #u] = four[#];", range(4))}
      }}
      workgroupBarrier();

      let slot = lane % {PAGE_TOKENS}u;
      let row_team = lane / {PAGE_TOKENS}u % {tile.row_teams}u;
      let team = group.z * {tile.key_teams}u + lane / {same_keys}u;
      let own_queries = row_team * {4 * padded}u;
      let own_row = first_row + 4u * row_team;
      let indexes = span.start + (own_row + vec4u(0u, 1u, 2u, 3u)) / p.gqa_ratio;
      let earliest = span.start + first_row / p.gqa_ratio + 1u;
      let latest = min((first_row + {tile.rows - 1}u) / p.gqa_ratio, span.length - 1u);
      let block_end = span.block_end * p.sees_block;
      let end = min(span.end, max(span.start + latest + p.ahead + 1u, block_end));
      let bounds = vec3u(span.block * p.is_alone, end, block_end);
      let last_page = (end - 1u) / {PAGE_TOKENS}u;
      let keys = p.offset + 2u * head * {head.half}u;
      let values = keys + {head.half}u;

      var peak = vec4f({HIDDEN});
      var total = vec4f();
      {each("var mixed# = mat4x4f();", own_quads)}
      var round = max(earliest - min(earliest, p.window), bounds.x) / {PAGE_TOKENS}u;
      for (; round <= last_page; round += p.parts * {tile.key_teams * tile.pages}u) {{
        let first = round + team * {tile.pages}u;
        {each("let place# = inputs[p.tables + span.table + min(first + #u, last_page)];", pages)}
        {each("var scores# = vec4f();", pages)}
        for (var block = 0u; block < {padded // _BLOCK_QUADS}u; block++) {{
          {each("var dots# = vec4f();", pages)}
          {scoring}
          {each("scores# += dots# * scale_at(place#, keys, slot, block);", pages)}
        }}
        let key = first * {PAGE_TOKENS}u + slot;
        {each(f"scores# = masked(scores#, key + {PAGE_TOKENS}u * #u, indexes, bounds);", pages)}
        var top = peak;
        {each("top = max(top, scores#);", pages)}
        peaks[lane] = top;
        workgroupBarrier();
        {each("top = max(top, peaks[lane - slot + #u]);", range(PAGE_TOKENS))}
        {each("weights[#u * LANES + lane] = weight_of(scores#, top);", pages)}
        let kept = weight_of(peak, top);
        peak = top;
        total *= kept;
        {"".join(each(f"mixed#[{row}] *= kept[{row}];", own_quads) for row in range(4))}
        workgroupBarrier();
        {each_page}
      }}
      let top = joined(peak, true);
      let kept = weight_of(peak, top);
      total = joined(total * kept, false);
      for (var row = 0u; row < 4u; row++) {{
        let sums = vec2f(top[row], total[row]);
        let at = vec3u(group.x, head, group.z);
        {each("let all# = joined(mixed#[row] * kept[row], false);", own_quads)}
        {each("finish(span, at, own_row + row, slot + 16u * #u, all#, sums);", own_quads)}
      }}
    }}"""
    return Kernel("paged_attention", PAGE_TOKENS * teams, text)


@cache
def merge_parts(features: Features, head: Head) -> Kernel:
    """The grid is spans by key heads by rows. Lanes go by parts, and then by runs of parts."""
    quads = head.quads
    side = power_of_two(quads, 1, MOST_PARTS)
    text = f"""
    var<storage> records: array<vec4f>;
    var<workgroup> weights: array<f32, LANES>;
    var<workgroup> sums: array<vec4f, LANES>;
    {_shared(head)}
    {reductions(features)}

    fn run(group: vec3u) {{
      let span = span_at(group.x);
      if group.z >= span.length * p.gqa_ratio {{ return; }}
      let first = record_of(group.x, group.y, group.z, 0u);
      var own = vec2f({HIDDEN}, 0.0);
      if lane < p.parts {{ own = records[first + lane * {quads + 1}u + {quads}u].xy; }}
      let peak = workgroup_max(own.x);
      let weight = exp(max(own.x - peak, -100.0));
      weights[lane] = weight;
      let total = workgroup_sum(weight * own.y);
      for (var start = 0u; start < {quads}u; start += {side}u) {{
        let quad = start + lane % {side}u;
        var mixed = vec4f();
        for (var part = lane / {side}u; part < p.parts; part += LANES / {side}u) {{
          mixed += weights[part] * records[first + part * {quads + 1}u + min(quad, {quads - 1}u)];
        }}
        sums[lane] = mixed;
        workgroupBarrier();
        if lane < {side}u && quad < {quads}u {{
          for (var n = lane + {side}u; n < LANES; n += {side}u) {{ mixed += sums[n]; }}
          write(span, group.y, group.z, quad, mixed, peak, total);
        }}
        workgroupBarrier();
      }}
    }}"""
    return Kernel("merge_parts", MOST_PARTS, text)
