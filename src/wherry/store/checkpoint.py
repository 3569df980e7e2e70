"""The files of a Hugging Face checkpoint."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from wherry.errors import ModelFileError
from wherry.store.quantization_config import Quantization, declared_quantization
from wherry.weights.metadata import Metadata
from wherry.weights.safetensors_file import open_safetensors
from wherry.weights.scaled import is_activation_scale, join_scales
from wherry.weights.tensor import Weight

# These tell whether the weights are worth downloading.
CONFIG_FILES = ("config.json", "hf_quant_config.json")
# The layers that sentence-transformers applies after pooling.
_DENSE_FILES = ("2_Dense/model.safetensors", "3_Dense/model.safetensors")
_SMALL_FILES = (
    *CONFIG_FILES,
    *_DENSE_FILES,
    *("generation_config.json", "1_Pooling/config.json", "modules.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "chat_template.json"),
)


def checkpoint_files(names: Iterable[str]) -> list[str]:
    """Those of a folder's files that an import reads. None, if it holds no safetensors."""
    names = sorted(names)
    shards = [n for n in names if n.endswith(".safetensors") and "/" not in n]
    # Some repositories also hold the same weights under their maker's own names.
    shards = [n for n in shards if n.startswith("model")] or shards
    return [n for n in names if n in _SMALL_FILES] + shards if shards else []


class Checkpoint:
    def __init__(self, files: Mapping[str, Path], label: str) -> None:
        self.label = label
        self._files = files

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str) -> bytes:
        if name not in self._files:
            raise ModelFileError(
                f"{self.label} lacks {name}; put the model's {name} beside its weights"
            )
        return self._files[name].read_bytes()

    def json(self, name: str) -> Metadata:
        try:
            document = json.loads(self.read(name))
        except (ValueError, RecursionError) as error:
            raise Metadata({}, self.label).damaged(f"{name} is not JSON ({error})") from None
        return Metadata({"": document}, f"{name} of {self.label}").nested("")

    def optional_json(self, name: str) -> Metadata:
        return self.json(name) if name in self else Metadata({}, self.label)

    def text_config(self) -> Metadata:
        """Of the text model, if there are others, and with how it pools."""
        config, pooling = self.json("config.json"), self.optional_json("1_Pooling/config.json")
        own = config.nested("text_config") if "text_config" in config else config
        return own.with_defaults(pooling.values)

    def quantization(self) -> Quantization:
        config, modelopt_file = CONFIG_FILES
        return declared_quantization(self.json(config), self.optional_json(modelopt_file))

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
        shards = (
            n for n in checkpoint_files(self._files) if PurePosixPath(n).suffix == ".safetensors"
        )
        return {
            f"{PurePosixPath(shard).parent}.{name}" if shard in _DENSE_FILES else name: weight
            for shard in shards
            for name, weight in open_safetensors(
                self._files[shard], f"{shard} of {self.label}"
            ).items()
        }
