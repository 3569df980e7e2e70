"""Which NVIDIA GPUs there are to use. Nothing here imports PyTorch."""

import ctypes
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import msgspec

from wherry import settings
from wherry.errors import WherryError
from wherry.system import machine

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
# Ampere. Older GPUs lack the copies and the tensor cores that the kernels are built around.
_LEAST_CAPABILITY = 80
_PROBE_SECONDS = 60
_INSTALL = 'run pip install ".[cuda]" in wherry\'s folder'


class DeviceInfo(msgspec.Struct, frozen=True):
    index: int
    name: str
    # 86 for sm_86, and 0 for Triton's interpreter.
    capability: int
    processors: int
    # The most that one program of a kernel may have.
    shared_bytes: int
    total_bytes: int
    free_bytes: int


class DeviceError(WherryError):
    """Why a GPU cannot be used."""


class DeviceFullError(DeviceError):
    def __init__(self, gpu: DeviceInfo) -> None:
        super().__init__(f"the {gpu.name} ran out of memory")
        self.gpu = gpu


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def usable_gpus() -> tuple[list[DeviceInfo], list[str]]:
    """With a note if a GPU is left unused. It can take a second for each."""
    backend = settings.backend()
    if backend == "cpu":
        return [], []
    try:
        gpus = _gpus(is_forced=backend == "cuda")
    except DeviceError as error:
        if backend == "cuda":
            raise WherryError(f"WHERRY_BACKEND is cuda, but {error}") from None
        return [], [str(error)]
    overhead = settings.gpu_overhead()
    usable = [
        msgspec.structs.replace(
            gpu, total_bytes=gpu.total_bytes - overhead, free_bytes=gpu.free_bytes - overhead
        )
        for gpu in gpus
        if not _is_too_old(gpu)
    ]
    return usable, [_too_old(gpu) for gpu in gpus if _is_too_old(gpu)]


def _gpus(is_forced: bool) -> list[DeviceInfo]:
    is_installed = all(map(find_spec, ("torch", "triton")))
    gpus = (_probed() if is_installed else _probed_once()) if _has_driver() else []
    if not is_installed and (gpus or is_forced):
        subject = f"the {gpus[0].name} is not used, since " if gpus and not is_forced else ""
        raise DeviceError(f"{subject}the cuda extra is not installed; {_INSTALL}")
    if not gpus and is_forced:
        if not is_interpreted():
            raise DeviceError(
                "no NVIDIA GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, or unset it"
            )
        size = machine.available_memory() // 2
        return [DeviceInfo(0, "Triton interpreter", 0, 1, sys.maxsize, size, size)]
    if gpus and all(map(_is_too_old, gpus)):
        raise DeviceError(_too_old(gpus[0]))
    return gpus


def _is_too_old(gpu: DeviceInfo) -> bool:
    return 0 < gpu.capability < _LEAST_CAPABILITY


def _too_old(gpu: DeviceInfo) -> str:
    return f"the {gpu.name} is too old to be used; it takes an RTX 30, an A100 or a later GPU"


@cache
def _has_driver() -> bool:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def _probed() -> list[DeviceInfo]:
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("probe.py")), _DRIVER]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise DeviceError("NVIDIA's driver does not answer; check nvidia-smi") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise DeviceError(f"NVIDIA's driver failed ({cause}); check nvidia-smi")
    return msgspec.json.decode(done.stdout, type=list[DeviceInfo])


_probed_once = cache(_probed)
