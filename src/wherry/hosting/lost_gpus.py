"""Remembers the GPUs that have failed under a model, so that loads avoid them for a while."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from wherry.backends.devices import DeviceInfo, FreeMemory

_MINUTES = 10


class LostGpus:
    def __init__(self) -> None:
        self._times = defaultdict[str, list[float]](list)

    def record(self, gpus: Iterable[DeviceInfo]) -> None:
        for gpu in gpus:
            self._times[gpu.id].append(time.perf_counter())

    def is_avoided(self, gpu: DeviceInfo) -> bool:
        since = time.perf_counter() - 60 * _MINUTES
        self._times[gpu.id] = recent = [at for at in self._times[gpu.id] if at > since]
        return len(recent) > gpu.losses_allowed

    def left_out_of(self, memory: FreeMemory) -> tuple[FreeMemory, list[str]]:
        """Gives the memory without the GPUs that are avoided, and a note for each."""
        lost = list(filter(self.is_avoided, memory.gpus))
        notes = [
            f"the {gpu.name} is not used, since it was lost under a model in the last "
            f"{_MINUTES} minutes; see the server's log, and update its driver"
            for gpu in lost
        ]
        return replace(memory, gpus=tuple(gpu for gpu in memory.gpus if gpu not in lost)), notes
