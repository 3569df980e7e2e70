"""Checks an adapter, chooses its tiles, and times it beside the processor.

It is a program of its own, since wgpu ends the process when a device fails.
"""

import math
import sys
from contextlib import closing
from functools import partial

import msgspec
import numpy as np

from wherry.backends.cpu.driver import CpuDriver
from wherry.backends.devices import CPU, DeviceInfo, FreeMemory
from wherry.backends.speed import (
    CAPACITY,
    PREFILL_TOKENS,
    matmuls_graph,
    measure_speed,
    run_step,
    step_seconds,
)
from wherry.backends.wgpu.backend import WgpuBackend
from wherry.backends.wgpu.device import Device
from wherry.backends.wgpu.kernels.shader import Features
from wherry.backends.wgpu.self_check import passes, usual_cases
from wherry.backends.wgpu.tiles import Choices, Findings, Tiles, candidates
from wherry.config import EngineConfig
from wherry.graph.graph import Graph
from wherry.graph.stages import Stage
from wherry.protocol.step import Backend, Capacity

_ROUNDS = 3


def survey(gpu: DeviceInfo, config: EngineConfig) -> Findings:
    offered = Device(gpu).features
    # A driver that is wrong with the optional features may be right without them.
    for features in dict.fromkeys((offered, Features())):
        opener = partial(WgpuBackend.whole, gpu, Choices(features))
        checks = {name: passes(make(), opener) for name, make in usual_cases().items()}
        if all(checks.values()):
            break
    else:
        return Findings(checks)
    matmuls = matmuls_graph(512, 1) if gpu.is_software else matmuls_graph()
    choices = Choices(
        features, Tiles() if gpu.is_software else fastest_tiles(gpu, features, matmuls)
    )

    def on_the_cpu(graph: Graph, capacity: Capacity) -> Backend:
        processor = FreeMemory(0).devices[CPU]
        return CpuDriver(config).open(processor, graph, [Stage(CPU, graph.ops)], capacity)

    own = measure_speed(partial(WgpuBackend.whole, gpu, choices), matmuls)
    return Findings(checks, choices, (own, measure_speed(on_the_cpu, matmuls)))


def fastest_tiles(gpu: DeviceInfo, features: Features, matmuls: Graph) -> Tiles:
    """Times the candidates in alternating rounds. One that changes the result is left out."""
    tiles, listed = Tiles(), candidates(features, Device(gpu).limits.workgroup_bytes)
    with closing(WgpuBackend.whole(gpu, Choices(features), matmuls, CAPACITY)) as backend:
        for path, tokens, rivals in zip(Tiles._fields, (1, 4, PREFILL_TOKENS), listed, strict=True):
            backend.retile(tiles)
            wanted = run_step(backend, tokens)
            times = {tiles._replace(**{path: tile}): math.inf for tile in rivals}
            for trial in [*times] * _ROUNDS:
                backend.retile(trial)
                error = np.linalg.norm(run_step(backend, tokens) - wanted)
                if error < 0.01 * np.linalg.norm(wanted):
                    times[trial] = min(times[trial], step_seconds(backend, tokens))
            tiles = min(times, key=times.__getitem__) if min(times.values()) < math.inf else tiles
    return tiles


if __name__ == "__main__":
    found = survey(msgspec.json.decode(sys.argv[1], type=DeviceInfo), EngineConfig.from_env())
    print(msgspec.json.encode(found).decode())
