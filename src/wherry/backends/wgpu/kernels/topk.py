"""Makes each row's record of its top logits."""

from functools import cache

from wherry.backends.gpu.top_logits import FROM_A_PILE, LENGTH, PILES, RECORD
from wherry.backends.wgpu.kernels.shader import Kernel, each


@cache
def topk() -> Kernel:
    """The grid is rows, and a lane has one pile.

    Scores are compared as integers, since a driver may assume that every float is a number.
    """
    kept, last = range(FROM_A_PILE), FROM_A_PILE
    sinking = (
        f"if best[{n}].x > best[{n - 1}].x {{ let up = best[{n}]; best[{n}] = best[{n - 1}]; "
        f"best[{n - 1}] = up; }}"
        for n in range(last, 0, -1)
    )
    text = f"""
    var<storage> inputs: array<u32>;
    var<storage> logits: array<i32>;
    var<storage, read_write> records: array<i32>;
    var<workgroup> found: array<vec2i, {PILES * FROM_A_PILE}>;
    var<workgroup> floor: atomic<i32>;
    // A pile's best keys with their ids, and the best that is left out.
    var<private> best: array<vec2i, {last + 1}>;
    const INFINITY = 0x7f800000;

    // It turns a float's bits into a key that sorts as the float does, and back.
    fn flipped(bits: i32) -> i32 {{ return bits ^ ((bits >> 31u) & 0x7fffffff); }}

    fn offer(bits: i32, id: u32) {{
      // What is not a number comes first, so that the sampler sees it.
      let key = select(flipped(bits), INFINITY, (bits & 0x7fffffff) > INFINITY);
      if key > best[{last}].x && id < p.width {{
        best[{last}] = vec2i(key, i32(id));
        {" ".join(sinking)}
      }}
    }}

    fn run(group: vec3u) {{
      if group.x >= inputs[p.count] {{ return; }}
      let least = flipped(INFINITY - 0x80000000);
      if lane == 0u {{ atomicStore(&floor, least); }}
      {each("best[#] = vec2i(least - 1, i32(p.width + #u * LANES + lane));", range(last + 1))}
      let row = group.x * p.logits_stride;
      for (var id = lane; id < p.width; id += 4u * LANES) {{
        {each("let bits# = logits[row + min(id + #u * LANES, p.width - 1u)];", range(4))}
        {each("offer(bits#, id + #u * LANES);", range(4))}
      }}
      {each("found[#u * LANES + lane] = best[#];", kept)}
      workgroupBarrier();
      atomicMax(&floor, best[{last}].x);
      {each("var place# = 0u;", kept)}
      for (var n = 0u; n < {PILES * FROM_A_PILE}u; n++) {{
        let rival = found[n];
        {each("place# += u32(rival.x + i32(rival.y < best[#].y) > best[#].x);", kept)}
      }}
      let at = group.x * {RECORD}u;
      {each("write(at, place#, best[#]);", kept)}
      workgroupBarrier();
      if lane == 0u {{ records[at + {2 * LENGTH}u] = flipped(atomicLoad(&floor)); }}
    }}

    fn write(at: u32, place: u32, own: vec2i) {{
      if place < {LENGTH}u {{
        records[at + place] = flipped(own.x);
        records[at + {LENGTH}u + place] = bitcast<i32>(f32(own.y));
      }}
    }}"""
    return Kernel("topk", PILES, text)
