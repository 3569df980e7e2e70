"""The models on this machine, in Ollama's layout."""

import glob
import logging
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from wherry import settings
from wherry.errors import NotFoundError, RequestError, WherryError
from wherry.files import write_atomically
from wherry.store.blobs import Blobs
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
        # Held from the check that a blob is there, or unused, to the act that relies on it.
        self._lock = threading.Lock()

    @classmethod
    def from_settings(cls) -> "Store":
        if chosen := settings.models_folder():
            return cls(chosen)
        ollamas = [Path.home() / ".ollama" / "models", _SERVICE_STORE]
        return cls(settings.home_folder() / "models", ollamas)

    def get(self, name: ModelName) -> StoredModel:
        for root in self.roots:
            if model := self._read(_manifest_path(root, name)):
                return model
        raise NotFoundError(f"model '{name}' not found; pull or create it first")

    def all(self) -> list[StoredModel]:
        """The newest first."""
        models: dict[str, StoredModel] = {}
        for root in self.roots:
            for model in self._models_under(root):
                try:
                    _ = model.manifest, model.config
                    models.setdefault(model.name.key, model)
                except WherryError as error:
                    _log.warning("%s is not listed: %s", model.name, error)
        return sorted(models.values(), key=lambda model: model.modified, reverse=True)

    def save(self, name: ModelName, manifest_bytes: bytes) -> None:
        """The manifest is written last, so a model is either whole or absent."""
        with self._lock, self.blobs.explaining_errors():
            for layer in Manifest.decode(manifest_bytes, name).blobs:
                self.blobs.claim(layer.digest)
            path = _manifest_path(self.root, name)
            replaced = self._read(path)
            write_atomically(path, manifest_bytes, self.blobs.work_folder)
            if replaced:
                self._remove_blobs_of(replaced)

    def delete(self, name: ModelName) -> None:
        with self._lock, self.blobs.explaining_errors():
            model, path = self.get(name), _manifest_path(self.root, name)
            if not path.is_file():
                raise RequestError(
                    f"{model.name} is in Ollama's store, which wherry only reads; remove it with "
                    "Ollama, or set OLLAMA_MODELS to that store"
                )
            path.unlink()
            with suppress(OSError):  # It stops at the first folder that holds other models.
                for folder in path.parents[:3]:
                    folder.rmdir()
            self._remove_blobs_of(model)

    def tidy(self, finished_with: Collection[str] = ()) -> None:
        with self._lock, self.blobs.explaining_errors():
            if (used := self._used_digests()) is not None:
                self.blobs.tidy(used, finished_with)

    def _remove_blobs_of(self, model: StoredModel) -> None:
        with suppress(WherryError):  # A damaged manifest names no blobs.
            if (used := self._used_digests()) is not None:
                for digest in {layer.digest for layer in model.manifest.blobs} - used:
                    self.blobs.remove(digest)

    def _used_digests(self) -> set[str] | None:
        """None if a manifest cannot be read, since it might name any blob."""
        try:
            models = self._models_under(self.root)
            return {layer.digest for model in models for layer in model.manifest.blobs}
        except WherryError as error:
            _log.warning("no blobs are removed while %s", error)
            return None

    def _models_under(self, root: Path) -> Iterator[StoredModel]:
        # Unlike Path.glob, it passes over a folder that a delete removes meanwhile.
        names = glob.iglob("manifests/*/*/*/*", root_dir=root)  # noqa: PTH207
        return filter(None, (self._read(root / name) for name in names))

    def _read(self, path: Path) -> StoredModel | None:
        try:
            modified = datetime.fromtimestamp(path.stat().st_mtime).astimezone()
            return StoredModel(ModelName(*path.parts[-4:]), path.read_bytes(), modified, self.blobs)
        except OSError:
            return None


def _manifest_path(root: Path, name: ModelName) -> Path:
    """Names ignore case, and each part keeps the spelling that it was first stored with."""
    path = root / "manifests"
    for part in name:
        try:
            spellings = [
                entry.name for entry in path.iterdir() if entry.name.lower() == part.lower()
            ]
        except OSError:
            spellings = []
        path /= part if part in spellings or not spellings else spellings[0]
    return path
