"""Gemma 4: two sizes of head, shared keys and values, an input for each layer, perhaps experts."""

from dataclasses import replace

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import KeyValueCache, Tensor
from wherry.models import decoder_config, gemma3
from wherry.models.family import Conversion, Family, Settings, Weights, dropping
from wherry.weights.derived import constant
from wherry.weights.metadata import Metadata

_TENSOR_NAMES = (
    gemma3.TENSOR_NAMES
    | decoder_config.expert_names("experts")
    | {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
    }
    | decoder_config.in_layers(
        {
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
            "layer_scalar": "layer_output_scale.weight",
            "router.proj": "ffn_gate_inp",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_gate_inp.per_expert_scale",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            **{f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in (1, 2)},
        }
    )
)
_DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}
_ALIASES = {
    r"\.layer_scalar$": ".layer_output_scale.weight",
    r"\.attn_post_norm\.": ".post_attention_norm.",
    r"\.ffn_pre_norm\.": ".ffn_norm.",
    r"\.ffn_pre_norm_2\.": ".pre_ffw_norm_2.",
    r"\.ffn_post_norm": ".post_ffw_norm",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
}


class _Gemma4(gemma3.Gemma):
    scale = 1.0

    def __init__(self, g: GraphBuilder) -> None:
        super().__init__(g)
        self._input_width = self.settings.integer("embedding_length_per_layer_input", 0)
        self.last_caching_layer -= max(0, self.settings.integer("attention.shared_kv_layers", 0))
        self._inputs: Tensor
        # The latest of the sliding layers, and of the others.
        self._caches: dict[bool, KeyValueCache] = {}

    def embed(self) -> Tensor:
        g, x, size = self.g, super().embed(), self._input_width
        if size > 0:
            own = g.embed("per_layer_token_embd", self.layers * size, size**0.5)
            projected = g.linear("per_layer_model_proj", x, own.width, self.width**-0.5)
            self._inputs = g.scale(
                g.add(own, self.norm("per_layer_proj_norm", projected, size)), 0.5**0.5
            )
        return x

    def head(self, x: Tensor) -> Tensor:
        return self.g.soft_cap(super().head(x), self.settings.number("final_logit_softcapping", 0))

    def layer(self, layer: int, block: str, x: Tensor) -> Tensor:
        g, x, size = self.g, super().layer(layer, block, x), self._input_width
        if size > 0:
            if self._inputs.rows is not x.rows:
                self._inputs = g.select_rows(self._inputs)
            own = g.columns(self._inputs, layer * size, size)
            gated = g.activation(self.activation, g.linear(f"{block}.inp_gate", x, size), own)
            x = g.add(
                x, self.norm(f"{block}.post_norm", g.linear(f"{block}.proj", gated, self.width))
            )
        factor = g.optional(f"{block}.layer_output_scale.weight", 1)
        return g.scale(x, factor.floats().item()) if factor else x

    def head_size(self, layer: int) -> int:
        is_sliding = layer >= 0 and self.slides(layer)
        return self.settings.size(
            "attention.key_length_swa" if is_sliding else "attention.key_length"
        )

    def key_heads(self, layer: int) -> int:
        usual = super().key_heads(layer)
        return (
            usual
            if self.slides(layer)
            else self.settings.size("attention.global_head_count_kv", usual)
        )

    def mix(self, layer: int, block: str, h: Tensor) -> Tensor:
        g, size, kind = self.g, self.head_size(layer), self.slides(layer)
        q = self.turned(layer, f"{block}.attn_q", g.linear(f"{block}.attn_q", h, self.heads * size))
        if layer > self.last_caching_layer:
            if kind not in self._caches:
                raise self.settings.damaged(f"no layer has keys for layer {layer} to share")
            g.skip(f"{block}.attn_k", f"{block}.attn_v")
            return g.attention(q, None, None, self._caches[kind], scale=self.scale)
        k = g.linear(f"{block}.attn_k", h, self.key_heads(layer) * size)
        v = g.linear(f"{block}.attn_v", h, k.width) if g.has(f"{block}.attn_v") else k
        k, v = self.turned(layer, f"{block}.attn_k", k), g.norm_by(size, v, self.epsilon)
        self._caches[kind] = self.cache(layer, block)
        return g.attention(q, k, v, self._caches[kind], scale=self.scale)

    def feed_forward(self, block: str, h: Tensor) -> Tensor:
        g, dense = self.g, super().feed_forward(block, h)
        if not g.has(f"{block}.ffn_gate_inp"):
            return dense
        weight = g.weight(name := f"{block}.ffn_gate_inp.scale", self.width).floats()
        g.take(name)
        plain = g.norm_by(constant(name, weight * self.width**-0.5), h, self.epsilon)
        scores = g.linear(f"{block}.ffn_gate_inp", plain)
        routed = self.experts(block, self.norm(f"{block}.pre_ffw_norm_2", h), scores)
        parts = enumerate((dense, routed), 1)
        return g.add(*(self.norm(f"{block}.post_ffw_norm_{n}", part) for n, part in parts))


