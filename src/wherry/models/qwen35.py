"""Qwen3-Next, Qwen3.5 and later: delta-rule layers between gated attention, perhaps experts."""

from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import RopeConfig, Tensor
from wherry.models import decoder_config, draft_head, qwen, rope
from wherry.models.blocks import Block, attention, decoder, mlp_or_moe, pre_norm_layer
from wherry.models.family import (
    NEGATIVE_RATES,
    Conversion,
    Family,
    HparamValues,
    Reorders,
    each,
    flat_taps,
    plus_one,
    reordering,
)
from wherry.models.hparams import Hparams
from wherry.weights.derived import Indexes, constant, with_columns
from wherry.weights.metadata import Metadata

_TENSOR_NAMES = (
    decoder_config.TENSOR_NAMES
    | qwen.EXPERT_NAMES
    | draft_head.TENSOR_NAMES
    | decoder_config.shared_expert_names("mlp.shared_expert")
    | decoder_config.in_layers(
        {
            "post_attention_layernorm": "post_attention_norm",
            "linear_attn.in_proj_qkv": "attn_qkv",
            "linear_attn.in_proj_z": "attn_gate",
            "linear_attn.in_proj_a": "ssm_alpha",
            "linear_attn.in_proj_b": "ssm_beta",
            "linear_attn.conv1d": "ssm_conv1d",
            "linear_attn.A_log": "ssm_a",
            "linear_attn.dt_bias": "ssm_dt.bias",
            "linear_attn.norm": "ssm_norm",
            "linear_attn.out_proj": "ssm_out",
            "linear_attn.in_proj_qkvz": "ssm_in",
            "linear_attn.in_proj_ba": "ssm_ba",
            "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        }
    )
)
_SECTIONS = [11, 11, 10]
_DEFAULTS = {"partial_rotary_factor": 0.25, "head_dim": 256, "full_attention_interval": 4}


def _build(g: GraphBuilder) -> None:
    hparams = Hparams(g)
    decoder(g, hparams, g.token_embeddings(hparams.width), lambda n: partial(_layer, n=n))


def _layer(g: GraphBuilder, x: Tensor, n: int) -> Tensor:
    hparams = Hparams(g)
    if g.has(f"blk.{n}.ssm_out"):
        mixer, output = _gated_delta_net(hparams, n), "ssm_out"
    else:
        rotary = rope.read(g, hparams.metadata.under("rope"), hparams.head_size)
        rotary = rope.with_axes(hparams.metadata, rotary, _SECTIONS, in_turns=True)
        mixer, output = _gated_attention(hparams, n, rotary), "attn_output"
    names = {"mixer_output": output, "ffn_norm": "post_attention_norm"}
    return pre_norm_layer(hparams, n, mixer, mlp_or_moe(n), **names)(g, x)


def _gated_attention(hparams: Hparams, layer: int, rotary: RopeConfig) -> Block:
    block, heads, size = f"blk.{layer}", hparams.heads, hparams.head_size

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        # Each head's queries are followed by its gates.
        rows = g.weight(f"{block}.attn_q.weight", 2 * heads * size, x.width).rows
        queries, gates = np.arange(rows).reshape(heads, 2, size).swapaxes(0, 1).reshape(2, -1)
        g.split(f"{block}.attn_q", {f"{block}.attn_q": queries, f"{block}.attn_gate": gates})
        mixed = attention(hparams, layer, rotary)(g, x)
        return g.activation("sigmoid", g.linear(f"{block}.attn_gate", x), mixed)

    return run


def _gated_delta_net(hparams: Hparams, layer: int) -> Block:
    block, size = f"blk.{layer}", hparams.metadata.size("ssm.state_size")

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        is_next = g.has(f"{block}.ssm_ba")
        in_turns = hparams.metadata.flag("ssm.v_head_reordered", not is_next)
        if is_next:
            _part_projections(g, block, size)
        qkv = g.causal_conv1d(f"{block}.ssm_conv1d", g.linear(f"{block}.attn_qkv", x))
        alpha = g.linear(f"{block}.ssm_alpha", x)
        beta = g.linear(f"{block}.ssm_beta", x, alpha.width)
        rates, biases = (g.weight(f"{block}.{n}", alpha.width) for n in ("ssm_a", "ssm_dt.bias"))
        mixed = g.gated_delta_net(qkv, alpha, beta, rates, biases, size, in_turns)
        mixed = g.rms_norm(f"{block}.ssm_norm", mixed, hparams.epsilon, size)
        return g.activation("silu", g.linear(f"{block}.attn_gate", x, mixed.width), mixed)

    return run


def _part_projections(g: GraphBuilder, block: str, size: int) -> None:
    """Qwen3-Next has two matrices for them all, each of which goes key head by key head."""
    keys, heads = map(g.metadata.under("ssm").size, ("group_count", "time_step_rank"))
    rows = g.weight(f"{block}.ssm_ba.weight", 2 * heads, None).rows
    if heads % keys:
        raise g.metadata.damaged("the heads of its recurrent layers do not fit together")
    betas, alphas = np.arange(rows).reshape(keys, 2, -1).swapaxes(0, 1).reshape(2, -1)
    g.split(f"{block}.ssm_ba", {f"{block}.ssm_beta": betas, f"{block}.ssm_alpha": alphas})
    if g.has(name := f"{block}.ssm_in"):
        rows = g.weight(f"{name}.weight", 2 * (keys + heads) * size, None).rows
        ends = size * np.cumsum([1, 1, heads // keys])
        *qkv, gate = (part.ravel() for part in np.split(np.arange(rows).reshape(keys, -1), ends, 1))
        g.split(name, {f"{block}.attn_qkv": np.concatenate(qkv), f"{block}.attn_gate": gate})


def _convert(config: Metadata) -> Conversion:
    keys, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    size = config.size("linear_key_head_dim")
    if size != config.size("linear_value_head_dim") or heads % keys or heads * size > 1 << 20:
        raise config.damaged("the heads of its recurrent layers do not fit together")
    recurrent = decoder_config.layer_kinds(
        config, "linear_attention", config.size("full_attention_interval")
    )
    hparams: HparamValues = {
        "ssm.conv_kernel": config.size("linear_conv_kernel_dim"),
        "ssm.state_size": size,
        "ssm.group_count": keys,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
        "full_attention_interval": [*recurrent, False].index(False) + 1,
    }
    if "moe_intermediate_size" in config:
        hparams |= decoder_config.experts(config, "num_experts_per_tok", "moe_intermediate_size")
        shared = config.size("shared_expert_intermediate_size")
        hparams["expert_shared_feed_forward_length"] = shared
        config = config.with_defaults({"intermediate_size": shared})
    return decoder_config.convert(config).plus(
        hparams,
        plus_one(r"(?<!ssm_)norm\.weight$"),
        NEGATIVE_RATES,
        flat_taps("ssm_conv1d"),
        each(r"inp_shexp\.weight$", lambda gate: constant(gate.name, gate.floats().ravel())),
        decoder_config.parting_experts(),
    )


def _convert_in_turns(config: Metadata) -> Conversion:
    conversion = _convert(config).plus(rope.sections(config, _SECTIONS))
    return conversion.plus({}, *chain(*_reorders(Metadata(conversion.hparams, config.source))))


def _reorders(metadata: Metadata) -> Reorders:
    keys = "group_count", "time_step_rank", "state_size"
    return _heads_in_turns(*map(metadata.under("ssm").size, keys))


def _heads_in_turns(keys: int, heads: int, size: int) -> Reorders:
    """Checkpoints put a key head's value heads side by side. GGUF goes round the key heads."""
    order = np.arange(heads).reshape(keys, -1).T.ravel()
    values: Indexes = np.arange(heads * size).reshape(heads, size)[order].ravel()
    mixed = np.concatenate([np.arange(2 * keys * size), 2 * keys * size + values])
    return [
        reordering("(attn_qkv|ssm_conv1d)", mixed),
        reordering("attn_gate", values),
        reordering("ssm_(alpha|beta|a|dt)", order),
    ], [each(r"\.ssm_out\.weight$", lambda weight: with_columns(weight, order, heads))]


_NEXT = Family(
    ("qwen3next",),
    ("qwen3_next",),
    _build,
    _convert,
    _TENSOR_NAMES,
    _DEFAULTS,
    {r"\.ssm_dt$": ".ssm_dt.bias"},
    draft_layer=_layer,
)
FAMILIES = (
    *(
        replace(
            _NEXT,
            architectures=(architecture,),
            model_types=(model_type, f"{model_type}_text"),
            convert=_convert_in_turns,
            reorders=_reorders,
        )
        for architecture, model_type in (("qwen35", "qwen3_5"), ("qwen35moe", "qwen3_5_moe"))
    ),
    _NEXT,
)
