"""Measures how fast a GPU reads its memory, and multiplies 16-bit floats."""

import time
from collections.abc import Callable

import torch

from wherry.backends.devices import DeviceInfo, Roofline

_READ_BYTES, _SIDE, _CALLS, _TRIES = 1 << 30, 4096, 10, 3


def measure_roofline(gpu: DeviceInfo) -> Roofline:
    place = torch.device("cuda", gpu.index)

    def calls_a_second(work: Callable[[], object]) -> float:
        times = []
        for _ in range(_TRIES):
            torch.cuda.synchronize(place)
            started = time.perf_counter()
            for _ in range(_CALLS):
                work()
            torch.cuda.synchronize(place)
            times.append(time.perf_counter() - started)
        return _CALLS / min(times)

    block = torch.ones(min(_READ_BYTES, gpu.free_bytes // 2) // 4, device=place)
    matrix = torch.randn(_SIDE, _SIDE, dtype=torch.float16, device=place)
    products = calls_a_second(lambda: matrix @ matrix)
    return Roofline(block.nbytes * calls_a_second(block.sum), _SIDE**3 * products)
