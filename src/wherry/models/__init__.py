"""The model families: each one's graph, and how its checkpoints name things."""

from dataclasses import replace

from wherry.config import CacheFormat
from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.graph import Graph
from wherry.models import (
    bert,
    deepseek2,
    draft_head,
    gemma2,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral3,
    modern_bert,
    nemotron_h,
    nomic_bert,
    olmo,
    phi3,
    qwen,
    qwen35,
    qwen_vl,
    smollm3,
)
from wherry.models.family import Family
from wherry.weights.gguf_file import GgufFile
from wherry.weights.metadata import Metadata

_FAMILIES = (
    *(llama.FAMILY, mistral3.FAMILY, smollm3.FAMILY, phi3.FAMILY, olmo.FAMILY, gpt_oss.FAMILY),
    *(*qwen.FAMILIES, *qwen35.FAMILIES, *qwen_vl.FAMILIES),
    *(gemma2.FAMILY, gemma3.FAMILY, gemma4.FAMILY, deepseek2.FAMILY),
    *(*granite.FAMILIES, nemotron_h.FAMILY, nemotron_h.WITH_EXPERTS, *lfm2.FAMILIES),
    *(*bert.FAMILIES, modern_bert.FAMILY, nomic_bert.FAMILY, gemma3.EMBEDDER),
)
# These convert otherwise than the family whose files they write.
_VARIANTS = gemma4.UNIFIED, deepseek2.V2


def build_graph(
    file: GgufFile, kv_format: CacheFormat = "f16", gives_hidden: bool = False
) -> Graph:
    """With `gives_hidden`, the graph has the port that a draft head reads."""
    family, file = _with_usual_names(file)
    builder = GraphBuilder(file, kv_format)
    builder.gives_hidden = gives_hidden
    family.build(builder)
    return replace(builder.finish(), sources=file.sources)


def build_draft_head(file: GgufFile, kv_format: CacheFormat = "f16") -> Graph | None:
    family, file = _with_usual_names(file)
    if not (family.draft_layer and draft_head.has_draft_head(file.weights)):
        return None
    layers = file.metadata.under(file.architecture).size("block_count")
    weights = draft_head.with_usual_names(file.weights, layers)
    builder = GraphBuilder(replace(file, weights=weights), kv_format, others=("",))
    draft_head.build(builder, family.draft_layer)
    return replace(builder.finish(), sources=file.sources)


def _with_usual_names(file: GgufFile) -> tuple[Family, GgufFile]:
    family = family_named(file.architecture, file.metadata.source)
    weights = {family.usual_name(name): weight for name, weight in file.weights.items()}
    return family, replace(file, weights=weights)


def family_named(architecture: str, source: str) -> Family:
    families = {name: family for family in _FAMILIES for name in family.architectures}
    return _find(families, architecture, source)


def checkpoint_family(config: Metadata) -> Family:
    families = {name: each for each in (*_FAMILIES, *_VARIANTS) for name in each.model_types}
    family = _find(families, config.text("model_type"), config.source)
    if family is nemotron_h.FAMILY and nemotron_h.has_experts(config):
        return nemotron_h.WITH_EXPERTS
    is_embedder = family is gemma3.FAMILY and config.flag("use_bidirectional_attention", False)
    return gemma3.EMBEDDER if is_embedder else family


def _find(families: dict[str, Family], name: str, source: str) -> Family:
    if name not in families:
        known = ", ".join(family.architecture for family in _FAMILIES)
        raise ModelFileError(
            f"{source} is of the family {name!r}, which wherry does not run; "
            f"choose a model of one of these: {known}"
        )
    return families[name]
