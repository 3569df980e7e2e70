"""Opens the small model that draft tokens for a large one."""

from collections.abc import Sequence
from pathlib import Path

from wherry.errors import ModelFileError
from wherry.graph.graph import Graph
from wherry.models import build_graph
from wherry.text.vocabulary import check_same_tokens
from wherry.weights.gguf_file import GgufFile, open_parts


def open_draft(paths: Sequence[Path], model: GgufFile) -> tuple[Graph | None, list[str]]:
    """One that cannot be used gives a note instead, since the model answers the same without it."""
    if not paths:
        return None, []
    try:
        file = open_parts(paths, "its draft model")
        check_same_tokens(file.metadata, model.metadata)
        return build_graph(file), []
    except ModelFileError as error:
        return None, [f"draft tokens come from the prompt alone, since {error}"]
