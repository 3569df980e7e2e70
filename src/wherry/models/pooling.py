"""An embedding model's pooling, as GGUF and sentence-transformers name it."""

from wherry.errors import ModelFileError
from wherry.graph.graph import Pooling
from wherry.models.family import HparamValues
from wherry.weights.metadata import Metadata

_BY_NUMBER: dict[int, Pooling | None] = {0: None, 1: "mean", 2: "first", 3: "last", 4: "rank"}
_NUMBERS = {"mean": 1, "cls": 2, "lasttoken": 3}
# Older files have a flag for each mode, and spell these ones differently.
_FLAG, _FLAGGED = "pooling_mode_", {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}


def pooling_of(hparams: Metadata) -> Pooling | None:
    if (number := hparams.integer("pooling_type", 0)) not in _BY_NUMBER:
        raise ModelFileError(f"{hparams.source} pools in an unknown way; choose another model")
    return _BY_NUMBER[number]


def convert_pooling(config: Metadata) -> HparamValues:
    flags = {k.removeprefix(_FLAG): v for k, v in config.values.items() if k.startswith(_FLAG)}
    if config.is_list("pooling_mode"):
        modes = config.items("pooling_mode", str)
    elif "pooling_mode" in config:
        modes = [config.text("pooling_mode")]
    elif flags:
        modes = [_FLAGGED.get(flag, flag) for flag, is_set in flags.items() if is_set] or ["mean"]
    else:
        return {}
    if len(modes) != 1 or modes[0] not in _NUMBERS:
        raise ModelFileError(
            f"{config.source} has {' joined with '.join(modes)} pooling, which wherry does not "
            f"run; choose a model that pools by one of {', '.join(_NUMBERS)}"
        )
    return {"pooling_type": _NUMBERS[modes[0]]}


def is_classifier(config: Metadata) -> bool:
    names = config.items("architectures", str, [])
    return any(name.endswith("ForSequenceClassification") for name in names)
