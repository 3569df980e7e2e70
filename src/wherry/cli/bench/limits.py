"""How near a model's speed comes to what this machine can do."""

import math

from wherry.backends.cpu.ceilings import measure_ceilings
from wherry.cli.bench.measure import Figures
from wherry.cli.client import Json
from wherry.weights.formats import RUNNABLE
from wherry.weights.widen import WIDER

_FORMATS = {format.name: format for format in RUNNABLE} | WIDER


def shares_of_limits(shown: Json, alone: Figures) -> Figures:
    """`shown` is the model as /api/show gives it, and `alone` the figures of a single request."""
    matrices = {t["name"]: t for t in shown["tensors"] if len(t["shape"]) == 2}
    layers = [tensor for name, tensor in matrices.items() if name.startswith("blk.")]
    head = matrices.get("output.weight", matrices["token_embd.weight"])
    # Each generated token reads every matrix. A prompt's tokens skip the output head.
    read = sum(_FORMATS[t["type"]].row_bytes(math.prod(t["shape"])) for t in (*layers, head))
    multiplied = sum(math.prod(tensor["shape"]) for tensor in layers)
    ceilings = measure_ceilings()
    return {
        "decode_bytes_per_s": read * (alone["decode_tokens_per_s"] or 0),
        "most_bytes_per_s": ceilings.bytes_per_second,
        "prompt_multiply_adds_per_s": multiplied * (alone["prompt_tokens_per_s"] or 0),
        "most_multiply_adds_per_s": ceilings.multiply_adds_per_second,
    }
