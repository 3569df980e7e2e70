"""Asks NVIDIA's driver for its GPUs, and prints them as JSON. It is run as a program of its own.

Only a process with a context on a GPU can learn its free memory, and the server should hold none.
That figure then allows for the context that a runner will have. The driver itself applies
CUDA_VISIBLE_DEVICES, so its numbers for the GPUs are the runner's.
"""

import json
import sys
from ctypes import CDLL, byref, c_int, c_size_t, c_void_p, create_string_buffer

_NO_DEVICE = 100
_ATTRIBUTES = {"processors": 16, "major": 75, "minor": 76, "shared_bytes": 97, "integrated": 18}


class _DriverError(Exception):
    pass


def _check(status: int) -> None:
    if status:
        raise _DriverError(f"CUDA error {status}")


def _gpu(driver: CDLL, index: int) -> dict[str, object]:
    device, value, version, context = c_int(), c_int(), c_int(), c_void_p()
    _check(driver.cuDriverGetVersion(byref(version)))
    name, free, total = create_string_buffer(256), c_size_t(), c_size_t()
    _check(driver.cuDeviceGet(byref(device), index))
    _check(driver.cuDeviceGetName(name, len(name), device))
    _check(driver.cuDeviceTotalMem_v2(byref(total), device))
    facts = {}
    for fact, number in _ATTRIBUTES.items():
        _check(driver.cuDeviceGetAttribute(byref(value), number, device))
        facts[fact] = value.value
    # A GPU that is full, or another program's alone, gives no context, and has nothing free.
    if not driver.cuDevicePrimaryCtxRetain(byref(context), device):
        _check(driver.cuCtxSetCurrent(context))
        _check(driver.cuMemGetInfo_v2(byref(free), byref(total)))
        driver.cuDevicePrimaryCtxRelease_v2(device)
    return {
        "driver": "cuda",
        "index": index,
        "is_unified": bool(facts.pop("integrated")),
        "name": name.value.decode(errors="replace"),
        "capability": 10 * facts.pop("major") + facts.pop("minor"),
        "version": f"CUDA {version.value // 1000}.{version.value % 1000 // 10}",
        # A context can be lost by a fault of one kernel, and a new one is then sound.
        "losses_allowed": 1,
        "total_bytes": total.value,
        "free_bytes": free.value,
        **facts,
    }


def main() -> None:
    driver, count = CDLL(sys.argv[1]), c_int()
    try:
        if (status := driver.cuInit(0)) != _NO_DEVICE:
            _check(status)
            _check(driver.cuDeviceGetCount(byref(count)))
        print(json.dumps([_gpu(driver, index) for index in range(count.value)]))
    except _DriverError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
