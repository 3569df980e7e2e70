"""The workload, and the figures that come of it."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

from wherry.cli.bench.servers import Server, Timing
from wherry.units import ceil_div

Figures = dict[str, float | None]

# Each is one token in the usual vocabularies.
_WORDS = (
    *("rain", "field", "stone", "north", "fire", "glass"),
    *("horse", "train", "salt", "song", "wall"),
)
# It leads into a long text, so that replies seldom end early.
_OPENING = "\n\nPart One\n\nIt had rained for a week when the letter came, and"
_OPENING_TOKENS = 16
_USUAL_GAPS = 16


@dataclass(frozen=True)
class Workload:
    parallel: tuple[int, ...]
    prompt_tokens: int
    tokens: int
    rounds: int
    long_prompt: int

    @property
    def context(self) -> int:
        """The context to ask for, with room for a vocabulary that needs more tokens."""
        return 3 * max(self.prompt_tokens + self.tokens, self.long_prompt) // 2


def ask(server: Server, prompt_tokens: int, tokens: int) -> Timing:
    timing = Timing()
    for _ in server.stream(_new_prompt(prompt_tokens), tokens, timing):
        pass
    return timing


def _new_prompt(tokens: int) -> str:
    """A prompt that no cache has seen."""
    return " ".join(random.choices(_WORDS, k=max(4, tokens - _OPENING_TOKENS))) + _OPENING


def run_together(server: Server, workload: Workload, count: int) -> Figures:
    with ThreadPoolExecutor(count) as pool:
        asking = [
            pool.submit(ask, server, workload.prompt_tokens, workload.tokens) for _ in range(count)
        ]
        return summarize([future.result() for future in asking])


def summarize(timings: list[Timing]) -> Figures:
    start = min(timing.start for timing in timings)
    wall = max(timing.end for timing in timings) - start
    gaps = sorted(gap for timing in timings for gap in _gaps(timing.arrivals))
    rates = [
        (t.output_tokens - 1) / (t.arrivals[-1] - t.first) for t in timings if len(t.arrivals) > 1
    ]
    prompts = sum(timing.prompt_tokens for timing in timings)
    return {
        "first_token_s": statistics.median(timing.first - timing.start for timing in timings),
        "gap_p50_s": _percentile(gaps, 50),
        "gap_p99_s": _percentile(gaps, 99),
        "prompt_tokens_per_s": prompts / (max(t.first for t in timings) - start) or None,
        "decode_tokens_per_s": statistics.median(rates) if rates else None,
        "total_tokens_per_s": sum(timing.output_tokens for timing in timings) / wall,
        "wall_s": wall,
    }


def run_beside_long_prompt(server: Server, workload: Workload) -> Figures:
    """Gaps of one stream, alone and then while another request's prompt is read."""
    usual: list[float] = []
    disturbed: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        reading, since = None, float("inf")
        # A reply that ends early is followed by another.
        for _ in range(100):
            timing = Timing()
            for _ in server.stream(_new_prompt(0), workload.context // 2, timing):
                for gap in _gaps(timing.arrivals[-2:]):
                    (usual if timing.arrivals[-1] < since else disturbed).append(gap)
                if not reading and len(usual) >= _USUAL_GAPS:
                    reading, since = (
                        pool.submit(ask, server, workload.long_prompt, 1),
                        time.perf_counter(),
                    )
                if reading and reading.done():
                    break
            if reading and reading.done():
                break
        long = reading.result() if reading else None
    return {
        "usual_gap_s": statistics.median(usual) if usual else None,
        "median_gap_s": statistics.median(disturbed) if disturbed else None,
        "longest_gap_s": max(disturbed, default=None),
        "long_prompt_s": long.first - long.start if long else None,
    }


def medians(rounds: list[Figures]) -> Figures:
    found = {
        name: [x for figures in rounds if (x := figures[name]) is not None] for name in rounds[0]
    }
    return {name: statistics.median(values) if values else None for name, values in found.items()}


def _gaps(arrivals: list[float]) -> list[float]:
    return [later - earlier for earlier, later in pairwise(arrivals)]


def _percentile(ordered: list[float], percent: int) -> float | None:
    return ordered[max(0, ceil_div(len(ordered) * percent, 100) - 1)] if ordered else None
