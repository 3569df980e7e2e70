"""Settings for a small model of each family, and of each of its variants."""

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 2],
    "long_factor": [1.0, 2, 3, 5, 9, 17],
}
GROWING_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
HYBRID = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
GEMMA3 = {"num_hidden_layers": 6, "head_dim": 32, "sliding_window": 40, "query_pre_attn_scalar": 32}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 40,
    "num_hidden_layers": 4,
    "vocab_size_per_layer_input": 260,
    "final_logit_softcapping": 3.0,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
GPT_OSS = {
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "intermediate_size": 96,
    "head_dim": 64,
    "sliding_window": 40,
    "num_hidden_layers": 2,
    "rope_parameters": YARN | {"truncate": False},
}
_EYES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_PATCHES = {"mm_embed_dim": 32, "output_proj_dims": 32, "patch_size": 4}
_QWEN_EYES = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}

FAMILIES = {
    "llama": ("llama", {}),
    "llama, tied, with biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama 3.1": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "llama, linear rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "mistral, windowed": ("mistral", {"sliding_window": 37}),
    "qwen2": ("qwen2", {}),
    "qwen2, partly windowed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3, yarn, in shards": (
        "qwen3",
        {"head_dim": 32, "rope_parameters": YARN, "shard_size": "200KB"},
    ),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "qwen3moe, partly dense": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}),
    "qwen35": (
        "qwen3_5_text",
        HYBRID | {"outer": {"model_type": "qwen3_5", "vision_config": _QWEN_EYES}},
    ),
    "qwen35moe": ("qwen3_5_moe_text", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32}),
    "gemma3": (
        "gemma3_text",
        GEMMA3 | {"query_pre_attn_scalar": 50, "final_logit_softcapping": 3.0},
    ),
    "gemma3, seeing": (
        "gemma3_text",
        GEMMA3
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        | {"outer": {"model_type": "gemma3", "vision_config": _EYES}},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4, experts": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        }
        | {
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "gemma4, unified": (
        "gemma4_unified_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"pad_token_id": 0}
        | {"outer": {"model_type": "gemma4_unified", "vision_config": _PATCHES}},
    ),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "mistral3": (
        "ministral3",
        {"head_dim": 32, "rope_parameters": GROWING_YARN}
        | {"outer": {"model_type": "mistral3", "vision_config": _EYES | {"model_type": "pixtral"}}},
    ),
    "phi3": ("phi3", {"sliding_window": 70}),
    "phi3, long rope": (
        "phi3",
        {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 200},
    ),
}
EMBEDDERS = {
    "nomic-bert": ("nomic_bert", {"num_key_value_heads": 6, "pad_token_id": 0}, "mean_tokens"),
    "gemma-embedding": (
        "gemma3_text",
        GEMMA3 | {"use_bidirectional_attention": True},
        "mean_tokens",
    ),
    "qwen3": ("qwen3", {"head_dim": 32}, "lasttoken"),
    "qwen3, not causal": ("qwen3", {"head_dim": 32, "is_causal": False}, "mean_tokens"),
    "gemma3, causal": ("gemma3_text", GEMMA3, "mean_tokens"),
}

LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
    "n_group": 4,
    "topk_group": 2,
}
MULTIPLIED = {
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
}
GRANITE4 = MULTIPLIED | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_n_heads": 6,
    "mamba_d_state": 16,
    "shared_intermediate_size": 64,
}
NEMOTRON = {
    "hybrid_override_pattern": "M-*M-",
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "n_groups": 2,
    "ssm_state_size": 16,
}
LFM2 = {"layer_types": ["conv", "full_attention", "conv"]}
FAMILIES |= {
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "gemma2": (
        "gemma2",
        GEMMA3 | {"num_hidden_layers": 3, "attn_logit_softcapping": 2.0},
    ),
    "olmo3": (
        "olmo3",
        {"num_hidden_layers": 4, "sliding_window": 40, "rope_scaling": YARN | {"rope_theta": 5e5}},
    ),
    "granite": ("granite", MULTIPLIED),
    "granite, experts": ("granitemoe", MULTIPLIED),
    "granite4": ("granitemoehybrid", GRANITE4 | {"num_local_experts": 0}),
    "granite4, experts": ("granitemoehybrid", GRANITE4 | {"position_embedding_type": "rope"}),
    "nemotron-h": ("nemotron_h", NEMOTRON),
    "nemotron-h, experts": (
        "nemotron_h",
        NEMOTRON
        | {"hybrid_override_pattern": "ME*E", "moe_intermediate_size": 32, "moe_latent_size": 64}
        | {"moe_shared_expert_intermediate_size": 64, "routed_scaling_factor": 2.5},
    ),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 32}),
    "lfm2, experts": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "qwen3next": (
        "qwen3_next",
        HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32, "rope_parameters": None},
    ),
    "deepseek-v2": (
        "deepseek_v2",
        LATENT
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}
        | {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm-4.7-flash": (
        "glm4_moe_lite",
        LATENT | {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-6},
    ),
}
EMBEDDERS |= {
    "xlm-roberta": ("xlm-roberta", {"pad_token_id": 1, "type_vocab_size": 1}, "cls_token"),
    "mpnet": ("mpnet", {"pad_token_id": 1}, "mean_tokens"),
    "modern-bert": (
        "modernbert",
        {"num_hidden_layers": 4, "local_attention": 40, "pad_token_id": 0},
        "mean_tokens",
    ),
}
