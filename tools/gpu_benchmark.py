"""Times a back end on a model with random weights, beside the device's own limits.

WHERRY_BACKEND chooses it. A model that is not all on that device is refused.
"""

import argparse
import math
import random
import statistics
import string
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil
from random_model import SHAPES, write_model

import wherry
from wherry.backends.devices import CPU, DeviceInfo, Roofline
from wherry.backends.drivers import discover, drivers_for
from wherry.config import EngineConfig
from wherry.runner.model_files import ModelFiles
from wherry.runner.model_spec import ModelSpec
from wherry.runner.planning import Planner, PlanRequest
from wherry.weights.gguf_file import open_gguf
from wherry.weights.recipes import RECIPES

_DENSE = ("llama3.1-8b", "qwen3-8b", "smollm2-1.7b", "tiny")
# Random weights repeat themselves, and draft tokens would then count as speed.
_OPTIONS = {"draft_num_predict": 0, "temperature": 1}


def model_file(name: str, layers: int | None, folder: Path) -> tuple[Path, dict[str, Any]]:
    """The file is kept, so that several runs write it once."""
    shape = SHAPES[name] | ({"num_hidden_layers": layers} if layers else {})
    if not (path := folder / f"{name}-{shape['num_hidden_layers']}.gguf").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_model(unfinished := path.with_suffix(".part"), shape, RECIPES["Q4_K_M"])
        unfinished.rename(path)
    return path, shape


def generate(model: wherry.Model, count: int, prompt_tokens: int, tokens: int) -> float:
    """Gives the seconds that `count` requests take. A letter is a token, and no cache has these."""
    options = _OPTIONS | {"num_predict": tokens}
    while True:
        prompts = [
            "".join(random.choices(string.ascii_letters, k=prompt_tokens)) for _ in range(count)
        ]
        start = time.perf_counter()
        streams = [model.generate(prompt, raw=True, options=options) for prompt in prompts]
        if sum(stream.result().output_tokens for stream in streams) == count * tokens:
            return time.perf_counter() - start


def decode_rate(model: wherry.Model, count: int, tokens: int) -> float:
    """The time to the first token is measured apart, and taken off."""
    return count * tokens / (generate(model, count, 16, tokens + 1) - generate(model, count, 16, 1))


def host_seconds(model: wherry.Model, tokens: int) -> float:
    """The processor time of the engine's thread for a decode step."""
    (engine,) = (thread for thread in threading.enumerate() if thread.name == "wherry-engine")

    def spent() -> float:
        (own,) = (t for t in psutil.Process().threads() if t.id == engine.native_id)
        return float(own.user_time + own.system_time)

    before, options = spent(), _OPTIONS | {"num_predict": tokens}
    steps = model.generate("a", raw=True, options=options).result().output_tokens
    return (spent() - before) / max(1, steps)


def plain_rate(shape: dict[str, Any], tokens: int) -> float:
    """A prompt's rate through one layer's bf16 weights again and again, in plain PyTorch."""
    import torch
    from torch.nn import functional

    def values(*size: int) -> torch.Tensor:
        return torch.randn(size, dtype=torch.bfloat16, device="cuda") / math.sqrt(size[-1])

    width, hidden, size = shape["hidden_size"], shape["intermediate_size"], shape["head_dim"]
    heads = shape["num_attention_heads"], *[shape["num_key_value_heads"]] * 2
    sizes = [(n * size, width) for n in heads] + [(width, heads[0] * size)]
    sizes += [(hidden, width)] * 2 + [(width, hidden)]
    *projections, out, gate, up, down = (values(*each) for each in sizes)
    x, cos, sin, times = values(tokens, width), values(tokens, size), values(tokens, size), []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(shape["num_hidden_layers"]):
            h = functional.rms_norm(x, (width,))
            q, k, v = ((h @ w.T).view(1, tokens, -1, size).transpose(1, 2) for w in projections)
            q, k = (part * cos + part.roll(size // 2, -1) * sin for part in (q, k))
            mixed = functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=True
            )
            x = x + mixed.transpose(1, 2).reshape(tokens, -1) @ out.T
            h = functional.rms_norm(x, (width,))
            x = x + (functional.silu(h @ gate.T) * (h @ up.T)) @ down.T
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return tokens / min(times)


def limits(device: DeviceInfo, shape: dict[str, Any], tokens: int) -> tuple[Roofline | None, float]:
    """They are measured before the load, and their memory is given back."""
    roofline, plain = drivers_for(EngineConfig.from_env())[device.driver].roofline(device), 0.0
    if device.driver == "cuda" and roofline:
        import torch

        plain = plain_rate(shape, tokens)
        torch.cuda.empty_cache()
    return roofline, plain


def measure(path: Path, device: DeviceInfo, given: argparse.Namespace) -> dict[str, float]:
    rounds, prompt = [], given.prompt_tokens
    spec = ModelSpec(ModelFiles.of(path.name, [path]), EngineConfig.from_env())
    planned = Planner(spec.config, PlanRequest()).of_spec(spec)["devices"]
    if (used := [id for id, use in planned.items() if use["weights"]]) != [device.id]:
        sys.exit(f"the model would run on {used}; choose a smaller shape, or fewer --layers")
    with wherry.load(path) as model:
        # The first round compiles and records, and does not count.
        for _ in range(given.rounds + 1):
            figures = {f"N={n}": decode_rate(model, n, given.tokens) for n in (1, *given.parallel)}
            figures["prompt"] = prompt / generate(model, 1, prompt, 1)
            rounds.append(figures | {"host": host_seconds(model, given.tokens)})
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in rounds[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=_DENSE, nargs="?", default="llama3.1-8b")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--parallel", type=int, nargs="*", default=[4, 64])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    given = parser.parse_args()
    path, shape = model_file(given.shape, given.layers, given.folder)
    device = next(iter(discover(EngineConfig.from_env())[0].devices.values()))
    roofline, plain = limits(device, shape, given.prompt_tokens)
    found, weights = measure(path, device, given), open_gguf(path).weights
    read = found["N=1"] * sum(w.size for name, w in weights.items() if name != "token_embd.weight")
    print(f"{device.name} ({device.id})")
    share = f", or {read / roofline.bytes_per_second:.0%} of a plain read" if roofline else ""
    print(f"one reply: {found['N=1']:.1f} tokens/s, which reads {read / 1e9:.1f} GB/s{share}")
    if device.id != CPU:
        print(f"the host's time: {1e3 * found['host']:.2f} ms a step")
    for name in (f"N={n}" for n in given.parallel):
        print(f"{name}: {found[name]:.1f} tokens/s, {found[name] / found['N=1']:.1f} times one")
    share = f", or {found['prompt'] / plain:.0%} of a plain bf16 pass" if plain else ""
    print(f"a prompt: {found['prompt']:.0f} tokens/s{share}")


if __name__ == "__main__":
    main()
