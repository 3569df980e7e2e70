"""Times the CUDA back end on a model with random weights, beside the GPU's own limits."""

import argparse
import math
import random
import statistics
import string
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from random_model import SHAPES, write_model
from torch.nn import functional

import wherry
from wherry.config import EngineConfig
from wherry.weights.gguf_file import open_gguf
from wherry.weights.recipes import RECIPES

_DENSE = ("llama3.1-8b", "qwen3-8b", "smollm2-1.7b", "tiny")
_PARALLEL = (1, 4, 64)
_IS_INTERPRETED = EngineConfig.from_env().triton_interprets
# Random weights repeat themselves, and draft tokens would then count as speed.
_OPTIONS = {"draft_num_predict": 0, "temperature": 1}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if not _IS_INTERPRETED:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def generate(model: wherry.Model, count: int, prompt_tokens: int, tokens: int) -> None:
    """A letter is a token, and no cache has seen these."""
    prompts = ("".join(random.choices(string.ascii_letters, k=prompt_tokens)) for _ in range(count))
    options = _OPTIONS | {"num_predict": tokens}
    for stream in [model.generate(prompt, raw=True, options=options) for prompt in prompts]:
        reply = stream.result()
        if reply.output_tokens < tokens:
            raise _EndedEarly


class _EndedEarly(Exception):
    pass


def decode_rate(model: wherry.Model, count: int, tokens: int) -> float:
    """The time to the first token is measured apart, and taken off."""
    while True:
        try:
            whole = seconds(lambda: generate(model, count, 16, tokens + 1))
            return count * tokens / (whole - seconds(lambda: generate(model, count, 16, 1)))
        except _EndedEarly:
            continue


def plain_pass(shape: dict[str, Any], tokens: int, device: str) -> Callable[[], object]:
    """A prompt through the same layers in bf16, with PyTorch's own products and attention."""

    def values(*size: int) -> torch.Tensor:
        return torch.randn(size, dtype=torch.bfloat16, device=device) / math.sqrt(size[-1])

    width, hidden, size = shape["hidden_size"], shape["intermediate_size"], shape["head_dim"]
    heads = shape["num_attention_heads"], *[shape["num_key_value_heads"]] * 2
    sizes = [(n * size, width) for n in heads] + [(width, heads[0] * size)]
    sizes += [(hidden, width)] * 2 + [(width, hidden)]
    layers = [[values(*each) for each in sizes] for _ in range(shape["num_hidden_layers"])]
    start, cos, sin = values(tokens, width), values(tokens, size), values(tokens, size)

    def run() -> object:
        x = start
        for *projections, out, gate, up, down in layers:
            h = functional.rms_norm(x, (width,))
            q, k, v = ((h @ w.T).view(1, tokens, -1, size).transpose(1, 2) for w in projections)
            q, k = (part * cos + part.roll(size // 2, -1) * sin for part in (q, k))
            mixed = functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=True
            )
            x = x + mixed.transpose(1, 2).reshape(tokens, -1) @ out.T
            h = functional.rms_norm(x, (width,))
            x = x + (functional.silu(h @ gate.T) * (h @ up.T)) @ down.T
        return x

    return run


def measure(shape: dict[str, Any], path: Path, given: argparse.Namespace) -> dict[str, float]:
    device = "cpu" if _IS_INTERPRETED else "cuda"
    block = torch.ones(path.stat().st_size // 4, device=device)
    plain, prompt = plain_pass(shape, given.prompt_tokens, device), given.prompt_tokens
    rounds = []
    with wherry.load(path) as model:
        # The first round compiles and records, and does not count.
        for _ in range(given.rounds + 1):
            figures = {
                "bytes": block.nbytes / min(seconds(block.sum) for _ in range(5)),
                "plain": prompt / seconds(plain),
                "prompt": prompt / seconds(lambda: generate(model, 1, prompt, 1)),
            }
            rounds.append(
                figures | {f"N={n}": decode_rate(model, n, given.tokens) for n in _PARALLEL}
            )
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in rounds[0]}


def report(found: dict[str, float], path: Path) -> None:
    weights = open_gguf(path).weights
    read = found["N=1"] * sum(w.size for name, w in weights.items() if name != "token_embd.weight")
    print("Triton's interpreter" if _IS_INTERPRETED else torch.cuda.get_device_name())
    print(
        f"one reply: {found['N=1']:.1f} tokens/s, which reads {read / 1e9:.0f} of "
        f"{found['bytes'] / 1e9:.0f} GB/s, or {read / found['bytes']:.0%}"
    )
    for name in (f"N={n}" for n in _PARALLEL[1:]):
        print(f"{name}: {found[name]:.1f} tokens/s, {found[name] / found['N=1']:.1f} times one")
    print(
        f"a prompt: {found['prompt']:.0f} tokens/s, {found['prompt'] / found['plain']:.0%} of "
        f"a plain bf16 pass's {found['plain']:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=_DENSE, nargs="?", default="llama3.1-8b")
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path, shape = Path(folder) / "random.gguf", SHAPES[given.shape]
        write_model(path, shape, RECIPES["Q4_K_M"])
        report(measure(shape, path, given), path)


if __name__ == "__main__":
    main()
