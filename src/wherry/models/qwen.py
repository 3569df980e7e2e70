"""Qwen2 and Qwen3, dense or with experts. They differ only in which tensors their files have."""

from wherry.models import decoder_config
from wherry.models.decoder import Decoder
from wherry.models.decoder_config import TENSOR_NAMES, expert_names, in_layers
from wherry.models.family import Conversion, Family
from wherry.weights.metadata import Metadata

EXPERT_NAMES = expert_names("mlp.experts") | in_layers({"mlp.gate": "ffn_gate_inp"})


def _translate_experts(config: Metadata) -> Conversion:
    return decoder_config.translate(config).plus(
        decoder_config.experts(config, "num_experts_per_tok", "moe_intermediate_size")
        | {"norm_top_k_prob": config.flag("norm_topk_prob", False)},
        decoder_config.parting_experts(),
    )


FAMILIES = (
    Family(("qwen2",), ("qwen2",), Decoder.build, decoder_config.translate, TENSOR_NAMES),
    Family(("qwen3",), ("qwen3",), Decoder.build, decoder_config.translate, TENSOR_NAMES),
    Family(
        ("qwen3moe",),
        ("qwen3_moe",),
        Decoder.build,
        _translate_experts,
        TENSOR_NAMES | EXPERT_NAMES,
    ),
)
