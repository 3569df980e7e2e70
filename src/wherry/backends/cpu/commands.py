"""A command list: the kernel calls of one step, fixed once and run many times."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from wherry.backends.cpu.jit import Code
from wherry.system.native import Memory

# An entry's fields, as byte offsets. Each counter that threads write has a cache line pair alone.
CODE, ARGUMENTS, COUNT, PER_COUNT, MOST_AT_ONCE, WAIT_FROM, ITEMS = range(0, 56, 8)
TAKEN, FINISHED, ENTRY_BYTES = 128, 256, 384

Argument = Memory | int | float | None


class Count:
    """A number that Python sets before a step and that kernels read during it."""

    def __init__(self, value: int = 0) -> None:
        self.memory = Memory(8)
        self._word = self.memory.bytes.view(np.int64)
        self.set(value)

    def set(self, value: int) -> None:
        self._word[0] = value


@dataclass(frozen=True)
class Work:
    """`count` times `each` items, of which a thread takes no more than `most_at_once`."""

    count: Count
    each: int = 1
    most_at_once: int = 1 << 30


@dataclass(frozen=True)
class Call:
    code: Code
    work: Work
    # The buffer that the call writes, which its kernel names `out`.
    out: Memory
    arguments: Mapping[str, Argument] = field(default_factory=dict)

    def packed(self) -> bytes:
        values = {"out": self.out, **self.arguments}
        if set(values) != set(self.code.arguments):
            raise TypeError(f"{self.code.name} takes {self.code.arguments}, not {tuple(values)}")
        return b"".join(_word(values[name]) for name in self.code.arguments)

    def depends_on(self, earlier: "Call") -> bool:
        return (
            earlier.out is self.out
            or earlier.out in self.arguments.values()
            or self.out in earlier.arguments.values()
        )


def _word(value: Argument) -> bytes:
    if isinstance(value, float):
        return struct.pack("d", value)
    return struct.pack("q", value.address if isinstance(value, Memory) else value or 0)


class CommandList:
    """Kernel calls in order.

    Threads wait between two calls only where the later one needs an earlier one.
    """

    def __init__(self, calls: list[Call]) -> None:
        # Holding the calls keeps alive every buffer whose address the entries hold.
        self.calls = calls
        records = [call.packed() for call in calls]
        table_bytes = len(calls) * ENTRY_BYTES
        self.memory = Memory(table_bytes + sum(map(len, records)))
        self.memory.bytes[table_bytes:] = np.frombuffer(b"".join(records), np.uint8)
        entries = self.memory.bytes[:table_bytes].view(np.int64).reshape(len(calls), -1)
        record_address, stage_start = self.memory.address + table_bytes, 0
        for index, call in enumerate(calls):
            stage, following = calls[stage_start : index + 1], calls[index + 1 : index + 2]
            wait_from = index + 1
            if not following or any(map(following[0].depends_on, stage)):
                wait_from, stage_start = stage_start, index + 1
            entries[index, : ITEMS // 8] = (
                *(call.code.address, record_address, call.work.count.memory.address),
                *(call.work.each, call.work.most_at_once, wait_from),
            )
            record_address += len(records[index])
