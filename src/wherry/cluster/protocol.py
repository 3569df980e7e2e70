"""The messages between the server and a replica: lists of commands and responses, as JSON."""

import msgspec
from msgspec import Struct

from wherry.hosting.host import LeaseInfo, ModelStatus
from wherry.protocol.messages import Event
from wherry.protocol.options import Options
from wherry.runner.protocol import Allow, Cancel, Report, Submit
from wherry.store.names import ModelName

# Each side sends at least an empty list this often, and gives the other up after a silence.
BEAT_SECONDS, SILENCE_SECONDS = 2, 30
# Nothing holds a stream through Ray back, so a replica keeps at most two of these ahead of the
# server. Otherwise a busy server would hear each answer later than the one before.
BATCHES_PER_RECEIPT = 8


class Ask(Struct, tag=True):
    """A request for a lease, which later commands name by this id."""

    id: int
    name: ModelName
    manifest: bytes
    options: Options
    # JSON has no infinity, so for ever is negative.
    keep_alive: float | None


class Unload(Struct, tag=True):
    name: ModelName


class Keep(Struct, tag=True):
    """Copies of other blobs than these are no longer needed."""

    digests: set[str]


class Receipt(Struct, tag=True):
    """The server has read another `BATCHES_PER_RECEIPT` batches."""


class Greeting(Struct, tag=True):
    """A replica's first response."""

    node: str


class MissingBlobs(Struct, tag=True):
    """The response to `Ask` if the node needs blobs first."""

    digests: list[str]


class Statuses(Struct, tag=True):
    """The response to `Report`."""

    statuses: list[ModelStatus]


class LoadTimed(Struct, tag=True):
    model: str
    seconds: float


Command = Ask | Submit | Allow | Cancel | Report | Unload | Keep | Receipt
Response = Event | LeaseInfo | MissingBlobs | Statuses | Greeting | LoadTimed
# The id of answers that nothing asked for.
UNASKED = 0
encode = msgspec.json.encode
decode_commands = msgspec.json.Decoder(list[Command]).decode
decode_responses = msgspec.json.Decoder(list[tuple[int, Response]]).decode
