"""Loads a graph onto the devices where it is placed."""

from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import msgspec

from wherry import settings
from wherry.backends.cpu.backend import CpuBackend
from wherry.backends.cuda.cards import Card, CardError, CardFullError
from wherry.backends.needs import Needs
from wherry.backends.placement import HOST, Placement, Room, Wishes, place
from wherry.backends.relay import Leg, Relay
from wherry.errors import WherryError
from wherry.graph.ops import Graph
from wherry.graph.stages import Stage, layers_of, stages_of
from wherry.step import Backend, Limits
from wherry.units import format_size

# After a card has run out, it is asked for this much of what it could not give.
_RETREAT = 0.8


class LoadedGraph(NamedTuple):
    backend: Backend
    placement: Placement


def load_graph(
    graph: Graph, needs: Needs, room: Room, wishes: Wishes, label: str, threads: int | None
) -> LoadedGraph:
    """A card that fails gets a smaller share, or none, and the placement's notes say so."""
    setbacks: dict[int, str] = {}
    while True:
        placement = place(needs, room, wishes, label)
        try:
            backend = backend_for(graph, placement, room.cards, threads)
        except CardFullError as error:
            full = error.card
            free = int(_RETREAT * placement.grants[full.index])
            smaller = msgspec.structs.replace(full, free_bytes=free)
            room = replace(room, cards=tuple(smaller if c == full else c for c in room.cards))
            setbacks[full.index] = f"{error} at load, so it gives no more than {format_size(free)}"
        except CardError as error:
            if settings.backend() == "cuda":
                raise WherryError(f"WHERRY_BACKEND is cuda, but {error}") from None
            room, setbacks = replace(room, cards=()), {HOST: f"the GPU is not used, since {error}"}
        else:
            notes = (*setbacks.values(), *placement.notes)
            return LoadedGraph(backend, replace(placement, notes=notes))


def backend_for(
    graph: Graph, placement: Placement, cards: tuple[Card, ...], threads: int | None
) -> Backend:
    pairs = zip(layers_of(graph), placement.devices, strict=True)
    stages = stages_of(graph, [device for ops, device in pairs for _ in ops])
    legs: dict[int, Leg] = {}
    with ExitStack() as loaded:
        # Cards go first, since they are the ones that may turn out too small.
        for device in sorted(set(placement.devices), reverse=True):
            own = [stage for stage in stages if stage.device == device]
            if device == HOST:
                legs[device] = CpuBackend(graph, placement.limits, threads, stages=own)
            else:
                card = next(card for card in cards if card.index == device)
                legs[device] = _on_card(graph, placement.limits, card, own)
            loaded.callback(legs[device].close)
        loaded.pop_all()
    return Relay(graph, placement.limits, stages, legs) if len(legs) > 1 else legs[stages[0].device]


def _on_card(graph: Graph, limits: Limits, card: Card, stages: list[Stage]) -> Leg:
    try:
        # PyTorch is optional, and takes seconds to import.
        from wherry.backends.cuda.backend import CudaBackend
    except (ImportError, OSError) as error:
        raise CardError(f"PyTorch or Triton is broken ({error}); install them again") from None
    return CudaBackend(graph, limits, card, stages)
