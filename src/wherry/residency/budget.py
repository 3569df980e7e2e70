"""What memory there is for a model that is about to be loaded."""

from contextlib import suppress

import msgspec

from wherry import machine, settings
from wherry.backends.cuda.cards import Card
from wherry.backends.needs import Needs
from wherry.backends.placement import Placement, Room, Wishes, place
from wherry.errors import NoRoomError
from wherry.residency.resident import Resident


class Budget:
    def __init__(self, residents: list[Resident], cards: list[Card]) -> None:
        self._placed = {r: r.placement for r in residents if r.placement}
        placements = self._placed.values()
        host = settings.memory_limit() or machine.available_memory() + sum(
            min(resident.held_bytes, own.host_bytes) for resident, own in self._placed.items()
        )
        # A card's memory is taken at load, so what its driver calls free allows for the others.
        self.free = Room(host - sum(own.host_bytes for own in placements), tuple(cards))
        emptied = (
            msgspec.structs.replace(
                card,
                free_bytes=card.free_bytes + sum(p.grants.get(card.index, 0) for p in placements),
            )
            for card in cards
        )
        self._whole = Room(host, tuple(emptied))

    def offer(
        self, needs: Needs, wishes: Wishes, label: str
    ) -> tuple[Placement | None, list[Resident]]:
        """A placement in what is free, if it is as good as one alone, and those worth evicting."""
        alone, everyone = place(needs, self._whole, wishes, label), list(self._placed)
        on_cards = [resident for resident, own in self._placed.items() if own.card_bytes]
        with suppress(NoRoomError):
            now = place(needs, self.free, wishes, label)
            if now.reach < alone.reach:
                return None, on_cards
            if now.limits.context >= min(alone.limits.context, wishes.context or 0):
                return now, everyone
        return None, everyone
