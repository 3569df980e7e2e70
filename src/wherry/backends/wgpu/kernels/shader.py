"""Makes a whole shader of a kernel's WGSL, and holds the functions that several kernels share.

A kernel defines `fn run(group: vec3u)`, and may read `lane`. It declares its buffers with no
binding numbers. Each `p.name` in it is a whole number, and each `f.name` a float, given by the
dispatch. Sizes are such arguments wherever speed allows, so that models share their kernels.

WGSL promises that workgroup memory starts as zeros, but Mesa's does not, so no kernel relies on it.
"""

import re
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple, get_args

from wherry.graph import ops

ACTIVATIONS = get_args(ops.ActivationKind)
# Lower than any score. Metal compiles as if there were no infinity.
HIDDEN = "-1e30"
_BUFFER = re.compile(r"var<storage(, read_write)?> (\w+)")


class Features(NamedTuple):
    """What an adapter has beyond WebGPU's base."""

    subgroups: bool = False
    f16: bool = False


class Kernel:
    def __init__(self, name: str, lanes: int, text: str) -> None:
        self.name = name
        # Whether it writes each.
        self.buffers = {name: bool(writes) for writes, name in _BUFFER.findall(text)}
        # The first group's place comes first, since a large grid is cut into several dispatches.
        self.integers, self.floats = (
            sorted(set(re.findall(rf"\b{struct}\.([a-z_]+)", text))) for struct in "pf"
        )
        members = [f"{name}: u32" for name in self.integers]
        members += (f"{name}: f32" for name in self.floats)
        bindings = count(1)
        text = _BUFFER.sub(lambda found: f"@group(0) @binding({next(bindings)}) {found[0]}", text)
        builtins, own_lane = "@builtin(local_invocation_index) index: u32", "lane = index;"
        if "subgroup" in text:
            builtins, own_lane = _SUBGROUP_BUILTINS, _SUBGROUP_LANE
            text += "var<private> subgroup_size: u32;"
        self.source = f"""{"enable f16;" * bool(re.search(r"<f16>", text))}
            struct Arguments {{ origin: vec3u, {", ".join(members)} }}
            @group(0) @binding(0) var<uniform> p: Arguments;
            const LANES = {lanes}u;
            var<private> lane: u32;
            {_FLOAT.sub("p.", text)}
            @compute @workgroup_size({lanes})
            fn main(@builtin(workgroup_id) group: vec3u, {builtins}) {{
              {own_lane}
              run(group + p.origin);
            }}"""


_FLOAT = re.compile(r"\bf\.(?=[a-z_])")
_SUBGROUP_BUILTINS = (
    "@builtin(subgroup_id) own: u32, @builtin(subgroup_size) size: u32, "
    "@builtin(subgroup_invocation_id) rank: u32"
)
# Nothing says how a driver deals a workgroup's lanes into subgroups, so they are numbered by those.
_SUBGROUP_LANE = "subgroup_size = size; lane = own * size + rank;"


class Statements:
    """Straight-line code, in which each expression is computed once."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, str] = {}

    def let(self, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = name = f"v{len(self._names)}"
            self._lines.append(f"let {name} = {expression};")
        return self._names[expression]

    def add(self, statement: str) -> None:
        self._lines.append(statement)

    def __str__(self) -> str:
        return "\n".join(self._lines)


def each(template: str, numbers: Iterable[int]) -> str:
    """Unrolls a loop, with `#` as its counter. wgpu's guards on loops keep them rolled."""
    return "\n".join(template.replace("#", str(number)) for number in numbers)


def reductions(features: Features) -> str:
    """The functions `workgroup_sum` and `workgroup_max`, which all lanes must call together."""
    text = "var<workgroup> reduced: array<f32, LANES>;"
    for name, join in (("sum", "{} + {}"), ("max", "max({}, {})")):
        if features.subgroups:
            gather = f"""
                let own = subgroup{"Add" if name == "sum" else "Max"}(value);
                if lane % subgroup_size == 0u {{ reduced[lane] = own; }}
                let stride = subgroup_size;"""
        else:
            gather = f"""
                reduced[lane] = value;
                workgroupBarrier();
                let stride = 16u;
                if lane % stride == 0u {{
                  var own = value;
                  {each(f"own = {join.format('own', 'reduced[lane + #u]')};", range(1, 16))}
                  reduced[lane] = own;
                }}"""
        text += f"""
            fn workgroup_{name}(value: f32) -> f32 {{
              {gather}
              workgroupBarrier();
              var total = reduced[0];
              for (var n = stride; n < LANES; n += stride) {{
                total = {join.format("total", "reduced[n]")};
              }}
              workgroupBarrier();
              return total;
            }}"""
    return text


SIGMOID = "fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exp(-select(x, -80.0, x < -80.0))); }"
_FORMULAS: dict[ops.ActivationKind, str] = {
    "identity": "x",
    "silu": "x * sigmoid(x)",
    "gelu": "x * normal_cdf(x)",
    "gelu_tanh": "x * sigmoid((x + 0.044715 * x * x * x) * 1.5957691216057308)",
    # Metal's own tanh gives no number for large arguments.
    "tanh": "2.0 * sigmoid(2.0 * x) - 1.0",
    "sigmoid": "sigmoid(x)",
    "relu_squared": "x * select(x, 0.0, x < 0.0)",
    "capped_silu": f"min(x, {ops.SILU_CAP}) * sigmoid(min(x, {ops.SILU_CAP}) * "
    f"{ops.CAPPED_SILU_SLOPE})",
}
_CASES = (f"case {n}u: {{ return {_FORMULAS[kind]}; }}" for n, kind in enumerate(ACTIVATIONS))
ACTIVATION = f"""
    {SIGMOID}

    // Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of erf.
    fn normal_cdf(x: f32) -> f32 {{
      let t = 1.0 / (1.0 + 0.23164189 * abs(x));
      let series = 0.254829592 + t * (-0.284496736 + t * (1.421413741
        + t * (-1.453152027 + t * 1.061405429)));
      let tail = 0.5 * t * series * exp(-min(0.5 * x * x, 80.0));
      return select(1.0 - tail, tail, x < 0.0);
    }}

    fn activated(x: f32) -> f32 {{
      switch p.activation {{ {" ".join(_CASES)} default: {{ return x; }} }}
    }}

    fn factor(times: f32) -> f32 {{
      let capped = clamp(times, -{ops.SILU_CAP}, {ops.SILU_CAP}) + 1.0;
      return select(times, capped, p.activation == {ACTIVATIONS.index("capped_silu")}u);
    }}"""
