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
from wherry.weights.tensor import Weight

# The id of the processor, and the name of its driver.
CPU = "cpu"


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

    @property
    def id(self) -> str:
        return CPU if self.driver == CPU else f"{self.driver}:{self.index}"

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


class Driver(Protocol):
    """A kind of device.

    It imports its compiler only to run something, which a server never does.
    """

    # What its libraries take of the host's memory, and what it needs on a device beside tensors.
    runtime_bytes: int
    slack_bytes: int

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

    def roofline(self, device: DeviceInfo) -> Roofline: ...
