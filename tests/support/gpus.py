"""GPUs as their drivers describe them, and back ends on them."""

from wherry.backends.cuda.driver import DeviceInfo, is_interpreted, usable_gpus
from wherry.backends.loading import load_placed
from wherry.backends.placement import Placement

from support.stepping import all_outputs, roomy_capacity

GIB = 1 << 30
RTX_3060 = DeviceInfo(0, "RTX 3060", 86, 28, 99 << 10, 12 * GIB, 11 * GIB)
H100 = DeviceInfo(0, "H100", 90, 132, 227 << 10, 80 * GIB, 78 * GIB)
RTX_5090 = DeviceInfo(0, "RTX 5090", 120, 170, 99 << 10, 32 * GIB, 31 * GIB)
DESCRIBED = RTX_3060, H100, RTX_5090
INTERPRETER = DeviceInfo(0, "Triton interpreter", 0, 1, GIB, GIB, GIB)


def gpu_for(described=INTERPRETER):
    """The real GPU if there is one. The interpreter cuts its work up as `described` would."""
    return described if is_interpreted() else usable_gpus()[0][0]


def backend_on(graph, devices=(0,), capacity=None, gpu=INTERPRETER, left=0):
    """Each number but the host's stands for the same GPU. `left` layers' experts stay behind."""
    import msgspec

    from wherry.backends.cuda.backend import CudaBackend

    capacity = capacity or roomy_capacity(graph)
    if devices == (0,):
        return CudaBackend(graph, capacity, gpu_for(gpu))
    gpus = tuple(msgspec.structs.replace(gpu_for(gpu), index=n) for n in (0, 1))
    return load_placed(graph, Placement(devices, capacity, {}, (), left), gpus, 2).backend


def cuda_outputs(graph, tokens, chunk_size=128, **settings):
    backend = backend_on(graph, **settings)
    try:
        return all_outputs(backend, graph, tokens, chunk_size)
    finally:
        backend.close()
