"""Hands out a file's tensors by name and shape, and keeps track of those that are left."""

from collections.abc import Mapping

import numpy as np

from wherry.errors import ModelFileError
from wherry.weights.derived import Indexes, constant, outputs_of
from wherry.weights.formats import RUNNABLE, Runnable
from wherry.weights.gguf_file import GgufFile
from wherry.weights.tensor import Weight
from wherry.weights.widen import widened

# Files from Ollama's registry may bundle vision, audio and draft tensors with the text model.
OTHER_MODELS = ("v.", "mm.", "a.", "mtp.", "model.vision_tower.", "model.audio_tower.")


class FileTensors:
    def __init__(self, file: GgufFile, others: tuple[str, ...]) -> None:
        """Tensors whose names start with one of `others` need not be used."""
        self.metadata = file.metadata.under(file.architecture)
        self._weights = {
            name: weight if isinstance(weight.format, Runnable) else widened(weight)
            for name, weight in file.weights.items()
        }
        self._unused = {name for name in file.weights if not name.startswith(others)}

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self._weights

    def weight(self, name: str, *shape: int | None) -> Weight:
        """The tensor of that full name. None in `shape` allows any size."""
        weight = self._runnable(name)
        if len(shape) != len(weight.shape) or any(
            wanted not in (None, found) for wanted, found in zip(shape, weight.shape, strict=True)
        ):
            expected = ", ".join(str(size or "any") for size in shape)
            raise self.metadata.damaged(f"{name} has shape {list(weight.shape)}, not [{expected}]")
        return weight

    def optional(self, name: str, *shape: int | None) -> Weight | None:
        return self.weight(name, *shape) if name in self._weights else None

    def vector(self, name: str, size: int) -> Weight:
        """A vector, which some files store as a matrix of one column or of one row."""
        if (weight := self._runnable(name)).rows * weight.columns != size:
            raise self.metadata.damaged(f"{name} has shape {list(weight.shape)}, not [{size}]")
        return weight if weight.shape == (size,) else constant(name, weight.floats().ravel())

    def take(self, name: str) -> Weight | None:
        """A tensor of any shape, which is then no longer there."""
        return self._runnable(name) and self._weights.pop(name) if name in self._weights else None

    def put(self, name: str, weight: Weight) -> None:
        self._weights[name] = weight

    def split(self, name: str, parts: Mapping[str, Indexes]) -> None:
        """Splits a matrix, if it is there.

        Each part takes some of its outputs, with their biases.
        """
        if not self.has(name):
            return
        count = sum(map(len, parts.values()))
        for kind, axis in (("weight", -2), ("bias", -1)):
            if whole := self.take(f"{name}.{kind}"):
                if len(whole.shape) < -axis or whole.shape[axis] != count:
                    raise self.metadata.damaged(f"{name} does not have {count} outputs")
                for part, order in parts.items():
                    self.put(f"{part}.{kind}", outputs_of(whole, order, f"{part}.{kind}"))
        self.skip(f"{name}.input_scale")
        if scale := self.take(f"{name}.scale"):
            self._weights |= {f"{part}.scale": scale for part in parts}

    def split_rows(self, name: str, sizes: Mapping[str, int]) -> None:
        """Splits a matrix, if it is there, into parts that follow each other."""
        if self.has(name):
            rows = self.weight(f"{name}.weight", sum(sizes.values()), None).rows
            parts = np.split(np.arange(rows), np.cumsum([*sizes.values()])[:-1])
            self.split(name, dict(zip(sizes, parts, strict=True)))

    def split_qkv(self, block: str, queries: int, keys: int) -> None:
        """Splits a block's matrix for queries, keys and values, if it has one for all three."""
        sizes = {f"{block}.attn_q": queries} | {f"{block}.attn_{part}": keys for part in "kv"}
        self.split_rows(f"{block}.attn_qkv", sizes)

    def skip(self, *prefixes: str) -> None:
        """Marks as used some tensors that the answers do not depend on."""
        self._unused -= {name for name in self._unused if name.startswith(prefixes)}

    def check_all_used(self) -> None:
        if self._unused:
            raise ModelFileError(
                f"{self.metadata.source} has tensors that its family does not use, such as "
                f"{min(self._unused)}, so its answers would be wrong; use a plain model"
            )

    def _runnable(self, name: str) -> Weight:
        if (weight := self._weights.get(name)) is None:
            raise self.metadata.damaged(f"it lacks the tensor {name}")
        if not isinstance(weight.format, Runnable):
            raise ModelFileError(
                f"{self.metadata.source} stores {name} as {weight.format.name}, which wherry "
                f"cannot run; use a file in {', '.join(format.name for format in RUNNABLE)}"
            )
        self._unused.discard(name)
        return weight
