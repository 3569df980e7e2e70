"""A manifest: the list of blobs that make a model."""

from typing import Annotated

import msgspec

from wherry.errors import ModelFileError

MEDIA_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
CONFIG_TYPE = "application/vnd.docker.container.image.v1+json"
LAYER_PREFIX = "application/vnd.ollama.image."


class Layer(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    media_type: str
    digest: Annotated[str, msgspec.Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]
    size: Annotated[int, msgspec.Meta(ge=0)]
    parent: str = msgspec.field(default="", name="from")

    @property
    def kind(self) -> str:
        kind = self.media_type.removeprefix(LAYER_PREFIX)
        return "template" if kind == "prompt" else kind


class Manifest(msgspec.Struct, frozen=True, rename="camel", kw_only=True):
    schema_version: int = 2
    media_type: str = MEDIA_TYPE
    config: Layer
    layers: list[Layer] | None = None

    @classmethod
    def decode(cls, data: bytes, label: object) -> "Manifest":
        try:
            return msgspec.json.decode(data, type=cls)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ModelFileError(
                f"the manifest of {label} is damaged ({error}); pull or create the model again"
            ) from None

    @property
    def blobs(self) -> list[Layer]:
        return [*(self.layers or []), self.config]

    def of_kind(self, kind: str) -> list[Layer]:
        return [layer for layer in self.blobs if layer.kind == kind]
