"""The calls to wgpu: opening an adapter, its buffers, and turning dispatches into commands."""

import logging
import struct
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import wgpu
from numpy.typing import ArrayLike
from wgpu.backends.wgpu_native.extras import set_instance_extras

from wherry.backends.devices import DeviceError, DeviceInfo
from wherry.backends.wgpu.kernels.shader import Features, Kernel
from wherry.graph.ops import Op
from wherry.units import format_size, round_up

Buffer = Any
Grid = tuple[int, int, int]
Error: type[Exception] = wgpu.GPUError

_USAGE = wgpu.BufferUsage
_STORAGE = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST
_FEATURES = "subgroup", "shader-f16", "timestamp-query"
# Beyond this, an index of bytes could overflow in a driver.
_MOST_BINDING_BYTES = (1 << 31) - 256
# A query set of this many pairs is within every adapter's limit.
_TIMED_AT_ONCE = 1024
_opening = threading.Lock()


class Limits(NamedTuple):
    binding_bytes: int
    # Along one side of a grid.
    groups: int
    # For one kernel.
    buffers: int
    workgroup_bytes: int


class Dispatch(NamedTuple):
    kernel: Kernel
    # It may hold more than the kernel takes.
    arguments: Mapping[str, Any]
    # The end of the grid, which begins at `origin`.
    grid: Grid
    origin: Grid = (0, 0, 0)
    multiply_adds: int = 0
    # Those whose main work it does.
    ops: tuple[Op, ...] = ()


class Command(NamedTuple):
    pipeline: Any
    bind_group: Any
    grid: Grid
    name: str
    ops: tuple[Op, ...]


class Copy(NamedTuple):
    source: Buffer
    start: int
    target: Buffer
    target_start: int
    size: int


@cache
def _adapters() -> list[Any]:
    # OpenGL would list the same GPUs again.
    set_instance_extras(backends=["Vulkan", "Metal"])
    # It warns of every extension that a driver lacks.
    logging.getLogger("wgpu").setLevel(logging.ERROR)
    return list(wgpu.gpu.enumerate_adapters_sync())


@cache
def _opened(name: str, twin: int) -> tuple[Any, dict[Kernel, tuple[Any, Any]]]:
    """A process opens an adapter once, so that its models share the compiled kernels."""
    named = [adapter for adapter in _adapters() if adapter.info["device"] == name]
    if twin >= len(named):
        raise DeviceError(f"wgpu does not list the {name}; update its driver")
    offered = sorted(named[twin].features.intersection(_FEATURES))
    try:
        return named[twin].request_device_sync(required_features=offered), {}
    except RuntimeError as error:
        raise DeviceError(f"the {name} cannot be opened ({error}); update its driver") from None


