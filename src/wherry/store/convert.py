"""Makes one GGUF file from a checkpoint, from a split GGUF, or from a GGUF of finer precision."""

import re
from collections.abc import Callable
from pathlib import Path

from wherry.errors import ModelFileError, RequestError
from wherry.models import build_graph, checkpoint_family, draft_head
from wherry.models.family import Conversion, Family, dropping
from wherry.models.vision import convert_tower
from wherry.store.checkpoint import Checkpoint
from wherry.store.progress import WARNING, Report, Status
from wherry.store.sentence_model import check_modules, window
from wherry.store.tensor_import import imported, is_of_other_model
from wherry.store.vocabulary_import import tokenizer_keys
from wherry.weights.derived import constant
from wherry.weights.formats import F16, F32, Q8_0, Format
from wherry.weights.gguf_file import MAX_ARRAY_ITEMS, GgufFile
from wherry.weights.gguf_writer import Output, write_gguf
from wherry.weights.metadata import Metadata
from wherry.weights.recipes import RECIPES, Recipe, quantization_level, recipe_as_quantized
from wherry.weights.tensor import Weight

_QUANTIZATION_VERSION = 2
_UNSEEING, _ROW_END = re.compile("audio|^(model.)?mtp"), "[IMG_BREAK]"
_SAMPLING = {
    **{name: name for name in ("top_k", "top_p", "min_p")},
    "temperature": "temp",
    "typical_p": "typ_p",
    "repetition_penalty": "penalty_repeat",
}
# Raise it when a checkpoint would now convert to other tokens or numbers.
CONVERTER_VERSION = 2
_CONVERTER_KEY = "wherry.converter_version"
# The first converter left no mark, but for writing these last. Ollama's importer writes the same
# keys, but sorted among the others, and llama-quantize puts them last in the other order.
_LAST_KEYS = ["general.file_type", "general.quantization_version"]
# Models that split text so have none of the things that it dropped.
_UNHARMED = ("smollm", "gpt-2", "tekken", "gpt-4o")


def check_config(checkpoint: Checkpoint, recipe: Recipe | None = None) -> tuple[Family, Conversion]:
    """Refuses all that can be refused before the weights are downloaded."""
    if "adapter_config.json" in checkpoint:
        raise ModelFileError(
            f"{checkpoint.label} holds an adapter; put it in a folder of its own, and name that "
            "with ADAPTER in a Modelfile whose FROM is its base model"
        )
    family = checkpoint_family(checkpoint.json("config.json"))
    check_modules(checkpoint, takes_dense="2_Dense.linear" in family.tensor_names)
    formats = checkpoint.quantization().formats
    if recipe and formats - {recipe.usual}:
        raise RequestError(
            f"{checkpoint.label} is already {' and '.join(sorted(f.name for f in formats))}, and "
            f"is kept so; leave out {recipe.name}, or start from the unquantized checkpoint"
        )
    return family, family.convert(checkpoint.text_config().with_defaults(family.defaults))


def check_tokenizer(checkpoint: Checkpoint) -> None:
    family, _ = check_config(checkpoint)
    config = checkpoint.text_config().with_defaults(family.defaults)
    tokenizer_keys(checkpoint, min(config.size("vocab_size"), MAX_ARRAY_ITEMS), family.architecture)


def is_outdated(metadata: Metadata) -> bool:
    """True if an older converter made the file, and may have got its tokens or numbers wrong."""
    keys = list(metadata.values)
    general = [key for key in keys if key.startswith("general.")]
    if general[1:] != _LAST_KEYS or keys[-2:] != _LAST_KEYS or _CONVERTER_KEY in metadata:
        return False
    pooling = metadata.under(metadata.text("general.architecture")).integer("pooling_type", 0)
    return bool(pooling) or metadata.text("tokenizer.ggml.pre", "") not in _UNHARMED


def as_gguf(checkpoint: Checkpoint, recipe: Recipe | None = None) -> GgufFile:
    """A checkpoint's keys and tensors as GGUF has them, but at their own precision."""
    family, conversion = check_config(checkpoint, recipe)
    tensors, config = checkpoint.weights(), checkpoint.json("config.json")
    weights = imported(tensors, family, conversion, checkpoint.label)
    conversion = draft_head.counted(conversion, weights)
    if config.flag("tie_word_embeddings", False) and "text_config" not in config:
        dropping(r"^output\.")(weights)
    values: dict[str, object] = {
        "general.architecture": family.architecture,
        _CONVERTER_KEY: CONVERTER_VERSION,
    }
    values |= {f"{family.architecture}.{key}": v for key, v in conversion.hparams.items()}
    if length := window(checkpoint):
        values[f"{family.architecture}.max_seq_length"] = length
    # A missing shard or a config.json of another model shows here, before anything is written.
    graph = build_graph(GgufFile(Metadata(values, checkpoint.label), {}, weights))
    values |= tokenizer_keys(checkpoint, graph.vocabulary_size, family.architecture)
    values |= _sampling_keys(checkpoint.optional_json("generation_config.json"))
    return GgufFile(Metadata(values, checkpoint.label), {}, weights)