def _translate(config: Metadata) -> Conversion:
    if config.text("use_bidirectional_attention", "") == "all":
        raise ModelFileError(f"{config.source} is not causal; choose a model for generating")
    slides = [*gemma3.slides(config)[:-1], False]
    heads, size = config.size("num_key_value_heads"), config.size("head_dim")
    own_heads = config.size("num_global_key_value_heads", heads)
    full = {
        "head_dim": config.size("global_head_dim"),
        "num_key_value_heads": own_heads if config.flag("attention_k_eq_v", False) else heads,
    }
    # Newer versions of transformers list the full layers' sizes one by one.
    listed = config.nested("per_layer_config")
    last = next((listed.nested(key) for key in reversed(list(listed.values))), None)
    own = (
        last.with_defaults({"head_dim": size, "num_key_value_heads": heads})
        if last
        else config.with_values(full)
    )
    full_size, full_heads = own.size("head_dim"), own.size("num_key_value_heads")
    shared, hidden = config.integer("num_kv_shared_layers", 0), config.size("intermediate_size")
    if not 0 <= shared <= len(slides):
        raise config.damaged(f"{shared} of its {len(slides)} layers cannot share keys")
    wide = hidden * (1 + config.flag("use_double_wide_mlp", False))
    settings: Settings = {
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": [heads if kind else full_heads for kind in slides],
        "attention.shared_kv_layers": shared,
        "feed_forward_length": [hidden] * (len(slides) - shared) + [wide] * shared,
        "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input"),
        "rope.dimension_count_swa": size,
    }
    for part in ("key", "value"):
        settings |= {f"attention.{part}_length": full_size, f"attention.{part}_length_swa": size}
    if config.flag("enable_moe_block", False):
        settings |= decoder_config.experts(config, "top_k_experts", "moe_intermediate_size")
    sharing = "|".join(map(str, range(len(slides) - shared, len(slides))))
    unused = dropping(rf"^blk\.({sharing})\.attn_[kv]")
    return gemma3.translate(config, full_size).plus(
        settings, unused, decoder_config.parting_experts(), _fold_expert_scales
    )


def _fold_expert_scales(weights: Weights) -> None:
    """The router's factor for an expert joins any that its quantized matrix has."""
    for name in [name for name in weights if name.endswith(".per_expert_scale")]:
        target = name.replace("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale")
        factors = weights.pop(name).floats() * (
            weights[target].floats() if target in weights else 1
        )
        weights[target] = constant(target, factors)


FAMILY = Family(
    ("gemma4",),
    ("gemma4", "gemma4_text"),
    _Gemma4.build,
    _translate,
    _TENSOR_NAMES,
    _DEFAULTS,
    _ALIASES,
)
# Gemma 4 12B, which has no towers and no inputs for each layer.
UNIFIED = replace(
    FAMILY,
    model_types=("gemma4_unified", "gemma4_unified_text"),
    defaults=_DEFAULTS
    | {"sliding_window": 1024, "max_position_embeddings": 262144, "hidden_size_per_layer_input": 0},
)
