"""NVIDIA GPUs as devices. PyTorch is imported only once one of them is opened."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from wherry.backends.cuda.packing import packing_for
from wherry.backends.devices import DeviceError, DeviceInfo, Roofline
from wherry.backends.probing import has_library, probed
from wherry.backends.split import StageBackend
from wherry.config import EngineConfig
from wherry.graph.graph import Graph
from wherry.graph.ops import Embed, Linear, Op
from wherry.graph.stages import Stage
from wherry.protocol.phases import timed
from wherry.protocol.step import Capacity
from wherry.system import machine
from wherry.system.platforms import PLATFORM
from wherry.weights.tensor import Weight

_NAME = "cuda"
_DRIVER = PLATFORM.cuda_library
# Ampere. Older GPUs lack the copies and the tensor cores that the kernels are built around.
_LEAST_CAPABILITY = 80
_INSTALL = 'run pip install ".[cuda]" in wherry\'s folder'


class CudaDriver:
    # PyTorch, Triton and NVIDIA's driver.
    runtime_bytes = 1_000_000_000
    # Kernels, captured graphs, the repacking of weights, and the allocator's rounding.
    slack_bytes = 300_000_000
    widens_grids = True

    def __init__(self, config: EngineConfig) -> None:
        self._config = config

    def discover(self) -> tuple[list[DeviceInfo], list[str]]:
        is_forced = self._config.backend == _NAME
        is_installed = all(map(find_spec, ("torch", "triton")))
        gpus = (_probed() if is_installed else _probed_once()) if has_library(_DRIVER) else []
        if not is_installed and (gpus or is_forced):
            subject = f"the {gpus[0].name} is not used, since " if gpus and not is_forced else ""
            raise DeviceError(f"{subject}the cuda extra is not installed; {_INSTALL}")
        if not gpus and is_forced:
            return [self._interpreter()], []
        usable = [gpu for gpu in gpus if not _is_too_old(gpu)]
        notes = [_too_old(gpu) for gpu in gpus if _is_too_old(gpu)]
        if notes and not usable:
            raise DeviceError(notes[0])
        return usable, notes

    def free_bytes(self, device: DeviceInfo) -> int:
        import torch

        return torch.cuda.mem_get_info(device.index)[0] - self._config.gpu_overhead

    def weight_bytes(self, weight: Weight, op: Op) -> int:
        if isinstance(op, Embed) or (isinstance(op, Linear) and weight is op.weight):
            return packing_for(weight.format).size(weight.rows, weight.columns)
        return 4 * weight.rows * weight.columns

    def open(
        self, device: DeviceInfo, graph: Graph, stages: Sequence[Stage], capacity: Capacity
    ) -> StageBackend:
        try:
            # PyTorch is optional, and takes seconds to import.
            with timed("import PyTorch"):
                from wherry.backends.cuda.backend import CudaBackend
        except (ImportError, OSError) as error:
            raise DeviceError(
                f"PyTorch or Triton is broken ({error}); install them again"
            ) from None
        return CudaBackend(graph, capacity, device, stages, self._config)

    def numerics(self, device: DeviceInfo) -> str:
        return f"sm_{device.capability} {device.index}"

    def report(self) -> list[str]:
        gpus = _probed() if has_library(_DRIVER) else []
        return [f"{g.name} (sm_{g.capability}, {g.version}); {g.memory_text}" for g in gpus]

    def roofline(self, device: DeviceInfo) -> Roofline | None:
        from wherry.backends.cuda.roofline import measure_roofline

        return None if device.is_software else measure_roofline(device)

    def _interpreter(self) -> DeviceInfo:
        if not self._config.triton_interprets:
            raise DeviceError(
                "no NVIDIA GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, or unset it"
            )
        size = machine.available_memory() // 2
        return DeviceInfo(
            _NAME, 0, "Triton interpreter", size, size, is_unified=True, is_software=True
        )


def _is_too_old(gpu: DeviceInfo) -> bool:
    return 0 < gpu.capability < _LEAST_CAPABILITY


def _too_old(gpu: DeviceInfo) -> str:
    return f"the {gpu.name} is too old to be used; it takes an RTX 30, an A100 or a later GPU"


def _probed() -> list[DeviceInfo]:
    program = ["-I", "-S", str(Path(__file__).with_name("probe.py")), _DRIVER]
    return probed(program, list[DeviceInfo], "NVIDIA's driver", "check nvidia-smi")


_probed_once = cache(_probed)
