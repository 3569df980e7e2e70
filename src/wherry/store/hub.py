"""Pulls from a Hugging Face repository of GGUF files or of safetensors."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import httpx
import msgspec
from huggingface_hub import HfApi, RepoFile, get_token, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from wherry.errors import NotFoundError, RequestError, WherryError
from wherry.files import decode_text
from wherry.messages import Json
from wherry.store.blobs import digest_of_bytes
from wherry.store.checkpoint import CONFIG_FILES, Checkpoint, checkpoint_files
from wherry.store.convert import check_config
from wherry.store.create import Blueprint, create
from wherry.store.download import download
from wherry.store.names import ModelName
from wherry.store.progress import Report
from wherry.store.registry import check_response, http_client
from wherry.store.retries import TransientError, patiently, transient
from wherry.store.store import Store
from wherry.weights.recipes import RECIPES, recipe_named

_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q5_K_M", "Q4_0", "Q6_K", "Q8_0", "F16", "BF16")
_PART = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
# Publishers put these beside GGUF files for Ollama to use.
_EXTRAS = ("template", "system", "params")
_SIGN_IN = "check the name; for a private or gated model, accept its terms and set HF_TOKEN"


def pull_from_hub(store: Store, name: ModelName, report: Report) -> None:
    repository = f"{name.namespace}/{name.model}"
    listing = patiently(partial(_listing, repository), report)
    with store.transaction() as store:
        _pull(store, name, repository, listing, report)


def _pull(
    store: Store, name: ModelName, repository: str, listing: dict[str, RepoFile], report: Report
) -> None:
    wanted, quantize = _choose(name, list(listing))
    wanted += [extra for extra in _EXTRAS if extra in listing]
    source = digest_of_bytes(repr([quantize, [listing[path].blob_id for path in wanted]]).encode())
    with suppress(WherryError):
        current = store.get(name)
        if current.config.get("converted_from") == source and all(
            store.blobs.is_intact(layer.digest) for layer in current.manifest.blobs
        ):
            return
    files: dict[str, str] = {}
    with http_client(name.host) as client:
        for path in filter(wanted.__contains__, CONFIG_FILES):
            files[path] = _fetch(store, client, repository, listing[path], report)
        if quantize:
            configs = {path: store.blobs.path(digest) for path, digest in files.items()}
            quantize = _checked_quantization(Checkpoint(configs, str(name)), name, quantize)
        for path in wanted:
            if path not in files:
                files[path] = _fetch(store, client, repository, listing[path], report)
    extras = {
        key: decode_text(store.blobs.read(files[key]), f"the {key} file of {name}")
        for key in _EXTRAS
        if key in files
    }
    blueprint = Blueprint(
        files={path: digest for path, digest in files.items() if path not in _EXTRAS},
        quantize=quantize,
        template=extras.get("template"),
        system=extras.get("system"),
        parameters=_parameters(extras.get("params", "{}"), name),
    )
    create(store, name, blueprint, report, {"converted_from": source})
    store.tidy(finished_with=files.values())


def _listing(repository: str) -> dict[str, RepoFile]:
    try:
        entries = list(HfApi().list_repo_tree(repository, recursive=True))
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403, 404):
            raise NotFoundError(f"{repository} not found on Hugging Face; {_SIGN_IN}") from None
        status, wait = error.response.status_code, error.response.headers.get("Retry-After")
        raise transient(f"Hugging Face answered {status}; try again", status, wait) from None
    except Exception as error:  # Which HTTP library it raises from depends on its version.
        raise TransientError(
            f"Hugging Face cannot be reached ({error}); check the network"
        ) from None
    return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}


def _choose(name: ModelName, paths: list[str]) -> tuple[list[str], str | None]:
    """The files to fetch for the name's tag, and the quantization to convert them to."""
    ggufs: dict[str, list[str]] = defaultdict(list)
    for path in sorted(paths):
        if _PART.search(path) and "mmproj" not in path.lower():
            ggufs[_PART.sub("", path)].append(path)
    is_default = _is_default(name)
    for tag in _PREFERRED if is_default else [_PART.sub("", name.tag)]:
        ending = re.compile(rf"(^|[-_./]){re.escape(tag)}$", re.IGNORECASE)
        if stems := list(filter(ending.search, ggufs)):
            return ggufs[min(stems, key=len)], None
    if (checkpoint := checkpoint_files(paths)) and (
        is_default or not ggufs or name.tag.upper() in RECIPES
    ):
        return checkpoint, recipe_named("Q8_0" if is_default else name.tag).name
    if is_default and len(ggufs) == 1:
        return next(iter(ggufs.values())), None
    if not ggufs:
        raise RequestError(f"{name} holds neither GGUF nor safetensors weights; choose another")
    tags = ", ".join(re.split(r"[-./]", stem)[-1] for stem in ggufs)
    raise NotFoundError(f"{name} not found; end the name with a colon and one of {tags}")


def _is_default(name: ModelName) -> bool:
    return name.tag.lower() == "latest"


def _checked_quantization(checkpoint: Checkpoint, name: ModelName, quantize: str) -> str | None:
    """The default is for floats: a checkpoint that is already quantized keeps its width."""
    check_config(checkpoint, None if _is_default(name) else RECIPES[quantize])
    return None if checkpoint.quantization().formats else quantize


def _fetch(
    store: Store, client: httpx.Client, repository: str, file: RepoFile, report: Report
) -> str:
    open_file = partial(_open, client, repository, file.path)
    if file.lfs:
        digest = f"sha256:{file.lfs.sha256}"
        download(store.blobs, digest, file.size, open_file, report)
        return digest

    def read() -> bytes:
        with open_file({}) as response:
            return response.read()

    data = patiently(read, report)
    # Small files are kept in git, which names them by this hash.
    if hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest() != file.blob_id:
        raise TransientError(f"{file.path} of {repository} arrived damaged; pull again")
    return store.blobs.add_bytes(data)


@contextmanager
def _open(
    client: httpx.Client, repository: str, path: str, headers: dict[str, str]
) -> Iterator[httpx.Response]:
    bearer = {"Authorization": f"Bearer {token}"} if (token := get_token()) else {}
    with client.stream("GET", hf_hub_url(repository, path), headers=headers | bearer) as response:
        check_response(response, f"{path} of {repository}", lambda: _SIGN_IN)
        yield response


def _parameters(text: str, name: ModelName) -> Json:
    try:
        return msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError as error:
        raise RequestError(
            f"the params file of {name} is damaged ({error}); tell its publisher"
        ) from None
