"""Decides which device runs each layer, and how large the cache is. It touches no device."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile
from typing import NamedTuple

from wherry import settings
from wherry.backends.cuda.cards import Card
from wherry.backends.needs import CUDA_RUNTIME_BYTES, Needs, Stepping
from wherry.errors import NoRoomError, RequestError
from wherry.graph.graph import Graph
from wherry.graph.stages import is_experts, layers_of
from wherry.options import Options
from wherry.step import Limits
from wherry.units import format_size

# The processor's number, among those of the cards.
HOST = -1
# A model that cannot hold this much of its context is not worth loading.
_LEAST_CONTEXT = 2048
# A model runs whole on cards if this much of its context fits beside it.
_WHOLE_CONTEXT = 4096
# A card's memory is taken at load. A split leaves room for this much, and so does any placement
# on a card that can.
_USUAL_CONTEXT = 8192


@dataclass(frozen=True)
class Room:
    host_bytes: int
    cards: tuple[Card, ...] = ()


@dataclass(frozen=True)
class Wishes:
    # Each is None if the user has left it open.
    context: int | None = None
    layers_on_cards: int | None = None
    main_card: int | None = None

    @classmethod
    def of(cls, options: Options) -> "Wishes":
        layers, main = (None if n < 0 else n for n in (options.num_gpu, options.main_gpu))
        return cls(options.num_ctx or settings.context_length(), layers, main)


class Use(NamedTuple):
    """The bytes that a device gives to its layers."""

    weights: int
    workspace: int
    cache: int


@dataclass(frozen=True)
class Placement:
    # For each layer.
    devices: tuple[int, ...]
    limits: Limits
    uses: dict[int, Use]
    notes: tuple[str, ...] = ()
    # The experts of this many of the first layers run on the processor, wherever the rest does.
    experts_on_host: int = 0
    runtime_bytes: int = 0
    # The context that there would be if the cache took all that is spare on these devices.
    longest_possible: int = 0

    @property
    def grants(self) -> dict[int, int]:
        return {device: sum(use) for device, use in self.uses.items()}

    @property
    def reach(self) -> tuple[int, int]:
        """The more of the model is on cards, the greater."""
        return self.layers_on_cards, -self.experts_on_host

    @property
    def layers_on_cards(self) -> int:
        return len(self.devices) - self.devices.count(HOST)

    @property
    def card_bytes(self) -> int:
        return sum(self.grants.values()) - self.grants[HOST]

    @property
    def host_bytes(self) -> int:
        return self.grants[HOST] + self.runtime_bytes


def place(needs: Needs, room: Room, wishes: Wishes, label: str) -> Placement:
    cards = _in_order(room.cards, wishes.main_card)
    left = _experts_left(needs, cards, wishes)
    experts = [layer.part(of_experts=True) for layer in needs.layers[:left]]
    needs = needs.without_experts(left) if left else needs
    devices = _devices(needs, cards, wishes)
    stepping = needs.host_stepping if HOST in devices else needs.card_stepping
    free = {card.index: card.free_bytes for card in room.cards if card.index in devices}
    runtime = needs.runtime_bytes + CUDA_RUNTIME_BYTES * bool(free)
    free[HOST] = room.host_bytes - runtime
    own = {
        d: [layer for layer, at in zip(needs.layers, devices, strict=True) if at == d] for d in free
    }
    own[HOST] += experts
    costs = {device: needs.cost(own[device], stepping, is_card=device != HOST) for device in free}
    least = needs.cache_bytes(_LEAST_CONTEXT, stepping)
    if costs[HOST].total(least) > free[HOST]:
        raise NoRoomError(
            f"{label} needs {format_size(costs[HOST].total(least) + runtime)} of "
            f"memory and only {format_size(room.host_bytes)} is available; use a smaller model or "
            "quantization, or free some memory"
        )
    spare = min(cost.cache_within(free[d]) for d, cost in costs.items() if d in devices)
    context = max(wishes.context or 0, _USUAL_CONTEXT if len(free) > 1 else _LEAST_CONTEXT)
    # Unless the context needs it, half of what is spare stays free for other models.
    wanted = max(min(needs.ample_cache_bytes, spare / 2), needs.cache_bytes(context, stepping))
    cache = int(min(spare, wanted))
    lengths, size_of = (
        range(1, needs.trained_context + 1),
        partial(needs.cache_bytes, stepping=stepping),
    )
    return Placement(
        devices,
        replace(
            stepping.limits, context=bisect_right(lengths, cache, key=size_of), cache_bytes=cache
        ),
        {d: Use(c.weights, c.workspace, c.total(cache) - c.fixed_bytes) for d, c in costs.items()},
        _notes(devices, left, room, wishes),
        left,
        runtime,
        bisect_right(lengths, spare, key=size_of),
    )


def devices_of_ops(graph: Graph, placement: Placement) -> list[int]:
    return [
        HOST if n < placement.experts_on_host and is_experts(op) else device
        for n, (ops, device) in enumerate(zip(layers_of(graph), placement.devices, strict=True))
        for op in ops
    ]


def device_name(device: int) -> str:
    return "cpu" if device == HOST else f"cuda:{device}"


def _in_order(cards: tuple[Card, ...], main: int | None) -> list[Card]:
    if cards and main is not None and all(card.index != main for card in cards):
        listed = ", ".join(f"{card.index} ({card.name})" for card in cards)
        raise RequestError(f"option main_gpu cannot be {main}; choose among {listed}")
    return sorted(cards, key=lambda card: (card.index != main, -card.free_bytes))


def _experts_left(needs: Needs, cards: list[Card], wishes: Wishes) -> int:
    """A token reads few of them, so they are what the processor is least slow at."""
    total = len(needs.layers)
    if not cards or wishes.layers_on_cards is not None or not any(x.experts for x in needs.layers):
        return 0
    if HOST not in _devices(needs, cards, wishes):
        return 0
    roomy = replace(wishes, context=wishes.context or _USUAL_CONTEXT)
    return bisect_left(
        range(total),
        True,
        1,
        key=lambda n: HOST not in _devices(needs.without_experts(n), cards, roomy),
    )


def _devices(needs: Needs, cards: list[Card], wishes: Wishes) -> tuple[int, ...]:
    total, asked = len(needs.layers), wishes.layers_on_cards
    wanted = total if asked is None else min(asked, total)
    stepping = needs.card_stepping if wanted == total else needs.host_stepping
    # One who names a number of layers would rather have those than a long context.
    least = max(_LEAST_CONTEXT, wishes.context or (_WHOLE_CONTEXT if asked is None else 0))
    contexts = [
        least,
        *takewhile(lambda n: n <= needs.trained_context, (least << n for n in count(1))),
    ]
    for used in range(1, len(cards) + 1):
        # The longest context that fits shares the layers out most evenly.
        for context in reversed(contexts):
            if len(found := _fill(needs, cards[:used], wanted, context, stepping)) == wanted:
                return (HOST,) * (total - wanted) + found
    context = least if wishes.context or asked is not None else _USUAL_CONTEXT
    found = _fill(needs, cards, min(wanted, total - 1), context, needs.host_stepping)
    return (HOST,) * (total - len(found)) + found


def _fill(
    needs: Needs, cards: list[Card], most: int, context: int, stepping: Stepping
) -> tuple[int, ...]:
    """The cards of the last layers. From the end, each card takes as many as it can hold."""
    found: tuple[int, ...] = ()
    cache = needs.cache_bytes(context, stepping)
    for card in cards:
        left = needs.layers[: len(needs.layers) - len(found)]
        counts = range(1, most - len(found) + 1)
        sizes = [needs.cost(left[-n:], stepping, is_card=True).total(cache) for n in counts]
        found = (card.index,) * bisect_right(sizes, card.free_bytes) + found
    return found


def _notes(devices: tuple[int, ...], left: int, room: Room, wishes: Wishes) -> tuple[str, ...]:
    placed, asked, total = len(devices) - devices.count(HOST), wishes.layers_on_cards, len(devices)
    if not room.cards or (placed == min(total, total if asked is None else asked) and not left):
        return ()
    free = format_size(max(0, sum(card.free_bytes for card in room.cards)))
    what = f"only {placed} of the {total} layers fit" if placed < total else "not all of it fits"
    rest = "the rest" if placed < total else f"the experts of {left} of its {total} layers"
    return (
        f"{what} in the {free} that is free on the GPU, and the CPU runs {rest}; a smaller "
        "quantization or num_ctx would be faster",
    )
