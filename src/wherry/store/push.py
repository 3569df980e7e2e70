"""Sends a stored model to its registry."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import httpx

from wherry.errors import NotFoundError, RegistryError, RequestError
from wherry.store.manifest import MEDIA_TYPE, Layer
from wherry.store.names import ModelName
from wherry.store.progress import Report, Status
from wherry.store.registry import Repository, http_client
from wherry.store.retries import patiently
from wherry.store.store import Store

PART_BYTES = 256 << 20
_PIECE_BYTES = 4 << 20


def push(store: Store, name: ModelName, report: Report, *, insecure: bool = False) -> None:
    if name.is_on_hub:
        raise RequestError("Hugging Face takes no pushes; upload the GGUF file with its own tools")
    report(Status("retrieving manifest"))
    model = store.get(name)
    with http_client(store.config, name.host) as client:
        repository = Repository(store.config, client, model.name, insecure)
        for layer in model.manifest.blobs:
            _Upload(repository, layer, store.blobs.path(layer.digest), report).run()
        report(Status("pushing manifest"))
        data = model.manifest_bytes
        headers = {"Content-Type": MEDIA_TYPE, "Content-Length": str(len(data))}
        path = f"manifests/{model.name.tag}"
        patiently(partial(_put, repository, path, headers, lambda: [data]), report)


def _put(
    repository: Repository,
    path: str | httpx.URL,
    headers: dict[str, str] | None = None,
    body: Callable[[], Iterable[bytes]] | None = None,
) -> None:
    with repository.open("PUT", path, headers, body):
        pass


class _Upload:
    def __init__(self, repository: Repository, layer: Layer, path: Path, report: Report) -> None:
        self._repository, self._layer, self._path, self._report = repository, layer, path, report
        self._part_md5 = b""

    def run(self) -> None:
        layer, report = self._layer, self._report
        if not patiently(self._is_there, report) and (location := patiently(self._begin, report)):
            sums = []
            for start in range(0, layer.size, PART_BYTES):
                send = partial(self._send, location, start, min(start + PART_BYTES, layer.size))
                location = patiently(send, report, on_any_fault=True)
                sums.append(self._part_md5)
            etag = f"{hashlib.md5(b''.join(sums), usedforsecurity=False).hexdigest()}-{len(sums)}"
            location = location.copy_merge_params({"digest": layer.digest, "etag": etag})
            patiently(partial(_put, self._repository, location), report)
        self._progress(layer.size)

    def _is_there(self) -> bool:
        try:
            with self._repository.open("HEAD", f"blobs/{self._layer.digest}"):
                return True
        except NotFoundError:
            return False

    def _begin(self) -> httpx.URL | None:
        """The URL for the parts, or None if the registry took the blob from the parent model."""
        url = httpx.URL("blobs/uploads/")
        if self._layer.parent and "/sha256" not in self._layer.parent:
            parent = ModelName.parse(self._layer.parent)
            source = f"{parent.namespace}/{parent.model}"
            url = url.copy_with(params={"mount": self._layer.digest, "from": source})
        with self._repository.open("POST", url) as response:
            return None if response.status_code == 201 else _next_location(response)

    def _send(self, location: httpx.URL, start: int, end: int) -> httpx.URL:
        body = partial(self._pieces, start, end)
        plain = {"Content-Type": "application/octet-stream", "Content-Length": str(end - start)}
        headers = plain | {"Content-Range": f"{start}-{end - 1}", "X-Redirect-Uploads": "1"}
        with self._repository.open("PATCH", location, headers, body) as response:
            following = _next_location(response)
        if response.status_code == 307:
            _put(self._repository, response.url.join(response.headers["Location"]), plain, body)
        return following

    def _pieces(self, start: int, end: int) -> Iterator[bytes]:
        md5 = hashlib.md5(usedforsecurity=False)
        with self._path.open("rb") as file:
            file.seek(start)
            for at in range(start, end, _PIECE_BYTES):
                self._progress(at)
                md5.update(piece := file.read(min(_PIECE_BYTES, end - at)))
                self._part_md5 = md5.digest()
                yield piece

    def _progress(self, completed: int) -> None:
        layer = self._layer
        self._report(Status(f"pushing {layer.digest[7:19]}", layer.digest, layer.size, completed))


def _next_location(response: httpx.Response) -> httpx.URL:
    location = response.headers.get("Docker-Upload-Location") or response.headers.get("Location")
    if not location:
        raise RegistryError(f"{response.url.host} did not say where to upload; is it a registry?")
    return response.url.join(location)
