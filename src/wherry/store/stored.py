"""A model in the store: its weights, and the defaults that go with them."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec

from wherry.conversation import read_messages
from wherry.errors import ModelFileError
from wherry.messages import Json, Message
from wherry.store.blobs import Blobs, digest_of_bytes
from wherry.store.manifest import Layer, Manifest
from wherry.store.names import ModelName

T = TypeVar("T")
# Version 1 of the store holds a Go template that starts with this beside a file's own Jinja one.
# It was written for Ollama alone.
STAND_IN = "{{/* for Ollama: wherry uses the model file's own template */}}"


@dataclass(frozen=True)
class StoredModel:
    name: ModelName
    manifest_bytes: bytes
    modified: datetime
    blobs: Blobs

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
    def weights(self) -> Layer:
        if layers := self.manifest.of_kind("model"):
            return layers[0]
        raise ModelFileError(
            f"{self.name} has no GGUF weights (it may be a cloud or MLX model); choose a GGUF model"
        )

    @property
    def weights_path(self) -> Path:
        return self.blobs.path(self.weights.digest)

    @property
    def draft_path(self) -> Path | None:
        return next((self.blobs.path(x.digest) for x in self.manifest.of_kind("draft")), None)

    @cached_property
    def config(self) -> Json:
        return self._json(self.manifest.config, Json)

    @cached_property
    def template(self) -> str | None:
        return next(iter(self._texts("template")), None)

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
