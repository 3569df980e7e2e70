"""The memory that there is for a model that is about to be loaded."""

from contextlib import suppress
from itertools import starmap

from wherry.backends.devices import CPU, FreeMemory
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.placement import LoadOptions, Placement, place
from wherry.errors import NoRoomError
from wherry.hosting.loaded_model import LoadedModel


class Budget:
    def __init__(self, others: list[LoadedModel], found: FreeMemory, is_fixed: bool) -> None:
        """`is_fixed` says that the host's bytes are a setting, which loads have not lowered."""
        self._placed = {other: other.placement for other in others if other.placement}
        placements = self._placed.values()
        host = found.host_bytes + (0 if is_fixed else sum(starmap(_taken, self._placed.items())))
        # A GPU's memory is taken at load, so what its driver calls free allows for the others.
        self.free = FreeMemory(host - sum(own.host_bytes for own in placements), found.gpus)
        emptied = (
            gpu.with_free(gpu.free_bytes + sum(p.grants.get(gpu.id, 0) for p in placements))
            for gpu in found.gpus
        )
        self._whole = FreeMemory(host, tuple(emptied))

    def offer(
        self, estimate: MemoryEstimate, load_options: LoadOptions, label: str
    ) -> tuple[Placement | None, list[LoadedModel]]:
        """A placement in what is free, if it is as good as one alone, and those worth evicting."""
        alone, everyone = place(estimate, self._whole, load_options, label), list(self._placed)
        on_gpus = [entry for entry, own in self._placed.items() if own.gpu_bytes]
        with suppress(NoRoomError):
            now = place(estimate, self.free, load_options, label)
            if now.reach < alone.reach:
                return None, on_gpus
            if now.capacity.context >= min(alone.capacity.context, load_options.context or 0):
                return now, everyone
        return None, everyone


def _taken(model: LoadedModel, placement: Placement) -> int:
    """The part of a model's grant that the host's free memory already lacks."""
    on_gpus = sum(placement.grants[device] for device in placement.unified if device != CPU)
    return min(model.held_bytes + on_gpus, placement.host_bytes)
