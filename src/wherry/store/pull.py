"""Brings a model into the store from a registry or from Hugging Face."""

from functools import partial

import msgspec

from wherry.errors import RequestError
from wherry.models import family_named
from wherry.store.download import download
from wherry.store.manifest import MEDIA_TYPE, Manifest
from wherry.store.names import ModelName
from wherry.store.progress import Report, Status
from wherry.store.registry import Repository, http_client, read_document
from wherry.store.retries import patiently
from wherry.store.store import Store


class _Config(msgspec.Struct):
    model_family: str | None = None


def pull(store: Store, name: ModelName, report: Report, *, insecure: bool = False) -> None:
    if name.tag == "cloud" or name.tag.endswith("-cloud"):
        raise RequestError(f"{name} runs on Ollama's hosted service; choose a tag with weights")
    report(Status("pulling manifest"))
    if name.is_on_hub:
        from wherry.store.hub import pull_from_hub  # Its library is slow to import.

        pull_from_hub(store, name, report)
        return
    with http_client(name.host) as client:
        repository = Repository(client, name, insecure)
        manifest_bytes = patiently(partial(_manifest_bytes, repository), report)
        manifest = Manifest.decode(manifest_bytes, name)
        with store.transaction() as store:
            for layer in (manifest.config, *manifest.blobs[:-1]):
                open_blob = partial(repository.open, "GET", f"blobs/{layer.digest}")
                download(store.blobs, layer.digest, layer.size, open_blob, report)
                if layer is manifest.config:
                    _check_family(store.blobs.read(layer.digest), name)
            report(Status("verifying sha256 digest"))
            report(Status("writing manifest"))
            store.save(name, manifest_bytes)


def _manifest_bytes(repository: Repository) -> bytes:
    path = f"manifests/{repository.name.tag}"
    with repository.open("GET", path, {"Accept": MEDIA_TYPE}) as response:
        return read_document(response)


def _check_family(config: bytes, name: ModelName) -> None:
    """Spare the user a large download of a model that cannot run."""
    try:
        family = msgspec.json.decode(config, type=_Config).model_family
    except msgspec.DecodeError as error:
        raise RequestError(
            f"the config of {name} is damaged ({error}); choose another tag"
        ) from None
    if family:
        family_named(family, str(name))
