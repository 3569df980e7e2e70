"""Prints, as JSON, how fast each device reads memory and multiplies. It is a program of its own."""

import json

from wherry.backends.cpu.roofline import measure_roofline
from wherry.backends.cuda.driver import usable_gpus
from wherry.backends.placement import HOST, device_name


def main() -> None:
    found = {HOST: measure_roofline()}
    for gpu in usable_gpus()[0]:
        if gpu.capability:
            from wherry.backends.cuda.roofline import measure_gpu

            found[gpu.index] = measure_gpu(gpu)
    devices = {
        device_name(device): {"bytes_per_s": read, "operations_per_s": 2 * multiplied}
        for device, (read, multiplied) in found.items()
    }
    print(json.dumps({"devices": devices}))


if __name__ == "__main__":
    main()
