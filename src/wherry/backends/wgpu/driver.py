"""GPUs that Metal or Vulkan reach, as devices. wgpu is imported only once one of them is opened."""

import logging
import threading
from collections.abc import Sequence
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec

import msgspec

from wherry.backends.devices import DeviceError, DeviceFullError, DeviceInfo, Roofline
from wherry.backends.probing import has_library, probed
from wherry.backends.split import StageBackend
from wherry.backends.wgpu import probe
from wherry.backends.wgpu.packing import packing_for
from wherry.backends.wgpu.tiles import Choices, Findings
from wherry.config import EngineConfig
from wherry.graph.graph import Graph
from wherry.graph.ops import Embed, Linear, Op
from wherry.graph.stages import Stage
from wherry.protocol.phases import timed
from wherry.protocol.step import Capacity
from wherry.system import machine
from wherry.system.disk_cache import DiskCache, source_digest
from wherry.system.platforms import PLATFORM
from wherry.units import format_size
from wherry.weights.tensor import Weight

_log = logging.getLogger(__name__)
_NAME, _NVIDIA = "wgpu", 0x10DE
_LIBRARY = PLATFORM.gpu_library
_INSTALL = 'the wgpu extra is not installed; run pip install ".[wgpu]" in wherry\'s folder'
_REMEDY = "update its driver, or attach the output of wherry report to a bug"
_SURVEY_SECONDS = 240
# By key: what a survey found, or why it failed. A failure may pass, so it is not kept on disk.
_surveys: dict[str, Findings | DeviceError] = {}
_surveying = threading.Lock()


