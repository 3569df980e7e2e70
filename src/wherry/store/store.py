"""The models on this machine, in Ollama's layout."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from datetime import datetime
from itertools import chain
from pathlib import Path

from wherry.config import StoreConfig
from wherry.errors import NotFoundError, RequestError, WherryError, out_of_files
from wherry.store.blobs import ABSENT, Blobs, digest_of_bytes, unreadable
from wherry.store.entries import entries_of, entries_under, is_new, name_of, new_entry, old_entry
from wherry.store.manifest import Child, Manifest, children_of
from wherry.store.names import ModelName
from wherry.store.stored import StoredModel
from wherry.system.files import once_not_in_use, publish

_log = logging.getLogger(__name__)
_NO_FILE = (*ABSENT, IsADirectoryError)


class Store:
    """A store writes under its root.

    Models in borrowed stores are listed and run, never changed.
    """

    def __init__(self, config: StoreConfig) -> None:
        self.config, self.root = config, config.root
        self.roots = [config.root, *config.borrowed]
        self.blobs = Blobs(self.root, self.roots[1:])
        self._lock = self.blobs.workspace.lock

    @contextmanager
    def transaction(self) -> Iterator["Store"]:
        """The store for one job. Other jobs and processes remove no blob that this one uses."""
        view = copy(self)
        with self.blobs.holding() as view.blobs:
            yield view

    def get(self, name: ModelName) -> StoredModel:
        for path, data in self._entries(name):
            if model := self._read(path, data):
                return model
        raise NotFoundError(f"model '{name}' not found; pull or create it first")

    def hold(self, name: ModelName) -> StoredModel:
        """The model, which in a transaction stays whole even if it is now replaced or removed."""
        with self.blobs.explaining_errors(), self._lock:
            model = self.get(name)
            for layer in model.manifest.blobs:
                self.blobs.find(layer.digest)
        return model

    def all(self) -> list[StoredModel]:
        """Every model, the newest first."""
        models: dict[str, StoredModel] = {}
        for root in self.roots:
            found = self._documents_under(root, _leave_out)
            for path, data in sorted(found, key=lambda each: _precedence(each[0])):
                try:
                    key = ModelName.parse("{}/{}/{}:{}".format(*name_of(path))).key
                    if key not in models and (model := self._read(path, data)):
                        _, models[key] = model.config, model
                except WherryError as error:
                    _leave_out(error)
        return sorted(models.values(), key=lambda model: model.modified, reverse=True)

    def save(self, name: ModelName, manifest_bytes: bytes, listed_in: bytes | None = None) -> None:
        """The manifest is written last, so a model is either whole or absent.

        `listed_in` is a list whose other manifests Ollama should still find under the name.
        """
        digests = {layer.digest for layer in Manifest.decode(manifest_bytes, name).blobs}
        with self.transaction() as store, store.blobs.scratch() as scratch:
            if listed_in:
                digests.update(filter(store.blobs.find, store._kept_alive(listed_in, name)))
            for digest in digests:
                store.blobs.adopt(digest)
            with self._lock:
                replaced = self._digests_of(name)
                written = {old_entry(self.root, name): manifest_bytes}
                written |= {new_entry(self.root, name): listed_in} if listed_in else {}
                for path, data in written.items():
                    scratch.write_bytes(data)
                    publish(scratch, path)
                _remove(set(entries_of(self.root, name)).difference(written))
                for digest in digests:
                    store.blobs.claim(digest)
                if replaced:
                    store.blobs.release(replaced, self._used_digests())

    def copy(self, source: ModelName, destination: ModelName) -> None:
        with self.transaction() as store:
            model = store.hold(source)
            store.save(destination, model.manifest_bytes, model.listed_in)

    def delete(self, name: ModelName) -> None:
        with self.blobs.explaining_errors():
            if not any(map(os.path.lexists, entries_of(self.root, name))):
                raise RequestError(
                    f"{self.get(name).name} is in Ollama's store, which wherry only "
                    "reads; remove it with Ollama, or set OLLAMA_MODELS to that store"
                )
            with self._lock:
                digests = self._digests_of(name)
                _remove(list(entries_of(self.root, name)))
                self.blobs.release(digests, self._used_digests())

    def tidy(self, finished_with: Collection[str] = ()) -> None:
        if not self.blobs.workspace.folder.exists():
            return
        with self.blobs.explaining_errors(), self._lock:
            self.blobs.tidy(self._used_digests(), finished_with)
            # Version 1 of the store left saved conversations readable by all.
            for path, data in self._documents_under(self.root, lambda _: None):
                with suppress(WherryError):
                    model = self._read(path, data)
                    for digest in model.saved_conversation if model else ():
                        self.blobs.make_private(digest)

    def _entries(self, name: ModelName) -> Iterator[tuple[Path, bytes]]:
        for root in self.roots:
            try:
                for path in entries_of(root, name):
                    with suppress(*_NO_FILE):
                        yield path, path.read_bytes()
            except OSError as error:
                if not self._means_absent(error, root):
                    raise unreadable(error) from None

    def _read(self, path: Path, data: bytes) -> StoredModel | None:
        """An entry's model, or None for a list of which no manifest is here."""
        name = name_of(path)
        try:
            modified = datetime.fromtimestamp(path.lstat().st_mtime).astimezone()
        except OSError as error:
            raise unreadable(error) from None
        is_ollamas = is_new(path) or path.parents[4] != self.root
        if (children := children_of(data, name)) is None:
            return StoredModel(name, data, modified, self.blobs, is_ollamas)
        models = [
            StoredModel(name, manifest, modified, self.blobs, is_ollamas, data, child.runner)
            for child in children
            if (manifest := self._manifest_of(child))
        ]
        # An inline manifest is there even if its layers were never pulled.
        return next(chain((model for model in models if model.is_whole), models), None)

    def _manifest_of(self, child: Child) -> bytes | None:
        is_here = not child.inline and self.blobs.find(child.digest)
        return self.blobs.read(child.digest) if is_here else child.inline

    def _kept_alive(self, data: bytes, label: object) -> set[str]:
        """The blobs that an entry with these bytes needs. In the new tree it is one itself."""
        children = children_of(data, label)
        manifests = [data] if children is None else filter(None, map(self._manifest_of, children))
        layers = (layer for each in manifests for layer in Manifest.decode(each, label).blobs)
        own = filter(self.blobs.find, [digest_of_bytes(data), *(c.digest for c in children or ())])
        return {*own, *(layer.digest for layer in layers)}

    def _digests_of(self, name: ModelName) -> set[str]:
        """An absent or damaged entry names no blobs."""
        digests: set[str] = set()
        for path in entries_of(self.root, name):
            with suppress(OSError, WherryError):
                digests |= self._kept_alive(path.read_bytes(), name)
        return digests

    def _used_digests(self) -> set[str] | None:
        """The blobs in use, or None if a manifest or folder that might name any is unreadable."""
        errors: list[WherryError] = []
        used: set[str] = set()
        try:
            for path, data in self._documents_under(self.root, errors.append):
                used |= self._kept_alive(data, name_of(path))
        except WherryError as error:
            errors.append(error)
        if errors:
            _log.warning("no blobs are removed while %s", errors[0])
        return None if errors else used

    def _documents_under(
        self, root: Path, on_error: Callable[[WherryError], None]
    ) -> Iterator[tuple[Path, bytes]]:
        def report(path: Path, error: OSError) -> None:
            # A link that leads nowhere may lead to a disk that is not mounted. Those of the new
            # tree lead to a blob, which an older Ollama prunes.
            is_dangling = isinstance(error, FileNotFoundError) and path.is_symlink()
            is_pruned = is_dangling and is_new(path) and path.readlink().name.startswith("sha256-")
            if (is_dangling and not is_pruned) or not self._means_absent(error, root):
                on_error(unreadable(error))

        for path in entries_under(root, report):
            try:
                yield path, path.read_bytes()
            except OSError as error:
                report(path, error)

    def _means_absent(self, error: OSError, root: Path) -> bool:
        """Most users may not look into the store of Ollama's service."""
        is_closed = isinstance(error, PermissionError) and root != self.root
        return is_closed or isinstance(error, _NO_FILE)


def _precedence(entry: Path) -> tuple[bool, bool]:
    """An entry's rank, as `entries_of` has it for the usual spelling of a name."""
    return not is_new(entry), entry.parts[-4] != name_of(entry).host


def _remove(entries: Iterable[Path]) -> None:
    for path in filter(os.path.lexists, entries):
        once_not_in_use(path.unlink)
        with suppress(OSError):  # It stops at the first folder that holds other models.
            for folder in path.parents[:3]:
                folder.rmdir()


def _leave_out(error: WherryError) -> None:
    """One bad entry spoils no list. But without file descriptors, every entry would be bad."""
    if busy := out_of_files(error):
        raise busy
    _log.warning("a model is not listed: %s", error)
