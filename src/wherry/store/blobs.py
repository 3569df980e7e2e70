"""Files named by their SHA-256."""

import errno
import hashlib
import os
import re
import shutil
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from pathlib import Path

from wherry.errors import NoRoomError, NotFoundError, RequestError, WherryError
from wherry.store.workspace import Workspace
from wherry.system.files import once_not_in_use, publish, remove_unless_in_use
from wherry.system.platforms import PLATFORM
from wherry.units import format_size

# A client uploads blobs first and names them in a model later.
_GRACE_SECONDS = 3600
_RESUMING_SECONDS = 7 * 24 * 3600
# A marker's time, long before any grace, and one that every file system can hold.
_OVERDUE = 10**9
ABSENT = (FileNotFoundError, NotADirectoryError)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def digest_of_bytes(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def file_name(digest: str) -> str:
    if not re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", digest):
        raise RequestError(f"{digest[:100]!r} is not a digest; write sha256: and 64 hex digits")
    return digest.lower().replace(":", "-")


def unreadable(error: OSError) -> WherryError:
    failure = WherryError(
        f"{error.filename} cannot be read ({error.strerror}); check its permissions and its disk"
    )
    failure.__context__ = error
    return failure


class Blobs:
    """Blobs are written under `root`, and also read from the stores in `borrowed`."""

    def __init__(self, root: Path, borrowed: list[Path], setting: str = "WHERRY_MODELS") -> None:
        """`setting` is the one that chose `root`."""
        self._setting = setting
        self._root, self._folders = root, [store / "blobs" for store in (root, *borrowed)]
        # Ollama deletes whatever it does not know in blobs/, so our own files stay out of there.
        self.workspace = Workspace(root / ".wherry")
        self.partial_folder = self.workspace.folder / "partial"
        # An empty file here for each blob that is ours to remove, and that no manifest names.
        self._unclaimed = self.workspace.folder / "unclaimed"
        # For each job under way, a list of the blobs that it relies on, named as its scratch file.
        self._holds = self.workspace.folder / "holds"
        self._own_holds: Path | None = None

    @contextmanager
    def holding(self) -> Iterator["Blobs"]:
        """The blobs for one job. Nobody else removes those that it finds or adds before its end."""
        if self._own_holds:
            yield self
            return
        with self.scratch() as sign_of_life:
            sign_of_life.touch()
            self._holds.mkdir(exist_ok=True)
            view = copy(self)
            view._own_holds = holds = self._holds / sign_of_life.name
            try:
                yield view
            finally:
                holds.unlink(missing_ok=True)

    def find(self, digest: str) -> Path | None:
        self._hold(digest)
        for folder in self._folders:
            # Most users may not look into the store of Ollama's service.
            ignored = ABSENT if folder is self._folders[0] else (*ABSENT, PermissionError)
            try:
                with suppress(*ignored):
                    if stat.S_ISREG((path := folder / file_name(digest)).stat().st_mode):
                        return path
            except OSError as error:
                raise unreadable(error) from None
        return None

    def path(self, digest: str) -> Path:
        if path := self.find(digest):
            return path
        raise NotFoundError(f"blob {digest} not found; upload it, or pull the model again")

    def read(self, digest: str) -> bytes:
        try:
            return self.path(digest).read_bytes()
        except OSError as error:
            raise unreadable(error) from None

    def is_intact(self, digest: str) -> bool:
        """True if the blob is there, with the bytes that its name says. This reads all of it."""
        try:
            self._renew(digest)
            return (path := self.find(digest)) is not None and digest_of(path) == digest
        except OSError as error:
            raise unreadable(error) from None

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A path to write to, on the same disk as the blobs."""
        with self.explaining_errors(), self.workspace.scratch() as path:
            yield path

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if PLATFORM.is_in_use(error) and os.path.lexists(error.filename2 or error.filename):
                raise WherryError(
                    f"{error.filename2 or error.filename} cannot be changed ({error.strerror}); "
                    "stop the model or the program that has it open, or check its permissions"
                ) from None
            kind = NoRoomError if error.errno in (errno.ENOSPC, errno.EDQUOT) else WherryError
            raise kind(
                f"the store at {self._root} cannot be written ({error.strerror or error}); "
                f"make room or allow writing there, or set {self._setting} to another folder"
            ) from None

    def require_room(self, size: int) -> None:
        """Raises before long work that would only end with a full disk."""
        with self.explaining_errors():
            self.workspace.folder.mkdir(parents=True, exist_ok=True)
            disk = shutil.disk_usage(self.workspace.folder)
            # Some network file systems report no sizes at all.
            if disk.total and size > disk.free:
                cause = f"{format_size(size)} are needed, and {format_size(disk.free)} are free"
                raise OSError(errno.ENOSPC, cause)

    def add_file(self, finished: Path, digest: str | None = None) -> str:
        """Moves a file in, over any damaged one. A `digest` that is given has been checked."""
        digest = digest or digest_of(finished)
        self._hold(digest)
        try:
            is_there = digest_of(self._own(digest)) == digest
        except FileNotFoundError:
            is_there = False
            self._mark_unclaimed(digest)
        if is_there:
            remove_unless_in_use(finished)
            self._renew(digest)
        else:
            publish(finished, self._own(digest))
        return digest

    def add_bytes(self, data: bytes, *, is_private: bool = False) -> str:
        with self.scratch() as path:
            if is_private:
                path.touch(0o600)
                self._keep_to_owners(path)
            path.write_bytes(data)
            return self.add_file(path)

    def make_private(self, digest: str) -> None:
        # One of another user's is that user's to protect.
        with suppress(FileNotFoundError, PermissionError):
            self._keep_to_owners(self._own(digest))

    def adopt(self, digest: str) -> None:
        """Takes over a borrowed blob, so that it cannot vanish."""
        if (source := self.path(digest)) != self._own(digest):
            with self.scratch() as path:
                try:
                    path.hardlink_to(source)
                except OSError:
                    shutil.copy2(source, path)
                self._mark_unclaimed(digest)
                self._own(digest).parent.mkdir(exist_ok=True)
                once_not_in_use(partial(path.replace, self._own(digest)))

    def claim(self, digest: str) -> None:
        """A manifest now names the blob."""
        (self._unclaimed / file_name(digest)).unlink(missing_ok=True)

    def release(self, digests: Collection[str], used: Collection[str] | None) -> None:
        """Removes the blobs that are not in use.

        With None, any may be, so a later `tidy` decides.
        """
        with self.workspace.lock:
            held = self._held_by_others()
            for digest in set(digests).difference(used or ()):
                if used is None or digest in held:
                    self._mark_unclaimed(digest)
                elif remove_unless_in_use(self._own(digest)):
                    self.claim(digest)
                else:
                    self._mark_unclaimed(digest)
                    os.utime(self._unclaimed / file_name(digest), (_OVERDUE, _OVERDUE))

    @property
    def has_overdue(self) -> bool:
        """True if a blob that no model names could not be removed, since it was mapped."""
        with suppress(FileNotFoundError):
            return any(m.stat().st_mtime == _OVERDUE for m in self._unclaimed.glob("sha256-*"))
        return True

    def keep_only(self, digests: Collection[str]) -> None:
        """Removes all other blobs from a folder of copies, which no manifest names."""
        if copies := [path.name.replace("-", ":") for path in self._folders[0].glob("sha256-*")]:
            self.release(copies, digests)
        self.tidy(digests)

    def tidy(self, used: Collection[str] | None, finished_with: Collection[str] = ()) -> None:
        """Removes what wherry itself wrote and left behind, and nothing else."""
        if not self.workspace.folder.exists():
            return
        with self.workspace.lock:
            due = []
            for marker in self._unclaimed.glob("sha256-*") if used is not None else ():
                digest, age = marker.name.replace("-", ":"), time.time() - marker.stat().st_mtime
                if used and digest in used:
                    self.claim(digest)
                elif digest in finished_with or age > _GRACE_SECONDS:
                    due.append(digest)
            self.release(due, used)
        for path in self.partial_folder.glob("sha256-*"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _RESUMING_SECONDS:
                    path.unlink()

    def _hold(self, digest: str) -> None:
        if self._own_holds:
            with self.explaining_errors(), self.workspace.lock, self._own_holds.open("a") as holds:
                print(file_name(digest).replace("-", ":"), file=holds)

    def _held_by_others(self) -> set[str]:
        self.workspace.tidy()
        held: set[str] = set()
        for holds in self._holds.glob("*"):
            if not (self.workspace.folder / holds.name).exists():
                holds.unlink(missing_ok=True)
            elif holds != self._own_holds:
                with suppress(FileNotFoundError):
                    held.update(holds.read_text().split())
        return held

    def _renew(self, digest: str) -> None:
        """A blob that is wanted again gets its grace again."""
        with suppress(FileNotFoundError, PermissionError):
            os.utime(self._unclaimed / file_name(digest))

    def _mark_unclaimed(self, digest: str) -> None:
        self._unclaimed.mkdir(parents=True, exist_ok=True)
        (self._unclaimed / file_name(digest)).touch()

    def _keep_to_owners(self, path: Path) -> None:
        """Lets only us read the file, and the store's other owners, such as Ollama's service."""
        store = self._root.stat()
        is_shared = store.st_uid != path.stat().st_uid or store.st_mode & stat.S_ISGID
        if is_shared:
            with suppress(PermissionError):
                os.chown(path, -1, store.st_gid)
                os.chown(path, store.st_uid, -1)
        is_groups = (
            is_shared and store.st_mode & stat.S_IWGRP and path.stat().st_gid == store.st_gid
        )
        path.chmod(0o640 if is_groups else 0o600)

    def _own(self, digest: str) -> Path:
        return self._folders[0] / file_name(digest)
