"""Rotary positions: the frequencies that a file's settings describe."""

import math

import numpy as np

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import Rotation
from wherry.models.family import Setting, Translation
from wherry.step import Floats
from wherry.weights.metadata import Metadata

_USUAL_BASE = 10000.0
_YARN_FAST_TURNS, _YARN_SLOW_TURNS = 32.0, 1.0


def rotation(g: GraphBuilder, head_size: int, neighbours: bool) -> Rotation:
    settings = g.metadata.under("rope")
    size, base = (
        settings.size("dimension_count", head_size),
        settings.number("freq_base", _USUAL_BASE),
    )
    if size > head_size or size % 2 or base <= 1:
        raise settings.damaged(f"its rotary size {size} or base {base} is impossible")
    frequencies = _frequencies(base, size)
    if g.has("rope_freqs"):
        frequencies /= g.weight("rope_freqs.weight", size // 2).floats()
    kind, gain = settings.text("scaling.type", "linear"), 1.0
    factor = settings.number("scaling.factor", settings.number("scale_linear", 1.0)) or 1.0
    if kind == "linear":
        frequencies /= factor
    elif kind == "yarn":
        stretched = _yarn_ramp(settings, base, size, g.metadata.size("context_length"))
        frequencies *= 1 - stretched + stretched / factor
        gain = _yarn_gain(factor) * settings.number("scaling.attn_factor", 1.0)
    elif kind != "none":
        raise _unknown_scaling(settings, kind)
    return Rotation(tuple(frequencies.tolist()), neighbours, gain)


def translate(config: Metadata, head_size: int) -> Translation:
    # transformers 5 writes `rope_parameters`, which holds the base too.
    scaling = config.nested("rope_parameters" if "rope_parameters" in config else "rope_scaling")
    base = scaling.number("rope_theta", config.number("rope_theta", _USUAL_BASE))
    settings: dict[str, Setting] = {"rope.freq_base": base, "rope.dimension_count": head_size}
    kind = scaling.text("rope_type", scaling.text("type", "default"))
    if kind == "llama3":
        return Translation(
            settings, {"rope_freqs.weight": _llama3_divisors(scaling, base, head_size)}
        )
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": scaling.number("factor")}
    elif kind != "default":
        raise _unknown_scaling(config, kind)
    if kind == "yarn":
        settings |= _yarn_settings(scaling, config.size("max_position_embeddings"))
    return Translation(settings)


def _frequencies(base: float, size: int) -> Floats:
    return np.asarray(base ** -(np.arange(0, size, 2) / size), np.float32)


def _llama3_divisors(scaling: Metadata, base: float, size: int) -> Floats:
    """Pairs that turn seldom within the original context are slowed, and fast ones are left."""
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    turns = scaling.size("original_max_position_embeddings") * _frequencies(base, size) / math.tau
    kept = np.interp(turns, [low, high], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / scaling.number("factor")), np.float32)


def _yarn_settings(scaling: Metadata, context: int) -> dict[str, Setting]:
    if "mscale" in scaling or not scaling.flag("truncate", True):
        raise _unknown_scaling(scaling, "yarn with mscale or without truncation")
    original = scaling.size("original_max_position_embeddings", context)
    factor = scaling.number("factor")
    gain = scaling.number("attention_factor", _yarn_gain(factor))
    return {
        "context_length": max(context, int(original * factor)),
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": gain / _yarn_gain(factor),
        "rope.scaling.yarn_beta_fast": scaling.number("beta_fast", _YARN_FAST_TURNS),
        "rope.scaling.yarn_beta_slow": scaling.number("beta_slow", _YARN_SLOW_TURNS),
    }


def _yarn_ramp(settings: Metadata, base: float, size: int, context: int) -> Floats:
    """For each pair, from 0 (left as it is) to 1 (slowed by the whole factor)."""
    original = settings.size("scaling.original_context_length", context)

    def pair_that_turns(key: str, usual: float) -> float:
        turns = settings.number(key, usual) or usual
        return size / 2 * math.log(original / (turns * math.tau), base)

    first = max(0, math.floor(pair_that_turns("scaling.yarn_beta_fast", _YARN_FAST_TURNS)))
    last = min(size - 1, math.ceil(pair_that_turns("scaling.yarn_beta_slow", _YARN_SLOW_TURNS)))
    return ((np.arange(size // 2) - first) / max(last - first, 1e-3)).clip(0, 1).astype(np.float32)


def _yarn_gain(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def _unknown_scaling(settings: Metadata, kind: str) -> ModelFileError:
    return ModelFileError(
        f"{settings.source} scales its rotary positions by {kind!r}, which wherry does not run; "
        "choose a model with linear, llama3 or yarn scaling, or none"
    )
