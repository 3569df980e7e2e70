"""GPUs as their drivers describe them, and back ends on them."""

import msgspec

from wherry.backends.devices import DeviceInfo, FreeMemory
from wherry.backends.drivers import discover
from wherry.backends.loading import load_placed
from wherry.backends.placement import Placement
from wherry.graph.stages import placed_layers

from support.stepping import all_outputs, engine_config, roomy_capacity

GIB = 1 << 30
GPU, SECOND_GPU = "cuda:0", "cuda:1"
RTX_3060 = DeviceInfo("cuda", 0, "RTX 3060", 12 * GIB, 11 * GIB, False, 86, 28, 99 << 10)
H100 = DeviceInfo("cuda", 0, "H100", 80 * GIB, 78 * GIB, False, 90, 132, 227 << 10)
RTX_5090 = DeviceInfo("cuda", 0, "RTX 5090", 32 * GIB, 31 * GIB, False, 120, 170, 99 << 10)
B200 = DeviceInfo("cuda", 0, "B200", 180 * GIB, 178 * GIB, False, 100, 148, 227 << 10)
DESCRIBED = RTX_3060, H100, B200, RTX_5090
INTERPRETER = DeviceInfo("cuda", 0, "Triton interpreter", GIB, GIB, False, 0, 1, GIB)


def is_interpreted():
    return engine_config().triton_interprets


def gpu_for(described=INTERPRETER):
    """The real GPU if there is one. The interpreter cuts its work up as `described` would."""
    return described if is_interpreted() else discover(engine_config())[0].gpus[0]


def backend_on(graph, devices=None, capacity=None, gpu=INTERPRETER, left=0):
    """Both GPUs' ids stand for the same one. `left` layers' experts stay on the processor."""
    devices = devices or (GPU,) * len(placed_layers(graph))
    placement = Placement(devices, capacity or roomy_capacity(graph), {}, (), left)
    gpus = tuple(msgspec.structs.replace(gpu_for(gpu), index=n) for n in (0, 1))
    return load_placed(graph, placement, FreeMemory(GIB, gpus), engine_config(threads=2)).backend


def cuda_outputs(graph, tokens, chunk_size=128, **settings):
    backend = backend_on(graph, **settings)
    try:
        return all_outputs(backend, graph, tokens, chunk_size)
    finally:
        backend.close()
