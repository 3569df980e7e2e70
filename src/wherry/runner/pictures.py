"""Sizes a request's pictures, and computes their rows on a thread beside the engine's."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial

import numpy as np

from wherry.models.vision.tower import Layout, Size, Tower
from wherry.protocol.messages import Picture, Request
from wherry.protocol.phases import timed
from wherry.protocol.step import Floats
from wherry.runner.decoding import checked_size, views
from wherry.runner.tower_runner import TowerRunner
from wherry.system import cancellation
from wherry.text.pictures import Framed, PromptPictures

# The latest rows are kept, for a picture that comes again after other text.
_KEPT_BYTES, _KEPT_SIZES = 64_000_000, 4096
# Gives the context in which a job's work is timed, may be cancelled, and reports its failure.
Work = Callable[[], AbstractContextManager[None]]
# A cache salt and a digest.
_Key = tuple[str, str]


class _Rows:
    def __init__(self, start: Callable[["_Rows"], None]) -> None:
        self.rows: Floats | None = None
        self.nanoseconds = 0
        self._start: Callable[[_Rows], None] | None = start

    def request(self) -> None:
        start, self._start = self._start, None
        if start:
            start(self)


class PictureEncoder:
    """Its methods may be called from any thread. `on_ready` is called whenever rows are."""

    def __init__(
        self, tower: Tower, runner: TowerRunner, on_ready: Callable[[], None], has_blocks: bool
    ) -> None:
        """`has_blocks` tells whether a picture's tokens see each other in the text model."""
        self._has_blocks = has_blocks
        self._tower, self.runner, self._on_ready = tower, runner, on_ready
        self._thread = ThreadPoolExecutor(1, "wherry-tower")
        self._lock, self._is_closed = threading.Lock(), False
        self._sizes: dict[_Key, Size] = {}
        self._kept: dict[_Key, Floats] = {}

    def prepare(self, request: Request, work: Work) -> PromptPictures:
        tower, framed, warnings = self._tower, {}, []
        for picture in request.pictures:
            cancellation.check()
            key = request.cache_scope.salt, picture.digest
            with timed("pictures"):
                layout = tower.layout(self._size(key, picture))
            source = _Rows(partial(self._start, key, picture, layout, work))
            framed[picture.mark] = Framed(layout.parts, picture.digest, source, layout.grid)
            if layout.is_capped:
                width, height = layout.sizes[-1]
                warnings.append(
                    f"a picture was scaled down to {width} by {height} pixels, the most that "
                    "wherry shows this model; crop it to keep more detail"
                )
        return PromptPictures(
            framed, tower.placeholder, tower.token, self._has_blocks, (*warnings,)
        )

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._thread.shutdown(cancel_futures=True)
        self.runner.close()

    def _size(self, key: _Key, picture: Picture) -> Size:
        """Every turn of a chat brings its pictures again, and they are decoded only once."""
        if not (size := self._sizes.get(key)):
            size = checked_size(picture.data)
            with self._lock:
                self._sizes[key] = size
                if len(self._sizes) > _KEPT_SIZES:
                    del self._sizes[next(iter(self._sizes))]
        return size

    def _start(self, key: _Key, picture: Picture, layout: Layout, work: Work, to: _Rows) -> None:
        def compute() -> None:
            started = time.perf_counter_ns()
            with work():
                cancellation.check()
                if (rows := self._kept.get(key)) is None:
                    with timed("tower"):
                        seen = views(picture.data, layout, self._tower.resample)
                        rows = np.vstack([self.runner.rows(view) for view in seen])
                    self._keep(key, rows)
                to.nanoseconds = time.perf_counter_ns() - started
            # The job may go on only once its phases are written down.
            to.rows = self._kept.get(key)
            self._on_ready()

        with self._lock:
            to.rows = self._kept.get(key)
            if to.rows is not None:
                self._on_ready()
            elif not self._is_closed:
                self._thread.submit(compute)

    def _keep(self, key: _Key, rows: Floats) -> None:
        with self._lock:
            while (
                self._kept
                and rows.nbytes + sum(r.nbytes for r in self._kept.values()) > _KEPT_BYTES
            ):
                del self._kept[next(iter(self._kept))]
            self._kept[key] = rows
