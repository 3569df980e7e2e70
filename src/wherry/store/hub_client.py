"""Reads listings and files from Hugging Face."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import httpx
import msgspec
from huggingface_hub import HfApi, RepoFile, get_token, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from wherry.config import StoreConfig
from wherry.errors import NotFoundError, RegistryError
from wherry.store.blobs import Blobs
from wherry.store.download import download
from wherry.store.progress import Report
from wherry.store.registry import check_response, http_client, read_document
from wherry.store.retries import TransientError, patiently, transient
from wherry.system.files import decode_text

_SIGN_IN = "check the name; for a private or gated model, accept its terms and set HF_TOKEN"
_TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json")


class HubRepository:
    def __init__(self, client: httpx.Client, name: str) -> None:
        self._client, self.name = client, name

    def listing(self) -> dict[str, RepoFile]:
        try:
            entries = list(HfApi().list_repo_tree(self.name, recursive=True))
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 403, 404):
                raise NotFoundError(f"{self.name} not found on Hugging Face; {_SIGN_IN}") from None
            status, wait = error.response.status_code, error.response.headers.get("Retry-After")
            raise transient(f"Hugging Face answered {status}; try again", status, wait) from None
        except Exception as error:  # Which HTTP library it raises from depends on its version.
            raise TransientError(
                f"Hugging Face cannot be reached ({error}); check the network"
            ) from None
        return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}

    def check_access(self, file: RepoFile) -> None:
        """A gated repository lists its files for all, with asterisks for their hashes."""
        if file.lfs and "*" in file.lfs.sha256:
            raise RegistryError(f"{self.name} is gated; accept its terms, and set HF_TOKEN")

    def fetch(self, file: RepoFile, blobs: Blobs, report: Report) -> str:
        """Returns the blob's digest."""
        open_file = partial(self.open, file.path)
        if file.lfs:
            digest = f"sha256:{file.lfs.sha256}"
            download(blobs, digest, file.size, open_file, report)
            return digest

        def read() -> bytes:
            with open_file({}) as response:
                return response.read()

        data = patiently(read, report)
        # Small files are kept in git, which names them by this hash.
        if hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest() != file.blob_id:
            raise TransientError(f"{file.path} of {self.name} arrived damaged; pull again")
        return blobs.add_bytes(data)

    @contextmanager
    def open(self, path: str, headers: dict[str, str]) -> Iterator[httpx.Response]:
        bearer = {"Authorization": f"Bearer {token}"} if (token := get_token()) else {}
        url = hf_hub_url(self.name, path)
        with self._client.stream("GET", url, headers=headers | bearer) as response:
            check_response(response, f"{path} of {self.name}", lambda: _SIGN_IN)
            yield response


class _Holder(msgspec.Struct):
    chat_template: str


def chat_template(config: StoreConfig, repository: str) -> tuple[str, str]:
    """A repository's template, and the revision that it is from."""
    with http_client(config, "Hugging Face") as client:
        for path in _TEMPLATE_FILES:
            with (
                suppress(NotFoundError, msgspec.DecodeError),
                HubRepository(client, repository).open(path, {}) as response,
            ):
                text = decode_text(read_document(response), path)
                if path.endswith(".json"):
                    text = msgspec.json.decode(text, type=_Holder).chat_template
                first = (*response.history, response)[0]
                return text, first.headers.get("X-Repo-Commit", "main")
    raise NotFoundError("none was found there")
