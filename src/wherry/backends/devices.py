"""Devices, and what a driver provides so that the rest of wherry can use its kind of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec

from wherry.backends.split import StageBackend
from wherry.errors import WherryError
from wherry.graph.graph import Graph
from wherry.graph.ops import Op
from wherry.graph.stages import Stage
from wherry.protocol.step import Capacity
from wherry.units import format_size
from wherry.weights.tensor import Weight

# The id of the processor, and the name of its driver.
CPU = "cpu"


class Speed(NamedTuple):
    """What a device was measured to do on Q4_K matmuls."""

    # In decode, and in prefill.
    bytes_per_second: float
    multiply_adds_per_second: float
    # What an op takes, however small it is.
    op_seconds: float


class DeviceInfo(msgspec.Struct, frozen=True):
    driver: str
    index: int
    name: str
    total_bytes: int
    free_bytes: int
    # Whether its memory is the host's, so that the two have one budget.
    is_unified: bool = False
    # The architecture in the driver's own numbers: 86 for sm_86, and 0 for an emulator.
    capability: int = 0
    processors: int = 1
    # The most shared memory that one program of a kernel may have.
    shared_bytes: int = 0
    # The number of earlier devices that have its name.
    twin: int = 0
    # Whether it is a program on the processor that plays a GPU.
    is_software: bool = False
    # That of the system's driver.
    version: str = ""
    # If it may be slower than the processor: its own speed, and the processor's.
    speeds: tuple[Speed, Speed] | None = None
    # What its driver has chosen for it, in the driver's own terms.
    choices: str = ""
    # Whether a model that it cannot hold is refused, and not left to the processor.
    is_required: bool = False
    # How often it may fail under a model before loads avoid it for a while.
    losses_allowed: int = 0

    @property
    def id(self) -> str:
        return CPU if self.driver == CPU else f"{self.driver}:{self.index}"

    @property
    def memory_text(self) -> str:
        return f"{format_size(max(0, self.free_bytes))} free of {format_size(self.total_bytes)}"

    def with_free(self, size: int) -> "DeviceInfo":
        return msgspec.structs.replace(self, free_bytes=size)


@dataclass(frozen=True)
class FreeMemory:
    host_bytes: int
    gpus: tuple[DeviceInfo, ...] = ()
    # The most that could ever be free on the host, if that is more.
    host_total: int = 0

    @property
    def devices(self) -> dict[str, DeviceInfo]:
        """Every device by its id, the processor last."""
        total = max(self.host_total, self.host_bytes)
        processor = DeviceInfo(CPU, 0, "CPU", total, self.host_bytes, is_unified=True)
        return {device.id: device for device in (*self.gpus, processor)}


class Roofline(NamedTuple):
    """The two rates that bound a step."""

    bytes_per_second: float
    multiply_adds_per_second: float


class DeviceError(WherryError):
    """A GPU cannot be used, for the reason in the message."""


class DeviceFullError(DeviceError):
    def __init__(self, gpu: DeviceInfo) -> None:
        super().__init__(f"the {gpu.name} ran out of memory")
        self.gpu = gpu


class DeviceLostError(DeviceError):
    """A GPU has failed for good, as far as this process goes."""


class Driver(Protocol):
    """A kind of device.

    It imports its compiler only to run something, which a server never does.
    """

    # What its libraries take of the host's memory, and what it needs on a device beside tensors.
    runtime_bytes: int
    slack_bytes: int
    # Whether it keeps the IQ1, IQ2 and IQ3 formats in wider ones.
    widens_grids: bool

    def discover(self) -> tuple[list[DeviceInfo], list[str]]:
        """Gives the usable devices, and a note for each that is left out. May raise DeviceError."""

    def free_bytes(self, device: DeviceInfo) -> int:
        """Measures a device that has been opened. It is quick, since a runner keeps asking."""

    def weight_bytes(self, weight: Weight, op: Op) -> int: ...

    def open(
        self, device: DeviceInfo, graph: Graph, stages: Sequence[Stage], capacity: Capacity
    ) -> StageBackend: ...

    def numerics(self, device: DeviceInfo) -> str:
        """Tells apart devices whose results may differ in their last bits."""

    def report(self) -> list[str]:
        """Describes its devices, usable or not, for a bug report. May raise DeviceError."""

    def roofline(self, device: DeviceInfo) -> Roofline | None:
        """It is None for a device that has no rates worth knowing."""
