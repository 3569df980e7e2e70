"""A command list: the kernel calls of one step, fixed once and run many times."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from wherry.backends.cpu.jit import Code
from wherry.system.native import Memory

# An entry's fields, as byte offsets. FUSED counts the entries, from this one on, that its items go
# through, and WAITS tells whether threads wait after it for all that has been begun.
CODE, ARGUMENTS, COUNT, PER_COUNT, LEAST, MOST, FUSED, WAITS, ENTRY_BYTES = range(0, 72, 8)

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
    """`count` times `each` items, of which a thread takes from `least` to `most` at once."""

    count: Count
    each: int = 1
    least: int = 1
    most: int = 1 << 30
    # Whether an item reads and writes only its own part of the step's buffers.
    is_local: bool = False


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

    Threads wait between two calls only where the later one needs an earlier one. If that need is
    only from item to item, the two are fused: one thread takes an item through both.
    """

    def __init__(self, calls: list[Call]) -> None:
        # Holding the calls keeps alive every buffer whose address the entries hold.
        self.calls = calls
        records = [call.packed() for call in calls]
        table_bytes = len(calls) * ENTRY_BYTES
        self.memory = Memory(table_bytes + sum(map(len, records)))
        self.memory.bytes[table_bytes:] = np.frombuffer(b"".join(records), np.uint8)
        entries = self.memory.bytes[:table_bytes].view(np.int64).reshape(len(calls), -1)
        record_address = self.memory.address + table_bytes
        for entry, call, record in zip(entries, calls, records, strict=True):
            entry[: COUNT // 8 + 1] = (
                call.code.address,
                record_address,
                call.work.count.memory.address,
            )
            record_address += len(record)
        # The first call since threads last waited, and the first of those that are being fused.
        unawaited = head = 0
        for index, call in enumerate(calls):
            needed = [n for n in range(unawaited, index) if call.depends_on(calls[n])]
            if (
                needed
                and needed[0] >= head
                and call.work.is_local
                and call.work == calls[head].work
            ):
                entries[head, FUSED // 8] += 1
                continue
            if needed:
                entries[index - 1, WAITS // 8], unawaited = True, index
            head, work = index, call.work
            entries[head, PER_COUNT // 8 : WAITS // 8] = work.each, work.least, work.most, 1
        entries[-1, WAITS // 8] = True
