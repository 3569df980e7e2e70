"""Measures how fast an adapter reads its memory, and multiplies 32-bit floats."""

from wherry.backends.devices import Roofline
from wherry.backends.wgpu.device import Device, Dispatch
from wherry.backends.wgpu.kernels.shader import Kernel, each

_LANES, _READS, _CHAINS, _ROUNDS = 256, 16, 8, 256
_READ_BYTES, _TRIES, _LEAST_SECONDS = 1 << 29, 3, 0.05
_BUFFERS = "var<storage> source: array<vec4f>; var<storage, read_write> out: array<vec4f>;"
_READ = f"""{_BUFFERS}
    fn run(group: vec3u) {{
      let at = group.x * {_READS}u * LANES + lane;
      let total = vec4f() {each("+ source[at + #u * LANES]", range(_READS))};
      if any(total != vec4f()) {{ out[0] = total; }}
    }}"""
_MULTIPLY = f"""{_BUFFERS}
    fn run(group: vec3u) {{
      let x = source[lane];
      {each("var sum# = source[lane + #u];", range(_CHAINS))}
      for (var n = 0u; n < {_ROUNDS // 8}u; n++) {{
        {each("sum# = fma(sum#, x, x);", [*range(_CHAINS)] * 8)}
      }}
      let total = vec4f() {each("+ sum#", range(_CHAINS))};
      if any(total != vec4f()) {{ out[0] = total; }}
    }}"""


def measure_roofline(device: Device) -> Roofline:
    each_group = 16 * _READS * _LANES
    groups = min(_READ_BYTES, device.limits.binding_bytes, device.gpu.free_bytes // 2) // each_group
    groups = max(1, groups)
    buffers = {"source": device.empty(groups * each_group), "out": device.empty(16)}

    def groups_a_second(text: str, count: int) -> float:
        commands = [
            *device.bind(Dispatch(Kernel("roofline", _LANES, text), buffers, (count, 1, 1)))
        ]
        repeats = 1
        while True:
            seconds = min(device.seconds(device.encode(commands * repeats)) for _ in range(_TRIES))
            if seconds > _LEAST_SECONDS:
                return repeats * count / seconds
            repeats *= 4

    products = groups_a_second(_MULTIPLY, 1024) * _LANES * 4 * _CHAINS * _ROUNDS
    return Roofline(groups_a_second(_READ, groups) * each_group, products)
