"""How an embedding model makes one vector of a text, as GGUF and sentence-transformers say it."""

from wherry.errors import ModelFileError
from wherry.graph.graph import Pooling
from wherry.models.family import Settings
from wherry.weights.metadata import Metadata

_BY_NUMBER: dict[int, Pooling | None] = {0: None, 1: "mean", 2: "first", 3: "last", 4: "rank"}
# Each mode's name, with the flag that older files set for it.
_MODES = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken"}


def pooling_of(settings: Metadata) -> Pooling | None:
    if (number := settings.integer("pooling_type", 0)) not in _BY_NUMBER:
        raise ModelFileError(f"{settings.source} pools in an unknown way; choose another model")
    return _BY_NUMBER[number]


def translate_pooling(config: Metadata) -> Settings:
    for number, (mode, flag) in enumerate(_MODES.items(), 1):
        if config.text("pooling_mode", "") == mode or config.flag(f"pooling_mode_{flag}", False):
            return {"pooling_type": number}
    return {}
