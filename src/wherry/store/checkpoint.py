"""The files of a Hugging Face checkpoint."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath

from wherry.errors import ModelFileError
from wherry.store.quantization_config import Quantization, declared_quantization
from wherry.system.files import refuse_lfs_pointer
from wherry.weights.metadata import Metadata
from wherry.weights.safetensors_file import open_safetensors
from wherry.weights.scaled import is_activation_scale, join_scales
from wherry.weights.tensor import Weight

# These tell whether the weights are worth downloading.
CONFIG_FILES = (
    *("config.json", "hf_quant_config.json", "adapter_config.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("1_Pooling/config.json", "2_Dense/config.json", "3_Dense/config.json"),
)
# The layers that sentence-transformers applies after pooling.
_DENSE_FILES = ("2_Dense/model.safetensors", "3_Dense/model.safetensors")
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LIBRARY = re.compile(r"^sentence_transformers\.(\w+\.)*")
_SMALL_FILES = (
    *CONFIG_FILES,
    *_DENSE_FILES,
    *("generation_config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json"),
)


def checkpoint_files(names: Iterable[str]) -> list[str]:
    """The files of a folder that an import reads. There are none unless it has safetensors.

    As in transformers, one whole file goes before an index of shards, and that before all else.
    """
    names = sorted(names)
    shards = [n for n in names if n.endswith(".safetensors") and "/" not in n]
    if _WHOLE in shards:
        shards = [_WHOLE]
    elif shards and _INDEX in names:
        # Some repositories also hold the same weights under their maker's own names.
        shards = [_INDEX, *(n for n in shards if not n.startswith("consolidated"))]
    elif any(n.startswith("pytorch_model") and n.endswith(".bin") for n in names):
        shards = []
    else:
        shards = [n for n in shards if n.startswith("model")] or shards
    return [n for n in names if n in _SMALL_FILES] + shards if shards else []


class Checkpoint:
    def __init__(
        self,
        files: Mapping[str, Path],
        label: str,
        open_tensors: Callable[[Path, str], dict[str, Weight]] = open_safetensors,
    ) -> None:
        self.label = label
        self._files, self._open_tensors = files, open_tensors

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def path(self, name: str) -> Path:
        if name not in self._files:
            raise ModelFileError(
                f"{self.label} lacks {name}; put the model's {name} beside its weights"
            )
        return self._files[name]

    def read(self, name: str) -> bytes:
        refuse_lfs_pointer(self.path(name), f"{name} of {self.label}")
        return self.path(name).read_bytes()

    def json(self, name: str) -> Metadata:
        return self._document(name).nested(name)

    def modules(self) -> list[tuple[str, str]]:
        """The kind and the folder of each step that sentence-transformers runs."""
        if "modules.json" not in self:
            return []
        document = self._document("modules.json")
        entries = (Metadata(each, document.source) for each in document.items("modules.json", dict))
        return [(_LIBRARY.sub("", entry.text("type")), entry.text("path", "")) for entry in entries]

    def _document(self, name: str) -> Metadata:
        try:
            return Metadata({name: json.loads(self.read(name))}, f"{name} of {self.label}")
        except (ValueError, RecursionError) as error:
            raise Metadata({}, self.label).damaged(f"{name} is not JSON ({error})") from None

    def require_tokenizer(self) -> None:
        if "tokenizer.json" not in self and "tokenizer.model" not in self:
            raise ModelFileError(
                f"{self.label} lacks tokenizer.json, and wherry reads no tekken.json or vocab.txt "
                "in its place; use a GGUF file of the model, or a copy that transformers saved"
            )

    def optional_json(self, name: str) -> Metadata:
        return self.json(name) if name in self else Metadata({}, self.label)

    def text_config(self) -> Metadata:
        """The text model's config, even if there are other models, with how it pools."""
        config, pooling = self.json("config.json"), self.optional_json("1_Pooling/config.json")
        own = config.nested("text_config") if "text_config" in config else config
        outer = {key: config.values.get(key) for key in ("is_causal", "vision_config")}
        return own.with_defaults({**pooling.values, **outer})

    def image_processor(self) -> Metadata:
        """transformers 5 keeps its settings among those of the whole processor."""
        own = self.optional_json("processor_config.json").nested("image_processor")
        return own if own.values else self.optional_json("preprocessor_config.json")

    def quantization(self) -> Quantization:
        modelopt = self.optional_json("hf_quant_config.json")
        return declared_quantization(self.json("config.json"), modelopt)

    def weights(self) -> dict[str, Weight]:
        """A quantized matrix is one `NAME.weight`, which `NAME.scale` multiplies if it is there."""
        needed = {name: t for name, t in self._tensors().items() if not is_activation_scale(name)}
        quantization = self.quantization()
        return (
            join_scales(needed, quantization.tiles, self.label) if quantization.formats else needed
        )

    def activation_scales(self) -> list[str]:
        """The tensors that `weights` leaves out."""
        return list(filter(is_activation_scale, self._tensors()))

    def _tensors(self) -> dict[str, Weight]:
        tensors: dict[str, Weight] = {}
        for shard in self._shards():
            prefix = f"{PurePosixPath(shard).parent}." if shard in _DENSE_FILES else ""
            found = self._open_tensors(self.path(shard), f"{shard} of {self.label}")
            if twice := [name for name in found if prefix + name in tensors]:
                raise ModelFileError(
                    f"{shard} of {self.label} repeats the tensor {twice[0]} of another file; "
                    "keep only one set of weights in the folder"
                )
            tensors |= {prefix + name: weight for name, weight in found.items()}
        return tensors

    def _shards(self) -> list[str]:
        names = checkpoint_files(self._files)
        shards = [n for n in names if n.endswith(".safetensors") and n not in _DENSE_FILES]
        if _INDEX in names:
            places = self.json(_INDEX).nested("weight_map")
            shards = sorted(set(map(places.text, places.values)))
        if not (modules := self.modules()):
            return shards + [name for name in _DENSE_FILES if name in self]
        dense = [f"{folder}/{_WHOLE}" for kind, folder in modules if kind == "Dense"]
        if missing := [name for name in dense if name not in self]:
            raise ModelFileError(
                f"{self.label} lacks {missing[0]}, and a dense layer in a .bin file is not read; "
                "save the model again with safe_serialization"
            )
        return shards + dense