class WgpuDriver:
    # wgpu, and the system's driver with its compiler.
    runtime_bytes = 150_000_000
    # Staging for uploads, attention's records, padding, and the allocator's rounding.
    slack_bytes = 200_000_000
    widens_grids = False

    def __init__(self, config: EngineConfig) -> None:
        self._config, self._is_forced = config, config.backend == _NAME
        self._cache = DiskCache(config.cache_folder / "adapters")

    def discover(self) -> tuple[list[DeviceInfo], list[str]]:
        gpus = self._candidates()
        if not find_spec("wgpu"):
            if self._is_forced:
                raise DeviceError(_INSTALL)
            # An integrated GPU may be no gain, and NVIDIA's have a hint of their own.
            worthy = (gpu for gpu in gpus if not gpu.is_unified and "NVIDIA" not in gpu.name)
            return [], [f"the {gpu.name} is not used, since {_INSTALL}" for gpu in worthy][:1]
        usable, notes = [], []
        for gpu in gpus:
            try:
                usable.append(self._with_findings(gpu))
            except DeviceError as error:
                notes.append(f"the {gpu.name} is not used, since {error}")
        if self._is_forced and not usable:
            absent = "no Metal or Vulkan adapter is visible; install a driver for one, or unset it"
            raise DeviceError(notes[0] if notes else absent)
        return usable, notes

    def _candidates(self) -> list[DeviceInfo]:
        """The visible adapters of the best kind that there is."""
        config, listed = self._config, _adapters_once()
        if find_spec("wgpu") and any(adapter["kind"] == "discrete" for adapter in listed):
            listed = _adapters()
        visible = [
            (adapter, [other["name"] for other in listed[:n]].count(adapter["name"]))
            for n, adapter in enumerate(listed)
            if (config.vulkan_devices is None or n in config.vulkan_devices)
            and (self._is_forced or not (config.restricts_cuda and adapter["vendor"] == _NVIDIA))
        ]
        for kind in ("discrete", "integrated", "software")[: 2 + self._is_forced]:
            if found := [pair for pair in visible if pair[0]["kind"] == kind]:
                return [self._described(n, *pair) for n, pair in enumerate(found)]
        return []

    def _survey(self, gpu: DeviceInfo, afresh: bool = False) -> Findings:
        def run() -> bytes:
            _log.info("checking and timing the %s, which is done once", gpu.name)
            program = ["-P", "-m", "wherry.backends.wgpu.survey", msgspec.json.encode(gpu).decode()]
            found = probed(program, Findings, "its self-check", _REMEDY, _SURVEY_SECONDS)
            return msgspec.json.encode(found)

        key = f"{self.numerics(gpu)} {gpu.twin} {self._config.threads} {self._config.cpu_isa}"
        with _surveying:
            try:
                if afresh:
                    self._cache.put(self._cache.name_of(key), run())
                if afresh or key not in _surveys:
                    stored = self._cache.get_or_make(key, run)
                    _surveys[key] = msgspec.json.decode(stored, type=Findings)
            except DeviceError as error:
                _surveys[key] = error
        if isinstance(found := _surveys[key], DeviceError):
            raise found.with_traceback(None)
        return found

    def free_bytes(self, device: DeviceInfo) -> int:
        named = [own for own in _connection().adapters() if own["name"] == device.name]
        return named[device.twin]["free_bytes"] - self._config.gpu_overhead

    def weight_bytes(self, weight: Weight, op: Op) -> int:
        if isinstance(op, Embed) or (isinstance(op, Linear) and weight is op.weight):
            each = weight.shape[-2]
            return weight.rows // each * packing_for(weight.format).size(each, weight.columns)
        return 4 * weight.rows * weight.columns

    def open(
        self, device: DeviceInfo, graph: Graph, stages: Sequence[Stage], capacity: Capacity
    ) -> StageBackend:
        try:
            from wherry.backends.wgpu.backend import WgpuBackend
            from wherry.backends.wgpu.device import Device, Error
        except (ImportError, OSError, RuntimeError) as error:
            raise DeviceError(f"wgpu is broken ({error}); install it again") from None
        choices = msgspec.json.decode(device.choices or "[]", type=Choices)
        try:
            with timed("self-check"):
                self._check(device, choices, [op for stage in stages for op in stage.ops])
            held = Device(device, choices.features)
            backend = WgpuBackend(graph, capacity, held, stages, choices.tiles)
            backend.compile()
        except Error as error:
            cause = str(error).strip().rpartition("\n")[2].strip()
            if "OutOfMemory" in type(error).__name__ or "enough memory" in cause:
                raise DeviceFullError(device) from None
            raise DeviceError(f"the {device.name} failed at load ({cause}); {_REMEDY}") from error
        return backend

    def numerics(self, device: DeviceInfo) -> str:
        kernels = source_digest(("backends/wgpu/**/*.py",))
        return f"{device.name} {device.version} {version('wgpu')} {kernels}"

    def report(self) -> list[str]:
        """It surveys each candidate afresh, and later loads go by that."""
        lines = [
            f"{own['name']} ({own['kind']}, {own['version']}); "
            f"{format_size(own['free_bytes'])} free of {format_size(own['total_bytes'])}"
            for own in _adapters()
        ]
        for gpu in self._candidates() if find_spec("wgpu") else ():
            try:
                lines += (f"{gpu.id}: {line}" for line in self._survey(gpu, afresh=True).lines())
            except DeviceError as error:
                lines.append(f"{gpu.id}: {error}")
        return lines

    def roofline(self, device: DeviceInfo) -> Roofline:
        from wherry.backends.wgpu.device import Device
        from wherry.backends.wgpu.roofline import measure_roofline

        return measure_roofline(Device(device))

    def _described(self, index: int, adapter: probe.Adapter, twin: int) -> DeviceInfo:
        is_software, is_unified = adapter["kind"] == "software", adapter["kind"] != "discrete"
        total = machine.total_memory() if is_software else adapter["total_bytes"]
        return DeviceInfo(
            *(_NAME, index, adapter["name"], total),
            # With unified memory, this is only the most that it may take of what the host has free.
            total if is_unified else adapter["free_bytes"],
            is_unified,
            twin=twin,
            is_software=is_software,
            version=adapter["version"],
            is_required=self._is_forced,
        )

    def _with_findings(self, gpu: DeviceInfo) -> DeviceInfo:
        # A software adapter has nothing to gain by a survey. Loads check it, as they do all.
        if gpu.is_software:
            return gpu
        checks, choices, speeds = self._survey(gpu)
        if failed := [name for name, has_passed in checks.items() if not has_passed]:
            raise DeviceError(f"it failed its self-check ({', '.join(failed)}); {_REMEDY}")
        speeds = None if self._is_forced else speeds
        return msgspec.structs.replace(
            gpu, speeds=speeds, choices=msgspec.json.encode(choices).decode()
        )

    def _check(self, gpu: DeviceInfo, choices: Choices, ops: list[Op]) -> None:
        """Checks the kernels that these ops need, if they have not passed on this adapter yet."""
        from wherry.backends.wgpu.backend import WgpuBackend
        from wherry.backends.wgpu.self_check import cases_for, passes

        adapter = f"{self.numerics(gpu)} {choices}"
        for case, make in cases_for(ops).items():
            if (name := self._cache.name_of(f"{adapter} {case}")) not in self._cache:
                if not passes(make(), partial(WgpuBackend.whole, gpu, choices)):
                    raise DeviceError(f"the {gpu.name} failed its self-check ({case}); {_REMEDY}")
                self._cache.put(name, b"")


def _adapters() -> list[probe.Adapter]:
    if not has_library(_LIBRARY):
        return []
    program = ["-I", "-S", probe.__file__, _LIBRARY]
    return probed(program, list[probe.Adapter], "the GPU's driver", "update it")


_adapters_once = cache(_adapters)


@cache
def _connection() -> probe.Vulkan | probe.Metal:
    return probe.connect(_LIBRARY)
