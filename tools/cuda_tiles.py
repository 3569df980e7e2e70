"""Times each CUDA kernel of a model's step, and then the matmuls in other tiles."""

import argparse
import statistics
from contextlib import closing
from pathlib import Path

from gpu_benchmark import model_file

from wherry.backends.cuda import tiles
from wherry.backends.cuda.backend import CudaBackend
from wherry.backends.cuda.tiles import MatmulTile
from wherry.backends.drivers import discover
from wherry.config import EngineConfig
from wherry.graph.stages import Stage
from wherry.models import build_graph
from wherry.protocol.phases import KernelUse
from wherry.protocol.step import PAGE_TOKENS, Capacity, Chunk, PageTable, Step
from wherry.weights.gguf_file import open_gguf

# By the tokens of the step.
_RIVALS: dict[int, list[tuple[int, ...]]] = {
    1: [
        (16, 8, 8, 4, 4, 128),
        (32, 8, 4, 4, 4, 128),
        (32, 8, 16, 8, 3, 128),
        (64, 8, 4, 8, 4, 128),
    ],
    16: [(32, 16, 4, 4, 4), (32, 16, 8, 8, 4), (64, 16, 2, 4, 4)],
    64: [(32, 64, 2, 4, 4), (64, 32, 2, 4, 4), (64, 64, 2, 8, 4), (128, 64, 1, 8, 4)],
    1024: [(64, 128, 1, 4, 4), (128, 64, 1, 4, 4), (128, 128, 1, 8, 3), (128, 256, 1, 8, 3)],
}


def kernel_times(backend: CudaBackend, tokens: int, rounds: int) -> dict[str, float]:
    """The median microseconds, after a step that may compile."""
    chunk = Chunk([1] * tokens, 0, [PageTable(0, range(tokens // PAGE_TOKENS + 1))], 1)
    steps = [dict[str, KernelUse]() for _ in range(rounds + 1)]
    for kernels in steps:
        backend.submit(Step([chunk], kernels=kernels))
        backend.collect()
    return {name: statistics.median(s[name].duration for s in steps[1:]) / 1e3 for name in steps[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="llama3.1-8b")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, nargs="*", choices=_RIVALS, default=_RIVALS)
    parser.add_argument("--rivals", type=int, help="the most for each size of step")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    given, config = parser.parse_args(), EngineConfig.from_env()
    graph = build_graph(open_gguf(model_file(given.shape, given.layers, given.folder)[0]))
    gpu, pages = discover(config)[0].gpus[0], max(_RIVALS) // PAGE_TOKENS + 1
    capacity = Capacity(1024, 8, 1, 1024, pages * graph.cache_groups[0].page_bytes)
    with closing(CudaBackend(graph, capacity, gpu, [Stage(gpu.id, graph.ops)], config)) as backend:
        for tokens in given.tokens:
            print(f"\n{tokens} tokens, in microseconds")
            for name, spent in kernel_times(backend, tokens, given.rounds).items():
                print(f"{spent:10.0f}  {name}")
            most = min(most for most in tiles.MATMULS if tokens <= most)
            rivals = [MatmulTile(*numbers) for numbers in _RIVALS[tokens][: given.rivals]]
            # The usual one comes last, and so stays.
            for tile in [*rivals, tiles.MATMULS[most]]:
                tiles.MATMULS[most] = tile
                try:
                    times = kernel_times(backend, tokens, given.rounds)
                    print(
                        f"{sum(t for name, t in times.items() if 'matmul' in name):10.0f}  {tile}"
                    )
                except Exception as error:
                    print(f"{'failed':>10}  {tile}: {str(error).strip().splitlines()[-1]}")


if __name__ == "__main__":
    main()
