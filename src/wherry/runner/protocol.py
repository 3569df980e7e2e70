"""The messages between the server and a runner: frames of a length and a JSON document."""

import base64
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from wherry.backends.devices import FreeMemory
from wherry.backends.placement import LoadOptions, Placement
from wherry.config import EngineConfig
from wherry.engine.status import Status
from wherry.protocol.cache_budget import CacheGrant, CacheReport
from wherry.protocol.messages import Event, Job
from wherry.protocol.phases import Phase
from wherry.runner.model_files import ModelFiles

HEADER_BYTES = 4
# The id under which a load is answered, and claims are made.
LOAD_ID = 0
# After its input has closed, for a runner that writes files.
SECONDS_TO_FINISH = 20
# Before that, if nothing is waiting for its memory.
SECONDS_TO_RETIRE = 60
# The exit status of a runner whose GPU is gone, which only a new process can open again.
GPU_LOST = 69


class Load(msgspec.Struct, tag=True):
    """The first command, and only the first."""

    files: ModelFiles
    config: EngineConfig
    memory: FreeMemory
    load_options: LoadOptions


class Submit(msgspec.Struct, tag=True):
    id: int
    job: Job
    request_id: str
    times_kernels: bool
    # A replica names the file on its own node.
    adapter: Path | None = None


class Report(msgspec.Struct, tag=True):
    """A request for the engine's status."""

    id: int


class Allow(msgspec.Struct, tag=True):
    """The job is paused whenever it has sent that many deltas in all."""

    id: int
    deltas: int


class Cancel(msgspec.Struct, tag=True):
    id: int


class Retire(msgspec.Struct, tag=True):
    """The runner ends once its files are written. Closing its input hurries it."""


class Loaded(msgspec.Struct, tag=True):
    threads: int
    isa: str
    placement: Placement
    had_gpus: bool
    # Whether it may have files to finish when it is unloaded.
    writes_files: bool
    notes: list[str]
    phases: list[Phase]


Command = Load | Submit | Allow | Cancel | Report | CacheGrant | Retire
Response = tuple[int, Event | Loaded | Status | CacheReport]


def _encode_path(path: Path) -> bytes:
    """A path travels as the system spells it, which need not be UTF-8."""
    return bytes(path)


def _decode_path(_: type, spelling: str) -> Path:
    return Path(os.fsdecode(base64.b64decode(spelling)))


decode_command = msgspec.json.Decoder(Command, dec_hook=_decode_path).decode
decode_responses = msgspec.json.Decoder(list[Response]).decode


def frame(message: Command | Iterable[Response]) -> bytes:
    data = msgspec.json.encode(message, enc_hook=_encode_path)
    return len(data).to_bytes(HEADER_BYTES) + data
