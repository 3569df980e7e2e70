"""Prints, as JSON, how fast each device reads memory and multiplies. It is a program of its own."""

import json

from wherry.backends.cpu.ceilings import measure_ceilings
from wherry.backends.cuda.cards import usable_cards
from wherry.backends.placement import HOST, device_name


def main() -> None:
    found = {HOST: measure_ceilings()}
    for card in usable_cards()[0]:
        if card.capability:
            from wherry.backends.cuda.ceilings import measure_card

            found[card.index] = measure_card(card)
    devices = {
        device_name(device): {"bytes_per_s": read, "operations_per_s": 2 * multiplied}
        for device, (read, multiplied) in found.items()
    }
    print(json.dumps({"devices": devices}))


if __name__ == "__main__":
    main()
