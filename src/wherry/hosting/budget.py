"""What memory there is for a model that is about to be loaded."""

from contextlib import suppress

import msgspec

from wherry import settings
from wherry.backends.cuda.driver import DeviceInfo
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.placement import FreeMemory, LoadOptions, Placement, place
from wherry.errors import NoRoomError
from wherry.hosting.loaded_model import LoadedModel
from wherry.system import machine


class Budget:
    def __init__(self, loaded_models: list[LoadedModel], gpus: list[DeviceInfo]) -> None:
        self._placed = {r: r.placement for r in loaded_models if r.placement}
        placements = self._placed.values()
        host = settings.memory_limit() or machine.available_memory() + sum(
            min(model_.held_bytes, own.host_bytes) for model_, own in self._placed.items()
        )
        # A GPU's memory is taken at load, so what its driver calls free allows for the others.
        self.free = FreeMemory(host - sum(own.host_bytes for own in placements), tuple(gpus))
        emptied = (
            msgspec.structs.replace(
                gpu,
                free_bytes=gpu.free_bytes + sum(p.grants.get(gpu.index, 0) for p in placements),
            )
            for gpu in gpus
        )
        self._whole = FreeMemory(host, tuple(emptied))

    def offer(
        self, estimate: MemoryEstimate, load_options: LoadOptions, label: str
    ) -> tuple[Placement | None, list[LoadedModel]]:
        """A placement in what is free, if it is as good as one alone, and those worth evicting."""
        alone, everyone = place(estimate, self._whole, load_options, label), list(self._placed)
        on_gpus = [model_ for model_, own in self._placed.items() if own.gpu_bytes]
        with suppress(NoRoomError):
            now = place(estimate, self.free, load_options, label)
            if now.reach < alone.reach:
                return None, on_gpus
            if now.capacity.context >= min(alone.capacity.context, load_options.context or 0):
                return now, everyone
        return None, everyone
