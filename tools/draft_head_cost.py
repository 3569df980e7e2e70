"""Times a draft head's step, and prints the acceptance rates at which its drafts break even."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

from wherry.backends.devices import FreeMemory
from wherry.backends.loading import load_placed
from wherry.backends.placement import Placement
from wherry.config import EngineConfig
from wherry.graph.graph import Graph
from wherry.graph.stages import placed_layers
from wherry.protocol.step import Backend, Capacity, Chunk, PageTable, RecurrentState, Step
from wherry.runner.model_files import ModelFiles

_DEPTH, _ROUNDS, _MOST_DRAFTS = 64, 15, 3


def _capacity(graph: Graph) -> Capacity:
    return Capacity(16, 16, 1, 256, 16 * sum(group.page_bytes for group in graph.cache_groups))


def _seconds(backend: Backend, graph: Graph, drafts: int) -> float:
    random, count = np.random.default_rng(), 1 + drafts
    pages = (2 if isinstance(g.kind, RecurrentState) else 8 for g in graph.cache_groups)
    tables = [PageTable(0, range(n)) for n in pages]
    width = sum(port.width for port in graph.inputs.values())
    rows = [(0, random.standard_normal((count, width), np.float32))]
    start = time.perf_counter()
    backend.submit(Step([Chunk([0] * count, _DEPTH, tables, count, None, rows, drafts=drafts)]))
    backend.collect()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file with a draft head")
    config = EngineConfig.from_env()
    _, graph, head, _ = ModelFiles.of("the model", [parser.parse_args().model]).open(config)
    if not head:
        raise SystemExit("the model has no draft head; make one with random_model.py --draft-head")
    placement = Placement(("cpu",) * len(placed_layers(graph)), _capacity(graph), {})
    loaded = load_placed(graph, placement, FreeMemory(1 << 40), config, head, _capacity(head))
    assert loaded.draft
    loaded.tune(config)
    steps = [
        (loaded.draft, head, 0),
        *((loaded.backend, graph, n) for n in range(_MOST_DRAFTS + 1)),
    ]
    rounds = [[_seconds(*step) for step in steps] for _ in range(_ROUNDS)]
    loaded.close()
    drafting, plain, *verifying = map(statistics.median, zip(*rounds, strict=True))
    print(f"a plain step takes {plain * 1e3:.1f} ms, and the head's {drafting / plain:.2f} of that")
    rates = np.linspace(0, 1, 1001)
    for drafts, seconds in enumerate(verifying, 1):
        cost = (seconds + drafts * drafting) / plain
        gains = sum(rates**n for n in range(drafts + 1)) / cost
        even = np.interp(1, gains, rates)
        print(
            f"{drafts} drafts cost {cost:.2f} steps, break even at {even:.0%} accepted, "
            f"and gain {np.interp(0.8, rates, gains):.2f} times at 80%"
        )


if __name__ == "__main__":
    main()
