"""Rotary positions: the frequencies that a file's settings describe."""

import math
from dataclasses import replace

import numpy as np

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import RopeConfig
from wherry.models.family import Conversion, HparamValues, adding
from wherry.protocol.step import Floats
from wherry.weights.metadata import Metadata

_USUAL_BASE, _MOST_PAIRS = 10000.0, 1 << 16
_YARN_FAST_TURNS, _YARN_SLOW_TURNS = 32.0, 1.0


def plain(metadata: Metadata, base: float, size: int) -> RopeConfig:
    return RopeConfig(tuple(_checked_frequencies(metadata, base, size, size).tolist()), False)


def read(
    g: GraphBuilder, metadata: Metadata, head_size: int, interleaved: bool = False
) -> RopeConfig:
    """The RoPE that a file describes. `metadata` holds the keys under `rope`."""
    size, base = (
        metadata.size("dimension_count", head_size),
        metadata.number("freq_base", _USUAL_BASE),
    )
    frequencies = _checked_frequencies(metadata, base, size, head_size)
    if g.has("rope_freqs"):
        frequencies /= g.weight("rope_freqs.weight", size // 2).floats()
    if g.has("rope_factors_long"):
        short, long = (
            tuple(
                (frequencies / g.weight(f"rope_factors_{kind}.weight", size // 2).floats()).tolist()
            )
            for kind in ("short", "long")
        )
        scales, limit = (
            (metadata.number("scaling.attn_factor", 1.0),),
            metadata.size("scaling.original_context_length"),
        )
        return RopeConfig(short, interleaved, scales, long_frequencies=long, long_after=limit)
    kind, mscale = metadata.text("scaling.type", "linear"), 1.0
    factor = metadata.number("scaling.factor", metadata.number("scale_linear", 1.0)) or 1.0
    if kind == "linear":
        frequencies /= factor
    elif kind == "yarn":
        scaling = metadata.under("scaling")
        stretched = _yarn_ramp(scaling, base, size, g.metadata.size("context_length"))
        frequencies *= 1 - stretched + stretched / factor
        mscale = _yarn_mscale_of(scaling, factor) * scaling.number("attn_factor", 1.0)
    elif kind not in ("none", "default", ""):
        raise _unknown_scaling(metadata, kind)
    return RopeConfig(tuple(frequencies.tolist()), interleaved, (mscale,))


def with_axes(metadata: Metadata, rope: RopeConfig, usual: list[int], in_turns: bool) -> RopeConfig:
    """Qwen's M-RoPE: its sections count the pairs that turn with time, height and width."""
    keys = "rope.dimension_sections", "rope.mrope_section", "mrope_sections"
    sections = next((metadata.items(key, int) for key in keys if key in metadata), usual)
    time, height, width = [*sections, 0, 0, 0][:3]
    pairs = range(len(rope.frequencies))
    if in_turns:
        axes = (n % 3 * (n < 3 * (0, height, width)[n % 3]) for n in pairs)
    else:
        axes = ((n >= time) + (n >= time + height) for n in pairs)
    return replace(rope, axes=tuple(axes))


def sections(config: Metadata, usual: list[int]) -> HparamValues:
    return {
        "rope.dimension_sections": [*parameters(config).items("mrope_section", int, usual), 0][:4]
    }


def parameters(config: Metadata) -> Metadata:
    # transformers 5 writes `rope_parameters`, which holds the base too.
    return config.nested("rope_parameters" if "rope_parameters" in config else "rope_scaling")


def by_layer_kind(config: Metadata) -> tuple[Metadata, Metadata]:
    """The parameters of the layers that see everything, and any of those with a window."""
    both = parameters(config)
    full = both.nested("full_attention") if "full_attention" in both else both
    return full, both.nested("sliding_attention")


def convert(config: Metadata, scaling: Metadata, head_size: int) -> Conversion:
    base = scaling.number("rope_theta", config.number("rope_theta", _USUAL_BASE))
    share = scaling.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    kind, size = scaling.text("rope_type", scaling.text("type", "default")), int(head_size * share)
    if not 0 < size <= head_size <= _MOST_PAIRS:
        raise config.damaged(f"its rotary size {size} is impossible")
    plain = Conversion({"rope.freq_base": base, "rope.dimension_count": size})
    context = config.size("max_position_embeddings")
    if kind == "llama3":
        return plain.plus({}, adding("rope_freqs.weight", _llama3_divisors(scaling, base, size)))
    if kind == "proportional":
        # The frequencies are those of a whole head, and the slower pairs do not turn.
        divisors = np.where(
            np.arange(head_size // 2) < size // 2, scaling.number("factor", 1), 1e30
        )
        return plain.plus(
            {"rope.dimension_count": head_size}, adding("rope_freqs.weight", divisors)
        )
    if "long_factor" in scaling:
        return _long_rope(plain, config, scaling)
    if kind in ("linear", "yarn"):
        scaled = plain.plus(
            {"rope.scaling.type": kind, "rope.scaling.factor": scaling.number("factor")}
        )
        return scaled.plus(_yarn_settings(scaling, context)) if kind == "yarn" else scaled
    if kind not in ("default", "mrope"):
        raise _unknown_scaling(config, kind)
    return plain


def _long_rope(plain: Conversion, config: Metadata, scaling: Metadata) -> Conversion:
    key = "original_max_position_embeddings"
    original = config.size(key) if key in config else scaling.size(key)
    factor = scaling.number("factor", config.size("max_position_embeddings") / original)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    return plain.plus(
        {
            "rope.scaling.original_context_length": original,
            "rope.scaling.attn_factor": scaling.number("attention_factor", usual),
        },
        *(
            adding(f"rope_factors_{kind}.weight", scaling.numbers(f"{kind}_factor"))
            for kind in ("long", "short")
        ),
    )


def _checked_frequencies(metadata: Metadata, base: float, size: int, head_size: int) -> Floats:
    if not size <= head_size <= _MOST_PAIRS or size % 2 or base <= 1:
        raise metadata.damaged(f"its rotary size {size} or base {base} is impossible")
    return _frequencies(base, size)


def _frequencies(base: float, size: int) -> Floats:
    return np.asarray(base ** -(np.arange(0, size, 2) / size), np.float32)


def _llama3_divisors(scaling: Metadata, base: float, size: int) -> Floats:
    """Pairs that turn seldom within the original context are slowed, and fast ones are left."""
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    turns = scaling.size("original_max_position_embeddings") * _frequencies(base, size) / math.tau
    kept = np.interp(turns, [low, high], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / scaling.number("factor")), np.float32)


def _yarn_settings(scaling: Metadata, context: int) -> HparamValues:
    original = scaling.size("original_max_position_embeddings", context)
    factor = scaling.number("factor")
    mscale = scaling.number("attention_factor", _yarn_mscale_of(scaling, factor))
    return {
        "context_length": max(context, int(original * factor)),
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": mscale / yarn_mscale(factor),
        "rope.scaling.yarn_beta_fast": scaling.number("beta_fast", _YARN_FAST_TURNS),
        "rope.scaling.yarn_beta_slow": scaling.number("beta_slow", _YARN_SLOW_TURNS),
        # No other engine reads this one.
        "rope.scaling.yarn_truncate": scaling.flag("truncate", True),
    }


def _yarn_ramp(scaling: Metadata, base: float, size: int, context: int) -> Floats:
    """A number for each pair, from 0 (left as it is) to 1 (slowed by the whole factor)."""
    original = scaling.size("original_context_length", context)

    def pair_that_turns(key: str, usual: float) -> float:
        turns = scaling.number(f"yarn_{key}", scaling.number(key, usual)) or usual
        return size / 2 * math.log(original / (turns * math.tau), base)

    first, last = (
        pair_that_turns("beta_fast", _YARN_FAST_TURNS),
        pair_that_turns("beta_slow", _YARN_SLOW_TURNS),
    )
    if scaling.flag("yarn_truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(0, first), min(size - 1, last)
    return ((np.arange(size // 2) - first) / max(last - first, 1e-3)).clip(0, 1).astype(np.float32)


def _yarn_mscale_of(scaling: Metadata, factor: float) -> float:
    """Checkpoints and Ollama's files name two multipliers, and llama.cpp's the second alone."""
    over, under = scaling.number("mscale", 0), scaling.number("mscale_all_dim", 0)
    if not (over and under):
        over, under = 1, scaling.number("yarn_log_multiplier", 0)
    return yarn_mscale(factor, over) / yarn_mscale(factor, under)


def yarn_mscale(factor: float, multiplier: float = 1) -> float:
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


def _unknown_scaling(metadata: Metadata, kind: str) -> ModelFileError:
    return ModelFileError(
        f"{metadata.source} scales its rotary positions by {kind!r}, which wherry does not run; "
        "choose a model with linear, llama3, longrope or yarn scaling, or none"
    )
