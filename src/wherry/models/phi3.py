"""Phi-3 and Phi-4, which keep several projections in one matrix."""

from wherry.graph.ops import Tensor
from wherry.models import decoder_config
from wherry.models.decoder import Decoder
from wherry.models.family import Conversion, Family
from wherry.weights.metadata import Metadata

_TENSOR_NAMES = decoder_config.TENSOR_NAMES | decoder_config.in_layers(
    {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
)


class _Phi3(Decoder):
    def feed_forward(self, block: str, h: Tensor) -> Tensor:
        gates, ups = self.gates_and_ups(self.g.weight(f"{block}.ffn_up.weight", None, None).rows)
        self.g.split(f"{block}.ffn_up", {f"{block}.ffn_gate": gates, f"{block}.ffn_up": ups})
        return super().feed_forward(block, h)


def _translate(config: Metadata) -> Conversion:
    original = config.size("original_max_position_embeddings", 4096)
    return decoder_config.translate(config).plus(
        {
            "rope.scaling.original_context_length": original,
            "attention.sliding_window": config.integer("sliding_window", 0),
        }
    )


FAMILY = Family(("phi3",), ("phi3",), _Phi3.build, _translate, _TENSOR_NAMES)
