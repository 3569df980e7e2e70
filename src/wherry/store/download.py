"""Fetches a blob in parallel ranges, resumes after a drop or a restart, and verifies it."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import httpx
import msgspec

from wherry.errors import RegistryError
from wherry.store.blobs import Blobs, digest_of, file_name
from wherry.store.progress import Report, Status
from wherry.store.registry import Opener
from wherry.store.retries import TRIES, TransientError, wait_after
from wherry.system.files import publish
from wherry.units import ceil_div

MAX_PARTS = 16
LEAST_PART_BYTES = 64 << 20
_REPORT_SECONDS = 0.1


class _Part(msgspec.Struct):
    # The next byte to fetch, and the one after the part's last.
    at: int
    end: int


class _NoRanges(Exception):
    pass


def download(blobs: Blobs, digest: str, size: int, open_blob: Opener, report: Report) -> None:
    def progress(completed: int) -> None:
        report(Status(f"pulling {digest[7:19]}", digest, size, completed))

    # Two pulls of one blob take turns, and the second then finds it there.
    with blobs.explaining_errors(), blobs.workspace.turn(file_name(digest), lambda: progress(0)):
        if not blobs.is_intact(digest):
            _Download(blobs, digest, size, open_blob).run(progress)
    progress(size)


class _Download:
    def __init__(self, blobs: Blobs, digest: str, size: int, open_blob: Opener) -> None:
        self._blobs, self._digest, self._size, self._open = blobs, digest, size, open_blob
        self._data = blobs.partial_folder / file_name(digest)
        self._state = self._data.with_suffix(".json")
        self._has_parts = False

    def run(self, progress: Callable[[int], None]) -> None:
        try:
            self._fetch(self._resumed() or self._fresh(MAX_PARTS), progress)
        except _NoRanges:
            self._fetch(self._fresh(1), progress)
        self._state.unlink(missing_ok=True)
        if digest_of(self._data) != self._digest:
            self._data.unlink()
            raise RegistryError(
                f"what was downloaded does not match its digest {self._digest[:19]}, and was "
                "deleted; pull again"
            )
        self._blobs.add_file(self._data, self._digest)

    def _resumed(self) -> list[_Part] | None:
        try:
            is_whole = self._data.stat().st_size == self._size
            return (
                msgspec.json.decode(self._state.read_bytes(), type=list[_Part])
                if is_whole
                else None
            )
        except (OSError, msgspec.DecodeError):
            return None

    def _fresh(self, most: int) -> list[_Part]:
        self._state.unlink(missing_ok=True)
        self._data.unlink(missing_ok=True)
        self._blobs.require_room(self._size)
        self._data.parent.mkdir(exist_ok=True)
        with self._data.open("wb") as file:
            file.truncate(self._size)
        length = max(LEAST_PART_BYTES, ceil_div(self._size, most))
        return [_Part(at, min(at + length, self._size)) for at in range(0, self._size, length)]

    def _fetch(self, parts: list[_Part], progress: Callable[[int], None]) -> None:
        stop, self._has_parts = threading.Event(), len(parts) > 1
        try:
            with ThreadPoolExecutor(MAX_PARTS) as pool:
                pending = {pool.submit(self._fetch_part, part, stop) for part in parts}
                try:
                    while pending:
                        progress(self._size - sum(part.end - part.at for part in parts))
                        done, pending = wait(pending, _REPORT_SECONDS, FIRST_EXCEPTION)
                        for future in done:
                            future.result()
                        self._save(parts)
                finally:
                    stop.set()
        finally:
            self._save(parts)

    def _save(self, parts: list[_Part]) -> None:
        with self._blobs.scratch() as scratch:
            scratch.write_bytes(msgspec.json.encode(parts))
            publish(scratch, self._state)

    def _fetch_part(self, part: _Part, stop: threading.Event) -> None:
        failures, furthest = 0, part.at
        while part.at < part.end and not stop.is_set():
            try:
                self._read_range(part, stop)
            except (httpx.TransportError, TransientError) as error:
                # Only tries that bring nothing count, so a line that drops often still gets there.
                failures = 1 if part.at > furthest else failures + 1
                furthest = max(furthest, part.at)
                if failures == TRIES:
                    raise TransientError(
                        f"the download failed {TRIES} times ({error}); pull again to resume it"
                    ) from None
                stop.wait(wait_after(error, failures))

    def _read_range(self, part: _Part, stop: threading.Event) -> None:
        headers = {"Range": f"bytes={part.at}-{part.end - 1}", "Accept-Encoding": "identity"}
        with self._open(headers) as response, self._data.open("r+b", buffering=0) as file:
            if response.status_code != 206:
                if self._has_parts:
                    raise _NoRanges
                part.at = 0
            file.seek(part.at)
            for data in response.iter_bytes():
                data = data[: part.end - part.at]
                while data:
                    written = file.write(data)
                    part.at, data = part.at + written, data[written:]
                if part.at == part.end or stop.is_set():
                    return
        raise TransientError("the connection ended early")
