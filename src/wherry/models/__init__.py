"""The model families: each one's graph, and how its checkpoints name things."""

from wherry import settings
from wherry.errors import ModelFileError
from wherry.graph.builder import GraphBuilder
from wherry.graph.ops import Graph
from wherry.models import bert, llama, qwen2, qwen3
from wherry.models.family import Family
from wherry.weights.gguf_file import GgufFile
from wherry.weights.metadata import Metadata

_FAMILIES = (llama.FAMILY, qwen2.FAMILY, qwen3.FAMILY, bert.FAMILY)


def build_graph(file: GgufFile) -> Graph:
    family = family_named(file.architecture, file.metadata.source)
    builder = GraphBuilder(file, settings.cache_format())
    family.build(builder)
    return builder.finish()


def family_named(architecture: str, source: str) -> Family:
    return _find({family.architecture: family for family in _FAMILIES}, architecture, source)


def checkpoint_family(config: Metadata) -> Family:
    families = {name: family for family in _FAMILIES for name in family.model_types}
    return _find(families, config.text("model_type"), config.source)


def _find(families: dict[str, Family], name: str, source: str) -> Family:
    if name not in families:
        raise ModelFileError(
            f"{source} is of the family {name!r}, which wherry does not run; "
            f"choose a model of one of these: {', '.join(families)}"
        )
    return families[name]
