"""The files that hold a store's names. Ollama has two trees of them, and its newer one wins."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from wherry.store.blobs import ABSENT
from wherry.store.names import PUBLIC_HOSTS, ModelName
from wherry.system.platforms import PLATFORM

# Every version of Ollama reads the old tree, so wherry writes that one.
OLD_TREE, NEW_TREE = "manifests", "manifests-v2"


def new_entry(root: Path, name: ModelName) -> Path:
    spelt = name._replace(host=PUBLIC_HOSTS[1]) if name.is_public else _escaped(name)
    return _as_spelt(root / NEW_TREE, spelt)


def old_entry(root: Path, name: ModelName) -> Path:
    return _as_spelt(root / OLD_TREE, name if PLATFORM.takes_any_name else _escaped(name))


def entries_of(root: Path, name: ModelName) -> Iterator[Path]:
    """All entries that may hold the name. The first that exists counts."""
    yield new_entry(root, name)
    yield old_entry(root, name)
    if ":" in name.host and PLATFORM.takes_any_name:
        # The store may have been written on Windows.
        yield old_entry(root, _escaped(name))
    for host in PUBLIC_HOSTS:
        if name.is_public and host != name.host.lower():
            yield old_entry(root, name._replace(host=host))


def entries_under(root: Path, on_error: Callable[[Path, OSError], None]) -> Iterator[Path]:
    """Every entry, those that another hides too."""
    waiting = [root / OLD_TREE, root / NEW_TREE]
    while waiting:
        path = waiting.pop()
        if len(path.parts) - len(root.parts) > len(ModelName._fields):
            yield path
            continue
        try:
            with os.scandir(path) as entries:
                waiting += (path / e.name for e in entries if not e.name.startswith("."))
        except OSError as error:
            on_error(path, error)


def name_of(entry: Path) -> ModelName:
    name = ModelName(*entry.parts[-4:])
    host = name.host.replace("%3A", ":").replace("%3a", ":")
    return name._replace(host=PUBLIC_HOSTS[0] if name.is_public else host)


def is_new(entry: Path) -> bool:
    return entry.parts[-5:-4] == (NEW_TREE,)


def _escaped(name: ModelName) -> ModelName:
    return name._replace(host=name.host.replace(":", "%3A"))


def _as_spelt(tree: Path, name: ModelName) -> Path:
    """Names ignore case, and each part keeps the spelling that it was first stored with."""
    # Every request comes here, and pathlib would take most of the time.
    path = str(tree)
    for done, part in enumerate(name):
        try:
            listed = os.listdir(path)  # noqa: PTH208
        except ABSENT:
            return Path(path, *name[done:])
        except PermissionError:
            listed = []
        others = (entry for entry in listed if entry.lower() == part.lower())
        path += os.sep + (part if part in listed else next(others, part))
    return Path(path)
