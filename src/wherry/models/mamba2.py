"""Mamba-2, the recurrent block of Granite 4 and Nemotron-H."""

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import Tensor
from wherry.models.blocks import Block
from wherry.models.decoder_config import in_layers
from wherry.models.family import NEGATIVE_RATES, Conversion, each, flat_taps
from wherry.models.hparams import Hparams
from wherry.weights.derived import constant
from wherry.weights.metadata import Metadata

_NAMES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}


def tensor_names(module: str) -> dict[str, str | None]:
    return in_layers({f"{module}.{old}": new for old, new in _NAMES.items()})


def mixer(hparams: Hparams, layer: int) -> Block:
    """The block, up to its output projection."""
    block, keys = f"blk.{layer}", ("inner_size", "time_step_rank", "group_count", "state_size")
    inner, heads, groups, size = map(hparams.metadata.under("ssm").size, keys)
    sizes = {"gate": inner, "x": inner + 2 * groups * size, "steps": heads}

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        g.split_rows(f"{block}.ssm_in", {f"{block}.ssm_in_{part}": n for part, n in sizes.items()})
        gate, inputs, steps = (g.linear(f"{block}.ssm_in_{part}", x) for part in sizes)
        mixed = g.mamba2(block, g.causal_conv1d(f"{block}.ssm_conv1d", inputs), steps, gate, groups)
        gains = g.vector(name := f"{block}.ssm_norm.weight", inner).floats()
        by_group = gains.reshape(groups, -1) if groups > 1 else gains
        return g.norm_by(constant(name, by_group), mixed, hparams.epsilon)

    return run


def convert(
    config: Metadata, heads: int, head_size: int, groups: int, size: int, taps: int
) -> Conversion:
    limits = config.values.get("time_step_limit") or []
    # transformers writes infinity as an object.
    if not isinstance(limits, list) or any(
        isinstance(n, int | float) and 0 < n < 1e30 for n in limits
    ):
        raise ModelFileError(
            f"{config.source} has a time_step_limit, which wherry does not run; choose another"
        )
    return Conversion(
        {
            "ssm.conv_kernel": taps,
            "ssm.inner_size": heads * head_size,
            "ssm.state_size": size,
            "ssm.group_count": groups,
            "ssm.time_step_rank": heads,
        },
        (
            NEGATIVE_RATES,
            flat_taps("ssm_conv1d"),
            each(r"\.ssm_[ad]$", lambda w: constant(w.name, w.floats().reshape(-1, 1))),
            each(r"\.ssm_norm\.", lambda w: constant(w.name, w.floats().reshape(groups, -1))),
        ),
    )
