"""Qwen2 and Qwen3, dense or with experts. They differ only in which tensors their files have."""

from functools import partial

from wherry.models import decoder_config, llama
from wherry.models.decoder_config import TENSOR_NAMES, expert_names, in_layers
from wherry.models.family import Conversion, Family
from wherry.weights.metadata import Metadata

EXPERT_NAMES = expert_names("mlp.experts") | in_layers({"mlp.gate": "ffn_gate_inp"})


_build = partial(llama.build, interleaved=False)


def _convert_experts(config: Metadata) -> Conversion:
    return decoder_config.convert(config).plus(
        decoder_config.experts(config, "num_experts_per_tok", "moe_intermediate_size")
        | {"norm_top_k_prob": config.flag("norm_topk_prob", False)},
        decoder_config.parting_experts(),
    )


FAMILIES = (
    Family(("qwen2",), ("qwen2",), _build, decoder_config.convert, TENSOR_NAMES),
    Family(("qwen3",), ("qwen3",), _build, decoder_config.convert, TENSOR_NAMES),
    Family(
        ("qwen3moe",),
        ("qwen3_moe",),
        _build,
        _convert_experts,
        TENSOR_NAMES | EXPERT_NAMES,
    ),
)
