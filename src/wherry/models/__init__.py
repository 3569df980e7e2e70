"""The model families: each one's graph, and how its checkpoints name things."""

from dataclasses import replace

from wherry.config import CacheFormat
from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.graph import Graph
from wherry.models import (
    bert,
    gemma3,
    gemma4,
    gpt_oss,
    llama,
    mistral3,
    nomic_bert,
    phi3,
    qwen,
    qwen35,
    qwen_vl,
)
from wherry.models.family import Family
from wherry.weights.gguf_file import GgufFile
from wherry.weights.metadata import Metadata

_FAMILIES = (
    *(llama.FAMILY, mistral3.FAMILY, phi3.FAMILY, *qwen.FAMILIES, *qwen35.FAMILIES),
    *qwen_vl.FAMILIES,
    *(
        gemma3.FAMILY,
        gemma4.FAMILY,
        gpt_oss.FAMILY,
        bert.FAMILY,
        nomic_bert.FAMILY,
        gemma3.EMBEDDER,
    ),
)


def build_graph(file: GgufFile, kv_format: CacheFormat = "f16") -> Graph:
    family = family_named(file.architecture, file.metadata.source)
    weights = {family.usual_name(name): weight for name, weight in file.weights.items()}
    builder = GraphBuilder(replace(file, weights=weights), kv_format)
    family.build(builder)
    return replace(builder.finish(), sources=file.sources)


def family_named(architecture: str, source: str) -> Family:
    families = {name: family for family in _FAMILIES for name in family.architectures}
    return _find(families, architecture, source)


def checkpoint_family(config: Metadata) -> Family:
    families = {name: each for each in (*_FAMILIES, gemma4.UNIFIED) for name in each.model_types}
    family = _find(families, config.text("model_type"), config.source)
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