def convert_checkpoint(
    checkpoint: Checkpoint, recipe: Recipe | None, out: Path, report: Report
) -> None:
    """Writes a checkpoint as GGUF. With no recipe, the weights keep their own precision."""
    file = as_gguf(checkpoint, recipe)
    values, weights = dict(file.metadata.values), file.weights
    if unused := checkpoint.activation_scales():
        report(Status(f"leaving out {len(unused)} activation and cache scales for other engines"))
    recipe = recipe_as_quantized(weights) or recipe
    recipe = recipe or RECIPES[max(weights.values(), key=lambda weight: weight.size).format.name]
    outputs = _by_recipe(weights, recipe, values)
    write_gguf(out, values, {}, outputs, _progress(f"converting to {recipe.name}", report))


def convert_projector(checkpoint: Checkpoint, model: GgufFile, out: Path, report: Report) -> bool:
    """Writes any vision tower as llama.cpp's projector file for `model`, and tells if it did."""
    tensors, config = checkpoint.weights(), checkpoint.json("config.json")
    others = {name: tensor for name, tensor in tensors.items() if is_of_other_model(name)}
    if draft_head.has_draft_head(model.weights):
        others = {name: tensor for name, tensor in others.items() if "mtp." not in name}
    try:
        converted = convert_tower(config, checkpoint.image_processor(), others)
    except ModelFileError as error:
        report(Status(f"{WARNING}the model will see no pictures, since {error}"))
        return False
    if unused := sum(not converted or bool(_UNSEEING.search(name)) for name in others):
        report(Status(f"leaving out {unused} tensors for images, audio or drafting"))
    if not converted:
        return False
    values, weights = converted
    tokens = model.metadata.items("tokenizer.ggml.tokens", str)
    if values["clip.projector_type"] == "pixtral" and _ROW_END in tokens:
        # llama.cpp takes it from here.
        row = model.weights["token_embd.weight"].rows_at([tokens.index(_ROW_END)])
        weights["v.token_embd.img_break"] = constant(_ROW_END, row.ravel())
    is_quantized = any(weight.format.block > 1 for weight in model.weights.values())
    outputs = [Output(n, w, _tower_format(n, w, is_quantized)) for n, w in weights.items()]
    write_gguf(out, values, {}, outputs, _progress("converting the vision tower", report))
    return True


def _tower_format(name: str, weight: Weight, is_quantized: bool) -> Format:
    """Beside a quantized model it is Q8_0, since fewer bits hurt a tower and save little."""
    if len(weight.shape) != 2 or "_embd." in name:
        return F32
    if is_quantized and weight.format.block == 1:
        return F16 if weight.columns % Q8_0.block or "input_projection" in name else Q8_0
    return weight.format


def rewrite_gguf(file: GgufFile, recipe: Recipe | None, out: Path, report: Report) -> None:
    values = {k: v for k, v in file.metadata.values.items() if not k.startswith("split.")}
    if not is_outdated(file.metadata):  # With the keys that it gets here, it might look so.
        values.setdefault(_CONVERTER_KEY, CONVERTER_VERSION)
    weights = file.weights
    if recipe is None:
        outputs, status = [Output(n, w, w.format) for n, w in weights.items()], "joining the parts"
    elif all(weight.format.block == 1 for weight in weights.values()):
        outputs, status = _by_recipe(weights, recipe, values), f"quantizing to {recipe.name}"
    else:
        raise RequestError(
            f"{file.metadata.source} is already {quantization_level(file)}, and quantizing "
            "again would add to its errors; start from an F16, BF16 or F32 model, such as an "
            "hf.co name with the tag :F16"
        )
    write_gguf(out, values, file.value_types, outputs, _progress(status, report))


def _sampling_keys(config: Metadata) -> dict[str, object]:
    keys: dict[str, object] = {}
    for name, key in _SAMPLING.items():
        if name in config:
            read = config.integer if name == "top_k" else config.number
            keys[f"general.sampling.{key}"] = read(name)
    if suppressed := config.items("suppress_tokens", int, []):
        keys["tokenizer.ggml.suppress_tokens"] = suppressed
    return keys


def _by_recipe(
    weights: dict[str, Weight], recipe: Recipe, values: dict[str, object]
) -> list[Output]:
    values["general.file_type"] = recipe.file_type
    values["general.quantization_version"] = _QUANTIZATION_VERSION
    return [Output(n, w, recipe.format_for(n, w.shape, weights)) for n, w in weights.items()]


def _progress(status: str, report: Report) -> Callable[[int, int], None]:
    return lambda done, total: report(Status(status, total=total, completed=done))
