"""Reads sentence-transformers' own files, and refuses whatever else they ask for."""

from wherry.errors import ModelFileError
from wherry.store.checkpoint import Checkpoint

_IDENTITY = "torch.nn.modules.linear.Identity"
# The modules that may follow the Transformer, by their folders.
_FOLDERS = {"Pooling": ("1_Pooling",), "Dense": ("2_Dense", "3_Dense")}
_UNUSUAL = ("processing_kwargs", "query_length", "document_length", "query_expansion")


def check_modules(checkpoint: Checkpoint, takes_dense: bool) -> None:
    """Refuses a checkpoint for which the library would give other vectors than we do."""

    def refusal(thing: str, remedy: str = "choose another model") -> ModelFileError:
        return ModelFileError(
            f"{checkpoint.label} has {thing}, which wherry does not run; {remedy}"
        )

    modules = checkpoint.modules()
    for place, (kind, folder) in enumerate(modules):
        is_known = {"Transformer": not place and not folder, "Normalize": place == len(modules) - 1}
        if not is_known.get(kind, folder in _FOLDERS.get(kind, ())):
            raise refusal(f"the module {kind} in {folder or '.'}/")
        if kind == "Pooling":
            checkpoint.path(f"{folder}/config.json")
        if kind == "Dense":
            if not takes_dense:
                raise refusal(f"the dense layer {folder} on a model of this family")
            dense = checkpoint.json(f"{folder}/config.json")
            if (activation := dense.text("activation_function", "Tanh")) != _IDENTITY:
                raise refusal(f"the activation {activation} in {folder}")
            if dense.flag("use_residual", False):
                raise refusal(f"use_residual in {folder}")
    settings = checkpoint.optional_json("config_sentence_transformers.json")
    name = settings.text("default_prompt_name", "")
    if name and (prompt := settings.nested("prompts").text(name, "")):
        raise refusal(
            f"the default prompt {prompt!r}",
            "set default_prompt_name to null in a copy, and put the prompt before each text",
        )
    first = checkpoint.optional_json("sentence_bert_config.json").values
    if unusual := [key for key in _UNUSUAL if first.get(key)]:
        raise refusal(f"{unusual[0]} in sentence_bert_config.json")
    if width := settings.integer("truncate_dim", 0):
        raise refusal("a truncate_dim", f"remove it in a copy, and ask for {width} dimensions")


def window(checkpoint: Checkpoint) -> int | None:
    """The most tokens that the library gives the model at once, if its files say."""
    if not checkpoint.modules():
        return None
    length = checkpoint.optional_json("sentence_bert_config.json").integer("max_seq_length", 0)
    # Newer versions keep it with the tokenizer.
    fallback = checkpoint.optional_json("tokenizer_config.json").values.get("model_max_length")
    length = length or (fallback if isinstance(fallback, int) else 0)
    return length if 0 < length < 2**31 else None
