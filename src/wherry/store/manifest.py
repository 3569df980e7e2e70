"""A manifest, which names the blobs of a model, and a list of manifests for several runners."""

from typing import Annotated, TypeVar

import msgspec

from wherry.errors import ModelFileError
from wherry.store.blobs import digest_of_bytes

T = TypeVar("T")
MEDIA_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
LIST_TYPE = "application/vnd.ollama.manifest.list.v2+json"
CONFIG_TYPE = "application/vnd.docker.container.image.v1+json"
LAYER_PREFIX = "application/vnd.ollama.image."
_RUNNERS = ("llamacpp", "ggml")

_Digest = Annotated[str, msgspec.Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]


class Layer(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    media_type: str
    digest: _Digest
    size: Annotated[int, msgspec.Meta(ge=0)]
    parent: str = msgspec.field(default="", name="from")
    name: str = ""

    @property
    def kind(self) -> str:
        kind = self.media_type.removeprefix(LAYER_PREFIX)
        return "template" if kind == "prompt" else kind


class Manifest(msgspec.Struct, frozen=True, rename="camel", kw_only=True):
    """The fields are in Go's order, on which the digest of a list's inline child depends."""

    schema_version: int = 2
    media_type: str = MEDIA_TYPE
    config: Layer
    layers: list[Layer] | None = None
    runner: str | msgspec.UnsetType = msgspec.UNSET
    format: str | msgspec.UnsetType = msgspec.UNSET

    @classmethod
    def decode(cls, data: bytes, label: object) -> "Manifest":
        return _decoded(data, cls, label)

    @property
    def blobs(self) -> list[Layer]:
        return [*(self.layers or []), self.config]

    @property
    def model_layers(self) -> list[Layer]:
        """The layers without the copies of manifests that Ollama adds for its older versions."""
        return [x for x in self.layers or () if x.media_type not in (MEDIA_TYPE, LIST_TYPE)]

    def of_kind(self, kind: str) -> list[Layer]:
        return [layer for layer in self.blobs if layer.kind == kind]


class Child(msgspec.Struct, frozen=True):
    """One of a list's manifests. Unless it is inline, it is the blob of that digest."""

    digest: str
    runner: str
    format: str
    inline: bytes | None


class _Reference(msgspec.Struct):
    digest: _Digest | None = None
    runner: str = ""
    format: str = ""


class _List(msgspec.Struct, rename="camel"):
    media_type: str = ""
    manifests: list[msgspec.Raw] | None = None


def children_of(data: bytes, label: object) -> list[Child] | None:
    """A list's manifests, the one that wherry would run first. None if this is no list."""
    if (document := _decoded(data, _List, label)).media_type != LIST_TYPE:
        return None
    children = []
    for entry in map(bytes, document.manifests or ()):
        reference, inline = _decoded(entry, _Reference, label), None
        if not (digest := reference.digest):
            digest = digest_of_bytes(inline := msgspec.json.encode(Manifest.decode(entry, label)))
        children.append(Child(digest, reference.runner.strip().lower(), reference.format, inline))
    return sorted(children, key=lambda c: (*(c.runner != r for r in _RUNNERS), c.format != "gguf"))


def _decoded(data: bytes, type: type[T], label: object) -> T:
    try:
        return msgspec.json.decode(data, type=type)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ModelFileError(
            f"the manifest of {label} is damaged ({error}); pull or create the model again"
        ) from None
