"""Finds a model by its path or its name, imports or pulls it if need be, and loads it."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from wherry.config import EngineConfig, StoreConfig
from wherry.errors import NotFoundError
from wherry.hosting.in_process import InProcessHost
from wherry.protocol.messages import Json
from wherry.runner.model_spec import ModelSpec
from wherry.service.service import Service
from wherry.store.create import CreateRequest, create
from wherry.store.local import known_digest, local_name, model_files
from wherry.store.names import ModelName
from wherry.store.progress import Report
from wherry.store.pull import pull
from wherry.store.store import Store
from wherry.store.stored import StoredModel
from wherry.system.files import as_path


class Opened(NamedTuple):
    spec: ModelSpec
    host: InProcessHost
    service: Service
    # The options that every request gets, under its own.
    options: Json

    @property
    def notes(self) -> list[str]:
        return [f"{self.spec.label}: {note}" for note in self.host.notes]


def open_model(model: str | os.PathLike[str], threads: int | None, report: Report) -> Opened:
    config, store = EngineConfig.from_env(), Store(StoreConfig.from_env())
    spec = find_spec(model, store, config, report)
    options: Json = {"num_thread": threads} if threads else {}
    host = InProcessHost(spec.read_ahead(), spec.options(options)[0])
    return Opened(spec, host, Service(store, host, config), options)


def find_spec(
    model: str | os.PathLike[str], store: Store, config: EngineConfig, report: Report
) -> ModelSpec:
    path = as_path(model) if isinstance(model, str) else Path(model)
    if path is None:
        return ModelSpec.of(_pulled(store, ModelName.parse(str(model)), report), config)
    return ModelSpec.of_files(files := model_files(path), str(path), config) or ModelSpec.of(
        _imported(store, path, files, config.cache_folder, report), config
    )


def _pulled(store: Store, name: ModelName, report: Report) -> StoredModel:
    try:
        return store.get(name)
    except NotFoundError:
        pull(store, name, report)
        return store.get(name)


def _imported(
    store: Store, path: Path, files: dict[str, Path], cache_folder: Path, report: Report
) -> StoredModel:
    digests = {name: known_digest(file, cache_folder) for name, file in files.items()}
    name = ModelName.parse(local_name(path, digests))
    try:
        return store.get(name)
    except NotFoundError:
        with store.transaction() as importing:
            for file in files.values():
                with importing.blobs.scratch() as copy:
                    importing.blobs.add_file(shutil.copyfile(file, copy))
            create(importing, name, CreateRequest(files=digests), report)
        store.tidy(finished_with=digests.values())
        return store.get(name)
