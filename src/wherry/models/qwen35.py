"""Qwen3.5 and later: delta-rule layers between gated attention layers, perhaps with experts."""

import numpy as np

from wherry.errors import ModelFileError
from wherry.graph.ops import Tensor
from wherry.models import decoder_config, qwen, rope
from wherry.models.decoder import Decoder
from wherry.models.family import (
    Conversion,
    Family,
    Settings,
    TensorTransform,
    each,
    plus_one,
    reordering,
)
from wherry.weights.derived import Indexes, constant, reshaped, with_columns
from wherry.weights.metadata import Metadata

_TENSOR_NAMES = (
    decoder_config.TENSOR_NAMES
    | qwen.EXPERT_NAMES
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
            **{f"mlp.shared_expert.{p}_proj": f"ffn_{p}_shexp" for p in ("gate", "up", "down")},
            "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        }
    )
)
_DEFAULTS = {"partial_rotary_factor": 0.25, "head_dim": 256, "full_attention_interval": 4}


class _Qwen35(Decoder):
    feed_forward_norm = "post_attention_norm"

    def mixer_output(self, layer: int, block: str) -> str:
        return f"{block}.ssm_out" if self.g.has(f"{block}.ssm_out") else f"{block}.attn_output"

    def mix(self, layer: int, block: str, h: Tensor) -> Tensor:
        g, size = self.g, self.head_size(layer)
        if g.has(f"{block}.ssm_out"):
            return self._recur(block, h)
        # Each head's queries are followed by its gates.
        rows = g.weight(f"{block}.attn_q.weight", 2 * self.heads * size, self.width).rows
        queries, gates = np.arange(rows).reshape(self.heads, 2, size).swapaxes(0, 1).reshape(2, -1)
        g.split(f"{block}.attn_q", {f"{block}.attn_q": queries, f"{block}.attn_gate": gates})
        mixed = super().mix(layer, block, h)
        return g.activation("sigmoid", g.linear(f"{block}.attn_gate", h), mixed)

    def _recur(self, block: str, h: Tensor) -> Tensor:
        g, size = self.g, self.settings.size("ssm.state_size")
        if not self.settings.flag("ssm.v_head_reordered", True):
            raise ModelFileError(f"{self.settings.source} has an early layout; pull it again")
        x = g.causal_conv1d(f"{block}.ssm_conv1d", g.linear(f"{block}.attn_qkv", h))
        alpha = g.linear(f"{block}.ssm_alpha", h)
        beta = g.linear(f"{block}.ssm_beta", h, alpha.width)
        rates, biases = (
            g.weight(f"{block}.{name}", alpha.width) for name in ("ssm_a", "ssm_dt.bias")
        )
        mixed = self.norm(
            f"{block}.ssm_norm", g.gated_delta_net(x, alpha, beta, rates, biases, size), size
        )
        return g.activation("silu", g.linear(f"{block}.attn_gate", h, mixed.width), mixed)

    def feed_forward(self, block: str, h: Tensor) -> Tensor:
        g, routed = self.g, super().feed_forward(block, h)
        if not (gate := g.take(name := f"{block}.ffn_gate_inp_shexp.weight")):
            return routed
        g.put(name, reshaped(gate, gate.rows, gate.columns))
        share = g.linear(f"{block}.ffn_gate_inp_shexp", h, 1)
        return g.add(
            routed, g.activation("sigmoid", share, self.gated(f"{block}.ffn_{{}}_shexp", h))
        )


def _translate(config: Metadata) -> Conversion:
    keys, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    size = config.size("linear_key_head_dim")
    if size != config.size("linear_value_head_dim") or heads % keys or heads * size > 1 << 20:
        raise config.damaged("the heads of its recurrent layers do not fit together")
    recurrent = decoder_config.layer_kinds(
        config, "linear_attention", config.size("full_attention_interval")
    )
    sections = rope.parameters(config).items("mrope_section", int, [11, 11, 10])
    settings: Settings = {
        "ssm.conv_kernel": config.size("linear_conv_kernel_dim"),
        "ssm.state_size": size,
        "ssm.group_count": keys,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
        "full_attention_interval": [*recurrent, False].index(False) + 1,
        "rope.dimension_sections": [*sections, 0][:4],
    }
    if "moe_intermediate_size" in config:
        settings |= decoder_config.experts(config, "num_experts_per_tok", "moe_intermediate_size")
        shared = config.size("shared_expert_intermediate_size")
        settings["expert_shared_feed_forward_length"] = shared
        config = config.with_defaults({"intermediate_size": shared})
    return decoder_config.translate(config).plus(
        settings,
        plus_one(r"(?<!ssm)_norm\.weight$"),
        each(r"\.ssm_a$", lambda rates: constant(rates.name, -np.exp(rates.floats()))),
        each(r"\.ssm_conv1d\.", lambda w: constant(w.name, w.floats().reshape(-1, w.columns))),
        each(r"inp_shexp\.weight$", lambda gate: constant(gate.name, gate.floats().ravel())),
        decoder_config.parting_experts(),
        *_heads_in_turns(keys, heads, size),
    )


def _heads_in_turns(keys: int, heads: int, size: int) -> list[TensorTransform]:
    """Checkpoints put a key head's value heads side by side. GGUF goes round the key heads."""
    order = np.arange(heads).reshape(keys, -1).T.ravel()
    values: Indexes = np.arange(heads * size).reshape(heads, size)[order].ravel()
    mixed = np.concatenate([np.arange(2 * keys * size), 2 * keys * size + values])
    return [
        reordering("(attn_qkv|ssm_conv1d)", mixed),
        reordering("attn_gate", values),
        reordering("ssm_(alpha|beta|a|dt)", order),
        each(r"\.ssm_out\.weight$", lambda weight: with_columns(weight, order)),
    ]


FAMILIES = tuple(
    Family(
        (architecture,),
        (model_type, f"{model_type}_text"),
        _Qwen35.build,
        _translate,
        _TENSOR_NAMES,
        _DEFAULTS,
        {r"\.ssm_dt$": ".ssm_dt.bias"},
    )
    for architecture, model_type in (("qwen35", "qwen3_5"), ("qwen35moe", "qwen3_5_moe"))
)
