"""Brings a model into the store from a registry or from Hugging Face."""

from functools import partial

import msgspec

from wherry.errors import RegistryError, RequestError
from wherry.models import family_named
from wherry.store.blobs import digest_of_bytes
from wherry.store.download import download
from wherry.store.entries import new_entry
from wherry.store.manifest import LIST_TYPE, MEDIA_TYPE, Manifest, children_of
from wherry.store.names import ModelName
from wherry.store.progress import Report, Status
from wherry.store.registry import Repository, http_client, read_document
from wherry.store.retries import patiently
from wherry.store.store import Store
from wherry.store.stored import no_weights, several_adapters
from wherry.store.vendor_templates import fetch_for_pull
from wherry.text.builtin.names import check_names


class _Config(msgspec.Struct):
    model_format: str | None = None
    model_family: str | None = None
    renderer: str | None = None
    parser: str | None = None


def pull(store: Store, name: ModelName, report: Report, *, insecure: bool = False) -> None:
    check_tag(name)
    report(Status("pulling manifest"))
    if name.is_on_hub:
        from wherry.store.hub import pull_from_hub  # Its library is slow to import.

        pull_from_hub(store, name, report)
        return
    with http_client(store.config, name.host) as client:
        repository = Repository(store.config, client, name, insecure)
        served, manifest_bytes = manifests(repository, report)
        manifest = Manifest.decode(manifest_bytes, name)
        check_layers(manifest, name)
        with store.transaction() as store:
            for layer in (manifest.config, *manifest.blobs[:-1]):
                open_blob = partial(repository.open, "GET", f"blobs/{layer.digest}")
                download(store.blobs, layer.digest, layer.size, open_blob, report)
                if layer is manifest.config:
                    check_config(store.blobs.read(layer.digest), name)
            report(Status("verifying sha256 digest"))
            report(Status("writing manifest"))
            # Where Ollama keeps the list, its weights for other runners must outlast this pull.
            keeps_list = served != manifest_bytes and new_entry(store.root, name).exists()
            if keeps_list:
                store.blobs.add_bytes(manifest_bytes)
            store.save(name, manifest_bytes, served if keeps_list else None)
    fetch_for_pull(store.config, store.get(name), report)


def check_tag(name: ModelName) -> None:
    if name.tag == "cloud" or name.tag.endswith("-cloud"):
        raise RequestError(f"{name} runs on Ollama's hosted service; choose a tag with weights")


def manifests(repository: Repository, report: Report) -> tuple[bytes, bytes]:
    """The manifest that is served, which may be a list, and the one to run."""

    def document(path: str) -> bytes:
        with repository.open("GET", path, {"Accept": f"{LIST_TYPE}, {MEDIA_TYPE}"}) as response:
            return read_document(response)

    name = repository.name
    served = patiently(partial(document, f"manifests/{name.tag}"), report)
    if (children := children_of(served, name)) is None:
        return served, served
    if not (child := next((c for c in children if c.format in ("gguf", "")), None)):
        raise no_weights(name)
    data = child.inline or patiently(partial(document, f"blobs/{child.digest}"), report)
    if digest_of_bytes(data) != child.digest:
        raise RegistryError(f"the manifest of {name} does not match its digest; pull again")
    return served, data


def check_layers(manifest: Manifest, name: ModelName) -> None:
    if manifest.of_kind("tensor") or not manifest.of_kind("model"):
        raise no_weights(name)
    if len(manifest.of_kind("adapter")) > 1:
        raise several_adapters(name)


def check_config(data: bytes, name: ModelName) -> None:
    """Spares a large download. The version of Ollama that it `requires` says nothing of wherry."""
    try:
        config = msgspec.json.decode(data, type=_Config)
    except msgspec.DecodeError as error:
        raise RequestError(
            f"the config of {name} is damaged ({error}); choose another tag"
        ) from None
    if config.model_format == "safetensors":
        raise no_weights(name)
    if config.model_family:
        family_named(config.model_family, str(name))
    check_names(config.renderer or "", config.parser or "")
