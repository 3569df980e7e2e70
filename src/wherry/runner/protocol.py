"""What passes between the server and a runner: frames of a length and a JSON document."""

from collections.abc import Iterable

import msgspec

from wherry.backends.placement import FreeMemory, LoadOptions, Placement
from wherry.engine.status import Status
from wherry.protocol.messages import Event, Job
from wherry.protocol.phases import Phase

HEADER_BYTES = 4
# The id under which a load is answered.
LOAD_ID = 0
# After its input has closed, for a runner that keeps its cache on disk.
SECONDS_TO_FINISH = 20


class Load(msgspec.Struct, tag=True):
    """The first order, and only the first."""

    # As the system spells them, which need not be UTF-8.
    paths: list[bytes]
    draft_paths: list[bytes]
    label: str
    memory: FreeMemory
    load_options: LoadOptions
    threads: int | None


class Submit(msgspec.Struct, tag=True):
    id: int
    job: Job
    request_id: str
    times_kernels: bool


class Report(msgspec.Struct, tag=True):
    """Is answered with a status."""

    id: int


class Pause(msgspec.Struct, tag=True):
    """A paused job gives up its pages and its place in the batch."""

    id: int
    is_paused: bool


class Cancel(msgspec.Struct, tag=True):
    id: int


class Loaded(msgspec.Struct, tag=True):
    threads: int
    isa: str
    placement: Placement
    notes: list[str]
    phases: list[Phase]


Command = Load | Submit | Pause | Cancel | Report
Response = tuple[int, Event | Loaded | Status]
decode_command = msgspec.json.Decoder(Command).decode
decode_responses = msgspec.json.Decoder(list[Response]).decode


def frame(message: Command | Iterable[Response]) -> bytes:
    data = msgspec.json.encode(message)
    return len(data).to_bytes(HEADER_BYTES) + data
