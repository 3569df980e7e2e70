"""The blobs on a node: those of its own store, and copies of what that lacks."""

import hashlib
from contextlib import ExitStack, suppress
from pathlib import Path

from wherry.config import StoreConfig
from wherry.errors import WherryError
from wherry.store.blobs import Blobs


class BlobCache:
    def __init__(self, folder: Path, store: StoreConfig) -> None:
        # A model may be a saved conversation.
        with suppress(OSError):  # The first copy reports it.
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o700)
        self.blobs = Blobs(folder, [store.root, *store.borrowed], setting="WHERRY_CACHE")
        self._arriving: dict[str, _Arrival] = {}

    def receive(self, digest: str, offset: int, piece: bytes) -> None:
        """A blob's pieces come in order, and an empty one ends it."""
        if not offset:
            self._abandon(digest)
            self._arriving[digest] = _Arrival(self.blobs)
        try:
            with self.blobs.explaining_errors():
                if piece:
                    self._arriving[digest].add(piece)
                    return
                self.blobs.add_file(self._arriving[digest].finish(digest), digest)
        except WherryError:
            self._abandon(digest)
            raise
        self._abandon(digest)

    def _abandon(self, digest: str) -> None:
        if arrival := self._arriving.pop(digest, None):
            arrival.scratch.close()


class _Arrival:
    def __init__(self, blobs: Blobs) -> None:
        self.scratch, self._hash = ExitStack(), hashlib.sha256()
        self._path = self.scratch.enter_context(blobs.scratch())

    def add(self, piece: bytes) -> None:
        self._hash.update(piece)
        with self._path.open("ab") as file:
            file.write(piece)

    def finish(self, digest: str) -> Path:
        if digest != f"sha256:{self._hash.hexdigest()}":
            raise WherryError(f"blob {digest} arrived damaged; pull or create the model again")
        self._path.touch()
        return self._path
