"""The models on this machine, in Ollama's layout."""

import logging
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from datetime import datetime
from pathlib import Path

from wherry import settings
from wherry.errors import NotFoundError, RequestError, WherryError, out_of_files
from wherry.files import publish
from wherry.store.blobs import ABSENT, Blobs, unreadable
from wherry.store.manifest import Manifest
from wherry.store.names import ModelName
from wherry.store.stored import StoredModel

_log = logging.getLogger(__name__)
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")


class Store:
    """Writes under `root`. Models in the `borrowed` stores are listed and run, never changed."""

    def __init__(self, root: Path, borrowed: list[Path] | None = None) -> None:
        self.root = root
        self.roots = [root, *(borrowed or [])]
        self.blobs = Blobs(root, self.roots[1:])
        self._lock = self.blobs.workspace.lock

    @classmethod
    def from_settings(cls) -> "Store":
        if chosen := settings.models_folder():
            return cls(chosen)
        ollamas = [Path.home() / ".ollama" / "models", _SERVICE_STORE]
        return cls(settings.home_folder() / "models", ollamas)

    @contextmanager
    def transaction(self) -> Iterator["Store"]:
        """The store for one job. Other jobs and processes remove no blob that this one uses."""
        view = copy(self)
        with self.blobs.holding() as view.blobs:
            yield view

    def get(self, name: ModelName) -> StoredModel:
        for root in self.roots:
            try:
                return self._read(_manifest_path(root, name))
            except OSError as error:
                if not self._means_absent(error, root):
                    raise unreadable(error) from None
        raise NotFoundError(f"model '{name}' not found; pull or create it first")

    def hold(self, name: ModelName) -> StoredModel:
        """The model, which in a transaction stays whole even if it is now replaced or removed."""
        with self.blobs.explaining_errors(), self._lock:
            model = self.get(name)
            for layer in model.manifest.blobs:
                self.blobs.find(layer.digest)
        return model

    def all(self) -> list[StoredModel]:
        """The newest first."""
        models: dict[str, StoredModel] = {}
        for root in self.roots:
            for model in self._models_under(root, _leave_out):
                try:
                    _ = ModelName.parse("{}/{}/{}:{}".format(*model.name)), model.config
                    models.setdefault(model.name.key, model)
                except WherryError as error:
                    _leave_out(error)
        return sorted(models.values(), key=lambda model: model.modified, reverse=True)

    def save(self, name: ModelName, manifest_bytes: bytes) -> None:
        """The manifest is written last, so a model is either whole or absent."""
        digests = [layer.digest for layer in Manifest.decode(manifest_bytes, name).blobs]
        with self.transaction() as store, store.blobs.scratch() as scratch:
            for digest in digests:
                store.blobs.adopt(digest)
            scratch.write_bytes(manifest_bytes)
            with self._lock:
                path = _manifest_path(self.root, name)
                replaced = _digests_in(path)
                publish(scratch, path)
                for digest in digests:
                    store.blobs.claim(digest)
                if replaced:
                    store.blobs.release(replaced, self._used_digests())

    def copy(self, source: ModelName, destination: ModelName) -> None:
        with self.transaction() as store:
            store.save(destination, store.hold(source).manifest_bytes)

    def delete(self, name: ModelName) -> None:
        with self.blobs.explaining_errors():
            if not os.path.lexists(_manifest_path(self.root, name)):
                raise RequestError(
                    f"{self.get(name).name} is in Ollama's store, which wherry only reads; remove "
                    "it with Ollama, or set OLLAMA_MODELS to that store"
                )
            with self._lock:
                path = _manifest_path(self.root, name)
                digests = _digests_in(path)
                path.unlink(missing_ok=True)
                with suppress(OSError):  # It stops at the first folder that holds other models.
                    for folder in path.parents[:3]:
                        folder.rmdir()
                self.blobs.release(digests, self._used_digests())

    def tidy(self, finished_with: Collection[str] = ()) -> None:
        if not self.blobs.workspace.folder.exists():
            return
        with self.blobs.explaining_errors(), self._lock:
            self.blobs.tidy(self._used_digests(), finished_with)
            # Version 1 of the store left saved conversations readable by all.
            for model in self._models_under(self.root, lambda _: None):
                with suppress(WherryError):
                    for digest in model.saved_conversation:
                        self.blobs.make_private(digest)

    def _used_digests(self) -> set[str] | None:
        """None if a manifest or a folder cannot be read, since it might name any blob."""
        errors: list[WherryError] = []
        try:
            models = self._models_under(self.root, errors.append)
            used = {layer.digest for model in models for layer in model.manifest.blobs}
        except WherryError as error:
            errors.append(error)
        if errors:
            _log.warning("no blobs are removed while %s", errors[0])
        return None if errors else used

    def _models_under(
        self, root: Path, on_error: Callable[[WherryError], None]
    ) -> Iterator[StoredModel]:
        waiting = [root / "manifests"]
        while waiting:
            path = waiting.pop()
            try:
                if len(path.parts) - len(root.parts) > len(ModelName._fields):
                    yield self._read(path)
                else:
                    with os.scandir(path) as entries:
                        waiting += (path / e.name for e in entries if not e.name.startswith("."))
            except OSError as error:
                # A link that leads nowhere may lead to a disk that is not mounted.
                is_dangling = isinstance(error, FileNotFoundError) and path.is_symlink()
                if is_dangling or not self._means_absent(error, root):
                    on_error(unreadable(error))

    def _means_absent(self, error: OSError, root: Path) -> bool:
        """Most users may not look into the store of Ollama's service."""
        is_closed = isinstance(error, PermissionError) and root != self.root
        return is_closed or isinstance(error, (*ABSENT, IsADirectoryError))

    def _read(self, path: Path) -> StoredModel:
        modified = datetime.fromtimestamp(path.stat().st_mtime).astimezone()
        return StoredModel(ModelName(*path.parts[-4:]), path.read_bytes(), modified, self.blobs)


def _leave_out(error: WherryError) -> None:
    """One bad entry spoils no list. But without file descriptors, every entry would be bad."""
    if busy := out_of_files(error):
        raise busy
    _log.warning("a model is not listed: %s", error)


def _digests_in(manifest: Path) -> list[str]:
    """An absent or damaged manifest names no blobs."""
    try:
        return [layer.digest for layer in Manifest.decode(manifest.read_bytes(), manifest).blobs]
    except (OSError, WherryError):
        return []


def _manifest_path(root: Path, name: ModelName) -> Path:
    """Names ignore case, and each part keeps the spelling that it was first stored with."""
    path = root / "manifests"
    for part in name:
        try:
            spellings = [
                entry.name for entry in path.iterdir() if entry.name.lower() == part.lower()
            ]
        except (*ABSENT, PermissionError):
            spellings = []
        path /= part if part in spellings or not spellings else spellings[0]
    return path
