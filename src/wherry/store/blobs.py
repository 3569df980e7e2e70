"""Files named by their SHA-256."""

import errno
import hashlib
import os
import re
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wherry.errors import NoRoomError, NotFoundError, RequestError, WherryError
from wherry.files import is_abandoned, publish, scratch_file
from wherry.units import format_size

# A client uploads blobs first and names them in a model later.
_GRACE_SECONDS = 3600
_RESUMING_SECONDS = 7 * 24 * 3600


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def digest_of_bytes(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def file_name(digest: str) -> str:
    if not re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", digest):
        raise RequestError(f"{digest[:100]!r} is not a digest; write sha256: and 64 hex digits")
    return digest.lower().replace(":", "-")


class Blobs:
    """Written under `root`, and also read from the stores in `borrowed`."""

    def __init__(self, root: Path, borrowed: list[Path], setting: str = "WHERRY_MODELS") -> None:
        """`setting` is the one that chose `root`."""
        self._setting = setting
        self._root, self._folders = root, [store / "blobs" for store in (root, *borrowed)]
        # Ollama deletes whatever it does not know in blobs/, so our own files stay out of there.
        self.work_folder = root / ".wherry"
        self.partial_folder = self.work_folder / "partial"
        # An empty file here for each blob that we wrote and no manifest has named yet.
        self._unclaimed = self.work_folder / "unclaimed"

    def find(self, digest: str) -> Path | None:
        paths = (folder / file_name(digest) for folder in self._folders)
        return next(filter(os.path.isfile, paths), None)

    def path(self, digest: str) -> Path:
        if path := self.find(digest):
            return path
        raise NotFoundError(f"blob {digest} not found; upload it, or pull the model again")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A path to write to, on the same disk as the blobs."""
        with self.explaining_errors(), scratch_file(self.work_folder) as path:
            yield path

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = NoRoomError if error.errno in (errno.ENOSPC, errno.EDQUOT) else WherryError
            raise kind(
                f"the store at {self._root} cannot be written ({error.strerror or error}); "
                f"make room or allow writing there, or set {self._setting} to another folder"
            ) from None

    def require_room(self, size: int) -> None:
        """Before long work that would only end with a full disk."""
        with self.explaining_errors():
            self.work_folder.mkdir(parents=True, exist_ok=True)
            disk = shutil.disk_usage(self.work_folder)
            # Some network file systems report no sizes at all.
            if disk.total and size > disk.free:
                cause = f"{format_size(size)} are needed, and {format_size(disk.free)} are free"
                raise OSError(errno.ENOSPC, cause)

    def add_file(self, finished: Path, digest: str | None = None) -> str:
        """Move a file in. A `digest` that is given has been checked by the caller."""
        digest = digest or digest_of(finished)
        if not self._own(digest).exists():
            self._unclaimed.mkdir(parents=True, exist_ok=True)
            (self._unclaimed / file_name(digest)).touch()
            publish(finished, self._own(digest))
        finished.unlink(missing_ok=True)
        return digest

    def add_bytes(self, data: bytes) -> str:
        with self.scratch() as path:
            path.write_bytes(data)
            return self.add_file(path)

    def claim(self, digest: str) -> None:
        """A manifest names the blob. A borrowed one is taken over, so that it cannot vanish."""
        source = self.path(digest)
        if source != self._own(digest):
            with self.scratch() as path:
                try:
                    path.hardlink_to(source)
                except OSError:
                    shutil.copyfile(source, path)
                self._own(digest).parent.mkdir(exist_ok=True)
                path.replace(self._own(digest))
        (self._unclaimed / file_name(digest)).unlink(missing_ok=True)

    def remove(self, digest: str) -> None:
        self._own(digest).unlink(missing_ok=True)
        (self._unclaimed / file_name(digest)).unlink(missing_ok=True)

    def keep_only(self, digests: Collection[str]) -> None:
        """For a folder of copies, which no manifest names."""
        for path in self._folders[0].glob("sha256-*"):
            if (digest := path.name.replace("-", ":")) not in digests:
                self.remove(digest)
        self.tidy(digests)

    def tidy(self, used: Collection[str], finished_with: Collection[str] = ()) -> None:
        """Remove what wherry itself wrote and left behind, and nothing else."""
        for marker in self._unclaimed.glob("sha256-*"):
            digest = marker.name.replace("-", ":")
            if digest in used:
                marker.unlink(missing_ok=True)
            elif digest in finished_with or time.time() - marker.stat().st_mtime > _GRACE_SECONDS:
                self.remove(digest)
        for path in filter(is_abandoned, self.work_folder.glob(".wherry-*-*")):
            path.unlink(missing_ok=True)
        for path in self.partial_folder.glob("sha256-*"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _RESUMING_SECONDS:
                    path.unlink()

    def _own(self, digest: str) -> Path:
        return self._folders[0] / file_name(digest)
