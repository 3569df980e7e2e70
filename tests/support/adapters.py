"""Back ends on the adapter that wgpu finds, which without a GPU is Mesa's lavapipe."""

from contextlib import closing
from functools import cache

import pytest

from wherry.backends.drivers import discover
from wherry.errors import WherryError
from wherry.graph.stages import Stage

from support.stepping import all_outputs, engine_config, roomy_capacity


@cache
def adapter():
    try:
        return discover(engine_config(backend="wgpu"))[0].gpus[0]
    except WherryError as error:
        pytest.fail(f"{error} (on Debian: apt-get install mesa-vulkan-drivers libvulkan1)")


def wgpu_backend(graph, capacity=None, tiles=None, features=None, **limits):
    """`limits` are lowered from the adapter's own."""
    from wherry.backends.wgpu.backend import WgpuBackend
    from wherry.backends.wgpu.device import Device
    from wherry.backends.wgpu.tiles import Tiles

    device = Device(adapter(), features)
    device.limits = device.limits._replace(**limits)
    stages = [Stage(adapter().id, graph.ops)]
    return WgpuBackend(graph, capacity or roomy_capacity(graph), device, stages, tiles or Tiles())


def wgpu_outputs(graph, tokens, chunk_size=128, **settings):
    with closing(wgpu_backend(graph, **settings)) as backend:
        return all_outputs(backend, graph, tokens, chunk_size)
