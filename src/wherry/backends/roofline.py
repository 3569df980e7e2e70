"""Prints, as JSON, how fast each device reads memory and multiplies. It is a program of its own."""

import json

from wherry.backends.drivers import discover, drivers_for
from wherry.config import EngineConfig


def main() -> None:
    config = EngineConfig.from_env()
    drivers, (memory, _) = drivers_for(config), discover(config)
    devices = {}
    for id, device in reversed(memory.devices.items()):
        if found := drivers[device.driver].roofline(device):
            read, multiplied = found
            devices[id] = {"bytes_per_s": read, "operations_per_s": 2 * multiplied}
    print(json.dumps({"devices": devices}))


if __name__ == "__main__":
    main()
