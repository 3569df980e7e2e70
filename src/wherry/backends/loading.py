"""Loads a graph onto the devices where it is placed."""

from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import msgspec

from wherry import settings
from wherry.backends.cpu.backend import CpuBackend
from wherry.backends.cpu.processor import chosen_isa, thread_count
from wherry.backends.cpu.team import Team
from wherry.backends.cuda.cards import Card, CardError, CardFullError
from wherry.backends.needs import Needs
from wherry.backends.placement import HOST, Placement, Room, Wishes, devices_of_ops, place
from wherry.backends.relay import Leg, Relay
from wherry.disk_cache import source_digest
from wherry.errors import WherryError
from wherry.graph.graph import Graph
from wherry.graph.stages import Stage, stages_of
from wherry.phases import timed
from wherry.step import Backend, Limits
from wherry.units import format_size

# After a card has run out, it is asked for this much of what it could not give.
_RETREAT = 0.8
_ARITHMETIC = ("backends/**/*.py", "graph/*.py", "models/*.py", "weights/*.py", "step.py")


class LoadedGraph(NamedTuple):
    backend: Backend
    placement: Placement
    draft: Backend | None = None

    def close(self) -> None:
        for backend in filter(None, (self.backend, self.draft)):
            backend.close()


def load_graph(
    graph: Graph,
    needs: Needs,
    room: Room,
    wishes: Wishes,
    label: str,
    threads: int | None,
    draft: Graph | None = None,
) -> LoadedGraph:
    """A card that fails gets a smaller share, or none, and the placement's notes say so."""
    setbacks: dict[int, str] = {}
    while True:
        placement = place(needs, room, wishes, label)
        try:
            loaded = load_placed(graph, placement, room.cards, threads, draft, needs.draft_limits)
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
            return loaded._replace(placement=replace(placement, notes=notes))


def load_placed(
    graph: Graph,
    placement: Placement,
    cards: tuple[Card, ...],
    threads: int | None,
    draft: Graph | None = None,
    draft_limits: Limits | None = None,
) -> LoadedGraph:
    devices = devices_of_ops(graph, placement)
    stages = stages_of(graph, devices)
    with ExitStack() as loaded:
        # Two teams would take cores from each other while they wait.
        team = Team(chosen_isa(), thread_count(threads)) if HOST in devices else None
        if team:
            loaded.callback(team.close)

        def load(device: int, graph: Graph, limits: Limits, own: list[Stage]) -> Leg:
            leg: Leg
            if device == HOST:
                leg = CpuBackend(graph, limits, threads, stages=own, team=team)
            else:
                leg = _on_card(graph, limits, next(c for c in cards if c.index == device), own)
            loaded.callback(leg.close)
            return leg

        # Cards go first, since they are the ones that may turn out too small.
        legs = {
            device: load(device, graph, placement.limits, [s for s in stages if s.device == device])
            for device in sorted(set(devices), reverse=True)
        }
        last = stages[-1].device
        small = load(last, draft, draft_limits, []) if draft and draft_limits else None
        loaded.pop_all()
    backend = Relay(graph, placement.limits, stages, legs) if len(legs) > 1 else legs[last]
    return LoadedGraph(backend, placement, small)


def numerics(placement: Placement, cards: tuple[Card, ...]) -> str:
    """All that decides the bytes of a cache page, but for the weights and the tokens."""
    kinds = {card.index: f"sm_{card.capability} {card.index}" for card in cards}
    devices = [kinds.get(device, chosen_isa().name) for device in placement.devices]
    return repr((source_digest(_ARITHMETIC), settings.cache_format(), devices, placement.reach))


def _on_card(graph: Graph, limits: Limits, card: Card, stages: list[Stage]) -> Leg:
    try:
        # PyTorch is optional, and takes seconds to import.
        with timed("import PyTorch"):
            from wherry.backends.cuda.backend import CudaBackend
    except (ImportError, OSError) as error:
        raise CardError(f"PyTorch or Triton is broken ({error}); install them again") from None
    return CudaBackend(graph, limits, card, stages)
