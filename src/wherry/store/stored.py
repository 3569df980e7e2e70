"""A model in the store: its weights, and the defaults that go with them."""

import re
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec

from wherry.errors import ModelFileError
from wherry.protocol.conversation import read_messages
from wherry.protocol.messages import Json, Message
from wherry.store.blobs import Blobs, digest_of_bytes
from wherry.store.manifest import Layer, Manifest
from wherry.store.names import ModelName

T = TypeVar("T")
# Version 1 of the store holds a Go template that starts with this beside a file's own Jinja one.
# It was written for Ollama alone.
STAND_IN = "{{/* for Ollama: wherry uses the model file's own template */}}"


def no_weights(name: object) -> ModelFileError:
    return ModelFileError(
        f"{name} has no GGUF weights (it may be a cloud or MLX model); choose a GGUF model"
    )


def several_adapters(name: object) -> ModelFileError:
    return ModelFileError(
        f"{name} has several adapters, and wherry runs one at most; merge the others into the "
        "weights"
    )


@dataclass(frozen=True)
class StoredModel:
    name: ModelName
    manifest_bytes: bytes
    modified: datetime
    blobs: Blobs
    # Whether Ollama is known to have put it there.
    is_ollamas: bool = False
    # The list from which the manifest was chosen, and the runner that it names for it.
    listed_in: bytes | None = None
    listed_runner: str = ""

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.decode(self.manifest_bytes, self.name)

    @property
    def digest(self) -> str:
        return digest_of_bytes(self.manifest_bytes).removeprefix("sha256:")

    @property
    def size(self) -> int:
        return sum(layer.size for layer in self.manifest.blobs)

    @property
    def is_whole(self) -> bool:
        return all(self.blobs.find(layer.digest) for layer in self.manifest.blobs)

    @property
    def runner(self) -> str:
        usual = "ggml" if self.manifest.of_kind("model") else ""
        return self.listed_runner or self.manifest.runner or usual

    @property
    def weights(self) -> Layer:
        """The first part of a GGUF file that is split."""
        if layers := self.manifest.of_kind("model"):
            return layers[0]
        raise no_weights(self.name)

    @property
    def weights_path(self) -> Path:
        return self.blobs.path(self.weights.digest)

    def paths(self, kind: str) -> tuple[Path, ...]:
        return tuple(self.blobs.path(layer.digest) for layer in self.manifest.of_kind(kind))

    @property
    def declared_capabilities(self) -> list[str]:
        listed = self.config.get("capabilities")
        return list(map(str, listed)) if isinstance(listed, list) else []

    @cached_property
    def config(self) -> Json:
        return self._json(self.manifest.config, Json)

    @cached_property
    def template(self) -> str | None:
        return next(iter(self._texts("template")), None)

    def go_template(self, has_jinja: bool) -> str | None:
        """The stored template, unless it is only a placeholder for a renderer or for Jinja."""
        is_stand_in = has_jinja and (self.template or "").startswith(STAND_IN)
        return None if self.renderer or is_stand_in else self.template

    @cached_property
    def system(self) -> str:
        return next(iter(self._texts("system")), "")

    @cached_property
    def licenses(self) -> list[str]:
        return self._texts("license")

    @cached_property
    def parameters(self) -> Json:
        layers = self.manifest.of_kind("params")
        return self._json(layers[0], Json) if layers else {}

    @cached_property
    def message_entries(self) -> list[Json]:
        layers = self.manifest.of_kind("messages")
        return self._json(layers[0], list[Json]) if layers else []

    @cached_property
    def messages(self) -> list[Message]:
        messages = read_messages(self.message_entries)
        return [msgspec.structs.replace(message, is_stored=True) for message in messages]

    @property
    def renderer(self) -> str:
        """The name gemma4 stands for one of two formats, by the model's size."""
        name = str(self.config.get("renderer") or "")
        billions = re.fullmatch(r"(\d+)(\.\d+)?B", str(self.config.get("model_type")))
        return "gemma4-large" if name == "gemma4" and billions and int(billions[1]) >= 11 else name

    @property
    def parser(self) -> str:
        return str(self.config.get("parser") or "")

    @property
    def saved_conversation(self) -> list[str]:
        """The blobs of the messages that were added to a parent model, and of their system text."""
        own = [layer for layer in self.manifest.blobs if not layer.parent]
        if not self.weights.parent or all(layer.kind != "messages" for layer in own):
            return []
        return [layer.digest for layer in own if layer.kind in ("messages", "system")]

    def _texts(self, kind: str) -> list[str]:
        layers = self.manifest.of_kind(kind)
        return [self.blobs.read(layer.digest).decode(errors="replace") for layer in layers]

    def _json(self, layer: Layer, type: type[T]) -> T:
        try:
            return msgspec.json.decode(self.blobs.read(layer.digest), type=type)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ModelFileError(
                f"a part of {self.name} is damaged ({error}); pull or create the model again"
            ) from None
