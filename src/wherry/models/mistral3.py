"""Mistral Small 3 and Ministral 3, whose queries grow at far positions."""

import math
from dataclasses import replace
from functools import cached_property

from wherry.graph.ops import RopeConfig
from wherry.models import decoder_config, llama, rope
from wherry.models.family import Conversion, Family
from wherry.weights.metadata import Metadata


class _Mistral3(llama.Llama):
    def rope_config(self, layer: int, is_query: bool) -> RopeConfig:
        return self._query_rotation if is_query else self.usual_rotation

    @cached_property
    def _query_rotation(self) -> RopeConfig:
        settings, usual = self.settings, self.usual_rotation
        growth = settings.number(
            "attention.temperature_scale", settings.number("rope.scaling_beta", 0)
        )
        if not growth:
            return usual
        context = settings.size("context_length")
        span = settings.size("rope.scaling.original_context_length", context)
        if 2 * len(usual.frequencies) < self.head_size(0) or context > span << 16:
            raise settings.damaged("its queries cannot grow as it says")
        scales = (
            usual.scales[0] * (1 + growth * math.log1p(n)) for n in range(context // span + 1)
        )
        return replace(usual, scales=tuple(scales), scale_span=span)


def _translate(config: Metadata) -> Conversion:
    growth = rope.parameters(config).number("llama_4_scaling_beta", 0)
    # Under llama.cpp's name, and under Ollama's.
    names = ("attention.temperature_scale", "rope.scaling_beta")
    return llama.translate(config).plus(dict.fromkeys(names, growth))


FAMILY = Family(
    ("mistral3",),
    ("mistral3", "ministral3"),
    _Mistral3.build,
    _translate,
    decoder_config.TENSOR_NAMES,
)
