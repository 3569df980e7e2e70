"""The sequences that wait for a place in the batch."""

from collections import OrderedDict
from collections.abc import Iterator

from wherry.engine.sequence import Sequence, SequenceGroup


class WaitingQueue:
    """A line for each request, so that no step's cost grows with the size of one."""

    def __init__(self) -> None:
        self._lines: dict[SequenceGroup, OrderedDict[Sequence, None]] = {}
        self._count = 0
        # Those that have run before.
        self.preempted: set[Sequence] = set()

    def __len__(self) -> int:
        return self._count

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._lines.get(sequence.group, ())

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for line in self._lines.values() for sequence in line)

    @property
    def groups(self) -> list[SequenceGroup]:
        return list(self._lines)

    def first_of(self, group: SequenceGroup) -> Sequence | None:
        return next(iter(self._lines.get(group, ())), None)

    def add(self, sequence: Sequence) -> None:
        line = self._lines.setdefault(sequence.group, OrderedDict())
        line[sequence] = None
        self._count += 1
        if sequence.cached_tokens is not None:
            line.move_to_end(sequence, last=False)
            self.preempted.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        del self._lines[sequence.group][sequence]
        self._count -= 1
        self.preempted.discard(sequence)
        if not self._lines[sequence.group]:
            del self._lines[sequence.group]
