"""The table of drivers. No other shared file names one."""

from collections.abc import Callable

from wherry.backends.cpu.driver import CpuDriver
from wherry.backends.cuda.driver import CudaDriver
from wherry.backends.devices import CPU, DeviceError, DeviceInfo, Driver, FreeMemory
from wherry.backends.wgpu.driver import WgpuDriver
from wherry.config import EngineConfig
from wherry.errors import WherryError

# Of those that find GPUs, only the first is used, since two may find the same one.
_GPU_DRIVERS: dict[str, Callable[[EngineConfig], Driver]] = {"cuda": CudaDriver, "wgpu": WgpuDriver}
# A GPU that a user only describes is planned for as one of this driver's.
USUAL_GPU_DRIVER = "cuda"


def drivers_for(config: EngineConfig) -> dict[str, Driver]:
    return {CPU: CpuDriver(config)} | {name: make(config) for name, make in _GPU_DRIVERS.items()}


def discover(config: EngineConfig) -> tuple[FreeMemory, list[str]]:
    """Gives what is free now, and why any GPU is left unused. It can take a second for each."""
    drivers, gpus, notes = drivers_for(config), list[DeviceInfo](), list[str]()
    for name in (name for name in _GPU_DRIVERS if config.backend in (None, name)):
        try:
            found, unused = drivers[name].discover()
        except DeviceError as error:
            require_fallback(config, error)
            found, unused = [], [str(error)]
        gpus += (gpu.with_free(gpu.free_bytes - config.gpu_overhead) for gpu in found)
        notes = [note for note in notes if all(gpu.name not in note for gpu in found)] + unused
        if gpus:
            break
    (processor,), _ = drivers[CPU].discover()
    return FreeMemory(processor.free_bytes, tuple(gpus), processor.total_bytes), notes


def require_fallback(config: EngineConfig, error: DeviceError) -> None:
    """Raises if the user insists on the back end that has failed."""
    if config.backend:
        raise WherryError(f"WHERRY_BACKEND is {config.backend}, but {error}") from None
