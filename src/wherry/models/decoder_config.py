"""The conversion that the checkpoints of decoders have in common."""

from collections.abc import Callable, Iterable

import numpy as np

from wherry.errors import ModelFileError
from wherry.models import rope
from wherry.models.family import Conversion, HparamValues, TensorTransform, Weights
from wherry.models.pooling import convert_pooling
from wherry.weights.derived import Indexes, outputs_of
from wherry.weights.metadata import Metadata

_MOST_LAYERS = 4096
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"
# The values of `expert_gating_func`.
SOFTMAX_ROUTER, SIGMOID_ROUTER = 1, 2


def in_layers(names: dict[str, str | None]) -> dict[str, str | None]:
    return {f"model.layers.#.{old}": new and f"blk.#.{new}" for old, new in names.items()}


TENSOR_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
} | in_layers(
    {
        "input_layernorm": "attn_norm",
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
        **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
        "self_attn.o_proj": "attn_output",
        "self_attn.rotary_emb": None,
        "post_attention_layernorm": "ffn_norm",
        **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    }
)


def expert_names(module: str) -> dict[str, str | None]:
    parts = ("gate", "up", "down", "gate_up")
    # The fused ones are no modules, and have no `.weight`.
    bare = {f"{module}.{part}_proj": f"ffn_{part}_exps.weight" for part in parts}
    kinds = ("weight", "scale")
    stacked = {f"{module}.{p}_proj.{kind}": f"ffn_{p}_exps.{kind}" for p in parts for kind in kinds}
    return in_layers({**bare, **stacked})


def shared_expert_names(module: str) -> dict[str, str | None]:
    return in_layers({f"{module}.{p}_proj": f"ffn_{p}_shexp" for p in ("gate", "up", "down")})


def numbered_names(module: str, suffix: str = "") -> dict[str, str | None]:
    """The names of a feed-forward block's matrices in Mistral's own style."""
    parts = {"w1": "gate", "w2": "down", "w3": "up"}
    return in_layers({f"{module}.{old}": f"ffn_{new}{suffix}" for old, new in parts.items()})


def head_size(config: Metadata) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def require_activation(config: Metadata, key: str, wanted: str) -> None:
    if (activation := config.text(key, wanted)) != wanted:
        raise ModelFileError(
            f"{config.source} uses the activation {activation}, and wherry runs this family "
            f"with {wanted} alone; choose another model"
        )


def convert(config: Metadata) -> Conversion:
    require_activation(config, "hidden_act", "silu")
    rotary = rope.convert(config, rope.parameters(config), head_size(config))
    return Conversion(sizes(config) | _windows(config)) | rotary


def sizes(config: Metadata) -> HparamValues:
    heads = config.size("num_attention_heads")
    is_causal, kinds = config.flag("is_causal", True), set(config.items("layer_types", str, []))
    if not is_causal and (kinds - {"full_attention"} or _windows(config)):
        raise ModelFileError(
            f"{config.source} has is_causal false, which wherry runs only where all layers see the "
            "whole text; choose another model"
        )
    return convert_pooling(config) | {
        "attention.causal": is_causal,
        "block_count": config.size("num_hidden_layers"),
        "context_length": config.size("max_position_embeddings"),
        "embedding_length": config.size("hidden_size"),
        "feed_forward_length": config.size("intermediate_size"),
        "vocab_size": config.size("vocab_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.size("num_key_value_heads", heads),
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
    }


def experts(config: Metadata, used: str, width: str) -> HparamValues:
    return {
        "expert_count": next((config.size(key) for key in _EXPERT_COUNTS if key in config), 0),
        "expert_used_count": config.size(used),
        "expert_feed_forward_length": config.size(width),
    }


def router(config: Metadata, is_sigmoid: bool) -> HparamValues:
    """The keys of a router in DeepSeek's style."""
    has_groups = is_sigmoid or config.text("topk_method", "greedy") != "greedy"
    return {
        "expert_gating_func": SIGMOID_ROUTER if is_sigmoid else SOFTMAX_ROUTER,
        "expert_weights_norm": config.flag("norm_topk_prob", is_sigmoid),
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
        "expert_group_count": config.size("n_group", 1) if has_groups else 1,
        "expert_group_used_count": config.size("topk_group", 1) if has_groups else 1,
    }


def recurrent_layers(config: Metadata, attends: Iterable[bool]) -> HparamValues:
    """GGUF marks a layer without attention by its having no heads of keys."""
    heads = config.size("num_key_value_heads", config.size("num_attention_heads"))
    return {"attention.head_count_kv": [heads * each for each in attends]}


def in_halves(rows: int) -> list[Indexes]:
    return np.array_split(np.arange(rows), 2)


def parting_experts(places: Callable[[int], list[Indexes]] = in_halves) -> TensorTransform:
    """Gate and up get a tensor each, as every engine reads them. `places` gives their rows."""

    def transform(weights: Weights) -> None:
        for name in [name for name in weights if ".ffn_gate_up" in name]:
            both = weights.pop(name)
            rows = both.shape[-1 if name.endswith(".bias") else -2]
            for part, order in zip(("gate", "up"), places(rows), strict=True):
                own = name.replace("gate_up", part)
                weights[own] = outputs_of(both, order, own)

    return transform


def period_of(pattern: list[bool]) -> int | list[bool]:
    """The period that ends with a layer which is not of the kind, if there is one.

    For some families llama.cpp reads no list.
    """
    period = [*pattern, False].index(False) + 1
    return period if pattern == [(n + 1) % period > 0 for n in range(len(pattern))] else pattern


def layer_kinds(config: Metadata, kind: str, period: int) -> list[bool]:
    """Tells for each layer if it is of that kind.

    Without a list, all are but each period's last.
    """
    layers = config.size("num_hidden_layers")
    if layers > _MOST_LAYERS:
        raise config.damaged(f"it claims {layers} layers")
    listed = [each == kind for each in config.items("layer_types", str, [])]
    if listed and len(listed) != layers:
        raise config.damaged("its layer_types are not as many as its layers")
    return listed or [(layer + 1) % period > 0 for layer in range(layers)]


def _windows(config: Metadata) -> HparamValues:
    if "sliding_window" not in config or not config.flag("use_sliding_window", True):
        return {}
    slides = layer_kinds(config, "sliding_attention", 1)
    if "layer_types" not in config:
        slides = [layer >= config.integer("max_window_layers", 0) for layer in range(len(slides))]
    window: HparamValues = {"attention.sliding_window": config.size("sliding_window")}
    return window if all(slides) else window | {"attention.sliding_window_pattern": slides}
