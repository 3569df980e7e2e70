"""DeepSeek V2 and V3, and GLM-4.7-Flash: latent attention, and experts beside a shared one."""

from dataclasses import replace

import numpy as np

from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import KeyValueCache, Tensor
from wherry.models import decoder_config, draft_head, qwen, rope
from wherry.models.blocks import Block, decoder, mlp_or_moe, pre_norm_layer
from wherry.models.decoder_config import SIGMOID_ROUTER
from wherry.models.family import Conversion, Family, HparamValues, Weights
from wherry.models.hparams import Hparams
from wherry.protocol.step import FullHistory
from wherry.weights.derived import outputs_of, reshaped, transposed
from wherry.weights.metadata import Metadata
from wherry.weights.tensor import Weight

_TENSOR_NAMES = (
    decoder_config.TENSOR_NAMES
    | qwen.EXPERT_NAMES
    | draft_head.TENSOR_NAMES
    | decoder_config.shared_expert_names("mlp.shared_experts")
    | decoder_config.in_layers(
        {
            **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q_a", "q_b", "kv_b")},
            **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")},
            "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
            "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        }
    )
)
# Older files leave out the groups of V2 and of V3. These are by experts and by width.
_GROUPS = {(160, 5120): (8, 3), (256, 7168): (8, 4)}


def _build(g: GraphBuilder) -> None:
    hparams = _hparams(g)
    decoder(g, hparams, g.token_embeddings(hparams.width), lambda n: _layer(hparams, n))


def _hparams(g: GraphBuilder) -> Hparams:
    shape = g.metadata.integer("expert_count", 0), g.metadata.size("embedding_length")
    groups, used = _GROUPS.get(shape, (1, 1))
    last = g.metadata.size("block_count") - 1
    has_bias = g.optional(f"blk.{last}.exp_probs_b.bias", None) is not None
    g.metadata = g.metadata.with_defaults(
        {
            "expert_group_count": groups,
            "expert_group_used_count": used,
            "expert_weights_norm": False,
        }
    )
    # Only sigmoids have a bias, and some files do not say which they have.
    if has_bias:
        g.metadata = g.metadata.with_values({"expert_gating_func": SIGMOID_ROUTER})
    return Hparams(g)


def _layer(hparams: Hparams, layer: int) -> Block:
    return pre_norm_layer(hparams, layer, _latent_attention(hparams, layer), mlp_or_moe(layer))


def _latent_attention(hparams: Hparams, layer: int) -> Block:
    """Queries go into the latent space, and results out of it, so only latents are cached."""
    name, heads, epsilon = f"blk.{layer}.attn", hparams.heads, hparams.epsilon
    settings, latent = (
        hparams.metadata.under("rope"),
        hparams.metadata.size("attention.kv_lora_rank"),
    )
    turned = settings.size("dimension_count")
    # YaRN's factor goes on the whole score, and not on the rotary part alone.
    growth = 10 * settings.number("scaling.yarn_log_multiplier", 0)
    settings = settings.with_values({"scaling.mscale": growth, "scaling.mscale_all_dim": growth})
    sharpness = rope.yarn_mscale(settings.number("scaling.factor", 1), growth) ** 2

    def run(g: GraphBuilder, x: Tensor) -> Tensor:
        rotary, queries, source = rope.read(g, settings, turned, interleaved=True), f"{name}_q", x
        if g.has(f"{name}_q_a"):
            queries = f"{name}_q_b"
            source = g.rms_norm(f"{name}_q_a_norm", g.linear(f"{name}_q_a", x), epsilon)
        size, rest = divmod(g.weight(f"{queries}.weight", None, source.width).rows, heads)
        if rest or size <= turned or latent % 32:
            raise g.metadata.damaged("the heads of its latent attention do not fit together")
        rows = np.arange(heads * size).reshape(heads, size)
        parts = {
            f"{name}_q_still": rows[:, :-turned].ravel(),
            f"{name}_q_turned": rows[:, -turned:].ravel(),
        }
        g.split(queries, parts)
        g.split_rows(f"{name}_kv_a_mqa", {f"{name}_latent": latent, f"{name}_k_turned": turned})
        if both := g.take(f"{name}_kv_b.weight"):
            if len(both.shape) != 2 or both.rows % heads or both.rows <= heads * (size - turned):
                raise g.metadata.damaged(f"{both.name} does not fit its heads")
            for part in _by_head(both, heads, size - turned):
                g.put(part.name, part)
        still, q_turned = (g.linear(part, source) for part in parts)
        latents, k_turned = (g.linear(f"{name}_{part}", x) for part in ("latent", "k_turned"))
        latents = g.rms_norm(f"{name}_kv_a_norm", latents, epsilon)
        q = g.linear_by_head(f"{name}_k_b", still, heads, latent)
        q = g.join_heads(q, g.rope(q_turned, turned, rotary), heads)
        k = g.join_heads(latents, g.rope(k_turned, turned, rotary), 1)
        cache = KeyValueCache(f"blk.{layer}", 1, k.width, FullHistory(), latent=latent)
        mixed = g.attention(q, k, None, cache, scale=sharpness * size**-0.5)
        return g.linear_by_head(f"{name}_v_b", mixed, heads)

    return run


def _by_head(both: Weight, heads: int, key_size: int) -> tuple[Weight, Weight]:
    """Parts the matrix that makes keys and values of latents. That of the keys is turned round."""
    rows = np.arange(both.rows).reshape(heads, -1)
    keys, values = (
        reshaped(
            outputs_of(both, own.ravel(), both.name.replace("kv_b", part)), *own.shape, both.columns
        )
        for part, own in (("k_b", rows[:, :key_size]), ("v_b", rows[:, key_size:]))
    )
    return transposed(keys), values


def _convert(config: Metadata) -> Conversion:
    if not config.flag("rope_interleave", True):
        raise ModelFileError(f"{config.source} has rope_interleave false; choose another model")
    heads, latent = config.size("num_attention_heads"), config.size("kv_lora_rank")
    still, turned = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    conversion = decoder_config.convert(config.with_values({"head_dim": turned}))
    dense = config.items("mlp_layer_types", str, []).count("dense")
    is_sigmoid = config.text("scoring_func", "sigmoid") == "sigmoid"
    hparams: HparamValues = {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.integer("q_lora_rank", 0),
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + turned,
        "attention.value_length": latent,
        "attention.key_length_mla": still + turned,
        "attention.value_length_mla": config.size("v_head_dim"),
        "leading_dense_block_count": dense or config.integer("first_k_dense_replace", 0),
        "expert_shared_count": config.integer("n_shared_experts", 0),
        **decoder_config.experts(config, "num_experts_per_tok", "moe_intermediate_size"),
        **decoder_config.router(config, is_sigmoid),
    }
    scaling = rope.parameters(config)
    if growth := scaling.number("mscale_all_dim", 0):
        factor = scaling.number("factor")
        own = rope.yarn_mscale(factor, scaling.number("mscale", 1)) / rope.yarn_mscale(
            factor, growth
        )
        hparams |= {
            "rope.scaling.yarn_log_multiplier": growth / 10,
            "rope.scaling.attn_factor": own,
        }

    def by_head(weights: Weights) -> None:
        for name in [name for name in weights if name.endswith("attn_kv_b.weight")]:
            weights |= {part.name: part for part in _by_head(weights.pop(name), heads, still)}

    return conversion.plus(hparams, by_head, decoder_config.parting_experts())


FAMILY = Family(
    ("deepseek2", "glm4moelite"),
    ("deepseek_v3", "glm4_moe_lite"),
    _build,
    _convert,
    _TENSOR_NAMES,
    draft_layer=lambda g, x, n: _layer(_hparams(g), n)(g, x),
)
V2 = replace(FAMILY, model_types=("deepseek_v2",), defaults={"scoring_func": "softmax"})
