"""Prints, as JSON, how fast each device reads memory and multiplies. It is a program of its own."""

import json

from wherry.backends.devices import CPU
from wherry.backends.drivers import discover, drivers_for
from wherry.config import EngineConfig


def main() -> None:
    config = EngineConfig.from_env()
    drivers, (memory, _) = drivers_for(config), discover(config)
    devices = {}
    for id, device in reversed(memory.devices.items()):
        # An emulated GPU has no rates worth knowing.
        if id == CPU or device.capability:
            read, multiplied = drivers[device.driver].roofline(device)
            devices[id] = {"bytes_per_s": read, "operations_per_s": 2 * multiplied}
    print(json.dumps({"devices": devices}))


if __name__ == "__main__":
    main()