class Device:
    """One user's hold on an adapter. Its buffers are freed once nothing refers to them."""

    def __init__(self, gpu: DeviceInfo, features: Features | None = None) -> None:
        with _opening:
            self._device, self._pipelines = _opened(gpu.name, gpu.twin)
        limits, offered = self._device.limits, self._device.features
        self.gpu, self._queue = gpu, self._device.queue
        self.features = features or Features("subgroup" in offered, "shader-f16" in offered)
        binding = limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]
        self.limits = Limits(
            min(*binding, _MOST_BINDING_BYTES),
            limits["max-compute-workgroups-per-dimension"],
            limits["max-storage-buffers-per-shader-stage"],
            limits["max-compute-workgroup-storage-size"],
        )
        self._bind_groups: dict[tuple[Kernel, bytes, tuple[Buffer, ...]], Any] = {}
        self._uniforms: dict[bytes, Buffer] = {}
        # They stand in for buffers that a kernel will not read, and will not write.
        self.unused, self.unwritten = self.empty(16), self.empty(16)

    def empty(self, size: int) -> Buffer:
        """A buffer of zeros."""
        if size > self.limits.binding_bytes:
            raise DeviceError(
                f"the {self.gpu.name} binds at most {format_size(self.limits.binding_bytes)} at "
                f"once, and this model needs {format_size(size)}; lower WHERRY_NUM_PARALLEL"
            )
        return self._device.create_buffer(size=round_up(max(1, size), 16), usage=_STORAGE)

    def filled(self, values: ArrayLike) -> Buffer:
        data = np.ascontiguousarray(values)
        self.write(buffer := self.empty(data.nbytes), data)
        return buffer

    def write(self, buffer: Buffer, values: ArrayLike, start: int = 0) -> None:
        """It takes effect before the next submission."""
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if len(data):
            padded = np.pad(data, (0, -len(data) % 4)) if len(data) % 4 else data
            self._queue.write_buffer(buffer, start, padded)

    def read(self, buffer: Buffer, start: int, size: int) -> memoryview:
        """Waits for all that has been submitted."""
        return self._queue.read_buffer(buffer, start, size) if size else memoryview(b"")

    def wait(self) -> None:
        self.read(self.unused, 0, 4)

    def outbox(self, size: int) -> Buffer:
        """A buffer that a step copies its results to, for `collect`."""
        return self._device.create_buffer(size=size, usage=_USAGE.MAP_READ | _USAGE.COPY_DST)

    def collect(self, outbox: Buffer, size: int) -> memoryview:
        outbox.map_sync("READ", 0, max(4, size))
        data: memoryview = outbox.read_mapped(0, max(4, size))
        outbox.unmap()
        return data[:size]

    def bind(self, dispatch: Dispatch) -> Iterator[Command]:
        """Gives one command, or several for a grid that is beyond the limit."""
        kernel, given, most = dispatch.kernel, dispatch.arguments, self.limits.groups
        pipeline, layout = self.compile(kernel)
        buffers = tuple(given[name] for name in kernel.buffers)
        numbers = [given[name] for name in (*kernel.integers, *kernel.floats)]
        shape = f"{3 + len(kernel.integers)}I{len(kernel.floats)}f"
        sides = list(zip(dispatch.origin, dispatch.grid, strict=True))
        for origin in product(*(range(start, end, most) for start, end in sides)):
            key = kernel, struct.pack(shape, *origin, *numbers), buffers
            if key not in self._bind_groups:
                listed = enumerate((self._uniform(key[1]), *buffers))
                entries = [{"binding": n, "resource": buffer} for n, buffer in listed]
                self._bind_groups[key] = self._device.create_bind_group(
                    layout=layout, entries=entries
                )
            ops = dispatch.ops if origin == dispatch.origin else ()
            x, y, z = (min(most, end - at) for at, end in zip(origin, dispatch.grid, strict=True))
            yield Command(pipeline, self._bind_groups[key], (x, y, z), kernel.name, ops)

    def unbind(self, buffers: Sequence[Buffer]) -> None:
        """Forgets the bind groups that would keep these buffers alive."""
        gone = set(buffers)
        self._bind_groups = {k: v for k, v in self._bind_groups.items() if gone.isdisjoint(k[2])}

    def release(self) -> None:
        """Lets go of all bound buffers. wgpu frees them when it next looks at the queue."""
        self._bind_groups.clear()
        self._uniforms.clear()
        self.wait()

    def encode(self, commands: Sequence[Command], copies: Sequence[Copy] = ()) -> Any:
        """Gives a command buffer, which can be submitted once."""
        encoder = self._device.create_command_encoder()
        if commands:
            _encode_pass(encoder.begin_compute_pass(), commands)
        for copy in copies:
            encoder.copy_buffer_to_buffer(*copy)
        return encoder.finish()

    def submit(self, encoded: Any) -> None:
        self._queue.submit([encoded])

    def run(self, commands: Sequence[Command] = (), copies: Sequence[Copy] = ()) -> None:
        self.submit(self.encode(commands, copies))

    def seconds(self, encoded: Any) -> float:
        self.wait()
        started = time.perf_counter()
        self.submit(encoded)
        self.wait()
        return time.perf_counter() - started

    def time(self, commands: Sequence[Command]) -> list[int]:
        """Runs the commands, and gives each one's nanoseconds."""
        if "timestamp-query" not in self._device.features:
            return [round(1e9 * self.seconds(self.encode([command]))) for command in commands]
        starts = range(0, len(commands), _TIMED_AT_ONCE)
        return [n for at in starts for n in self._stamped(commands[at : at + _TIMED_AT_ONCE])]

    def _stamped(self, commands: Sequence[Command]) -> list[int]:
        """wgpu does not tell a tick's length, so the ticks share out the time that the host saw."""
        count, encoder = 2 * len(commands), self._device.create_command_encoder()
        queries = self._device.create_query_set(type="timestamp", count=count)
        stamps = self._device.create_buffer(
            size=8 * count, usage=_USAGE.QUERY_RESOLVE | _USAGE.COPY_SRC
        )
        for n, command in enumerate(commands):
            ends = {"beginning_of_pass_write_index": 2 * n, "end_of_pass_write_index": 2 * n + 1}
            work = encoder.begin_compute_pass(timestamp_writes={"query_set": queries} | ends)
            _encode_pass(work, [command])
        encoder.resolve_query_set(queries, 0, count, stamps, 0)
        seconds = self.seconds(encoder.finish())
        ticks = np.diff(np.frombuffer(self.read(stamps, 0, 8 * count), np.int64))[::2].clip(1)
        return [round(1e9 * seconds * share) for share in (ticks / ticks.sum()).tolist()]

    def compile(self, kernel: Kernel) -> tuple[Any, Any]:
        """Gives the kernel's pipeline, and the layout of its bindings."""
        if kernel not in self._pipelines:
            kinds = (
                "storage" if writes else "read-only-storage" for writes in kernel.buffers.values()
            )
            entries = [
                {"binding": n, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for n, kind in enumerate(("uniform", *kinds))
            ]
            layout = self._device.create_bind_group_layout(entries=entries)
            pipeline = self._device.create_compute_pipeline(
                label=kernel.name,
                layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self._device.create_shader_module(code=kernel.source)},
            )
            self._pipelines[kernel] = pipeline, layout
        return self._pipelines[kernel]

    def _uniform(self, data: bytes) -> Buffer:
        """Layers have the same arguments, and a pass is quicker to encode with fewer buffers."""
        if data not in self._uniforms:
            buffer = self._uniforms[data] = self._device.create_buffer(
                size=round_up(len(data), 16), usage=_USAGE.UNIFORM | _USAGE.COPY_DST
            )
            self._queue.write_buffer(buffer, 0, data)
        return self._uniforms[data]


def _encode_pass(work: Any, commands: Sequence[Command]) -> None:
    set_bind_group, dispatch, last = work.set_bind_group, work.dispatch_workgroups, None
    for pipeline, bind_group, (x, y, z), _, _ in commands:
        if pipeline is not last:
            work.set_pipeline(last := pipeline)
        set_bind_group(0, bind_group)
        dispatch(x, y, z)
    work.end()
