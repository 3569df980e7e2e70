"""Pulls from a Hugging Face repository of GGUF files or of safetensors."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
import msgspec
from huggingface_hub import RepoFile

from wherry.errors import ModelFileError, RequestError, WherryError
from wherry.models import family_named
from wherry.models.vision import is_projector
from wherry.protocol.messages import Json
from wherry.store.blobs import digest_of_bytes
from wherry.store.checkpoint import CONFIG_FILES, Checkpoint
from wherry.store.convert import CONVERTER_VERSION, check_config, check_tokenizer
from wherry.store.create import CreateRequest, create
from wherry.store.hub_client import HubRepository
from wherry.store.hub_files import choose, has_no_tag
from wherry.store.local import projector_among
from wherry.store.names import ModelName
from wherry.store.progress import WARNING, Report, Status
from wherry.store.registry import http_client, start_of
from wherry.store.retries import TransientError, patiently
from wherry.store.store import Store
from wherry.system.files import decode_text
from wherry.text.encoders import pre_tokenizer
from wherry.text.vocabulary import Vocabulary
from wherry.weights.gguf_file import HEADER_SIZES, open_gguf, peek_header
from wherry.weights.recipes import RECIPES

# Publishers put these beside GGUF files for Ollama to use.
_EXTRAS = ("template", "system", "params")


def pull_from_hub(store: Store, name: ModelName, report: Report) -> None:
    with http_client(store.config, name.host) as client:
        repository = HubRepository(client, f"{name.namespace}/{name.model}")
        listing = patiently(repository.listing, report)
        with store.transaction() as store:
            _pull(store, name, repository, listing, report)


def _pull(
    store: Store,
    name: ModelName,
    repository: HubRepository,
    listing: dict[str, RepoFile],
    report: Report,
) -> None:
    wanted, quantize = choose(name, list(listing))
    wanted += [extra for extra in _EXTRAS if extra in listing]
    inputs = [quantize, [listing[path].blob_id for path in wanted]]
    source = digest_of_bytes(repr([*inputs, CONVERTER_VERSION] if quantize else inputs).encode())
    with suppress(WherryError):
        current = store.get(name)
        if current.config.get("converted_from") == source and all(
            store.blobs.is_intact(layer.digest) for layer in current.manifest.blobs
        ):
            return
    for path in wanted:
        repository.check_access(listing[path])
    files: dict[str, str] = {}

    def fetched(paths: list[str]) -> Checkpoint:
        for path in paths:
            files[path] = files.get(path) or repository.fetch(listing[path], store.blobs, report)
        return Checkpoint({p: store.blobs.path(digest) for p, digest in files.items()}, str(name))

    if quantize:
        configs = fetched([path for path in wanted if path in CONFIG_FILES])
        quantize = _checked_quantization(configs, name, quantize)
        check_tokenizer(fetched([path for path in wanted if not path.endswith(".safetensors")]))
    else:
        _check_header(repository, listing[wanted[0]], str(name), report)
    downloads = fetched(wanted)
    if (projector := projector_among(wanted[1:])) and not _is_projector(downloads.path(projector)):
        report(Status(f"{WARNING}the model will see no pictures, since {projector} is damaged"))
        wanted = [path for path in wanted if path != projector]
    extras = {
        key: decode_text(store.blobs.read(files[key]), f"the {key} file of {name}")
        for key in _EXTRAS
        if key in files
    }
    request = CreateRequest(
        files={path: files[path] for path in wanted if path not in _EXTRAS},
        quantize=quantize,
        template=extras.get("template"),
        system=extras.get("system"),
        parameters=_parameters(extras.get("params", "{}"), name),
    )
    create(store, name, request, report, {"converted_from": source})
    store.tidy(finished_with=files.values())


def _is_projector(path: Path) -> bool:
    try:
        return is_projector(open_gguf(path))
    except ModelFileError:
        return False


def _check_header(repository: HubRepository, file: RepoFile, label: str, report: Report) -> None:
    """Refuses a family, a number format or a tokenizer that cannot run."""
    for size in HEADER_SIZES:
        try:
            start = patiently(partial(start_of, partial(repository.open, file.path), size), report)
        except (httpx.TransportError, TransientError):
            return  # The download copes with a poor line.
        metadata, is_whole = peek_header(start, label)
        if is_whole or "general.architecture" in metadata:
            family_named(metadata.text("general.architecture"), label)
        if is_whole and (vocabulary := Vocabulary(metadata)).model == "gpt2":
            pre_tokenizer(vocabulary)
        if is_whole or size >= file.size:
            return


def _checked_quantization(checkpoint: Checkpoint, name: ModelName, quantize: str) -> str | None:
    """The default is for floats: a checkpoint that is already quantized keeps its width."""
    check_config(checkpoint, None if has_no_tag(name) else RECIPES[quantize])
    return None if checkpoint.quantization().formats else quantize


def _parameters(text: str, name: ModelName) -> Json:
    try:
        return msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError as error:
        raise RequestError(
            f"the params file of {name} is damaged ({error}); tell its publisher"
        ) from None
