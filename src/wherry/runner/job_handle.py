"""A job under way in a runner."""

import math
import threading

from wherry.engine.sequence import Sequence
from wherry.engine.thread import EngineThread
from wherry.protocol.messages import Delta, Event
from wherry.runner.output_processor import Sink


class JobHandle:
    """It passes the job's events on to `sink`. Its methods may be called from any thread."""

    def __init__(self, engine: EngineThread, sink: Sink) -> None:
        self._engine, self._sink = engine, sink
        # A finalizer may cancel the job on a thread that is already in here.
        self._lock = threading.RLock()
        self._sequences: list[Sequence] = []
        self._sent, self._allowed, self._is_paused = 0, math.inf, False
        self.is_cancelled = threading.Event()

    def __call__(self, event: Event) -> None:
        self._sink(event)
        if isinstance(event, Delta):
            self._sent += 1
            self._pace()

    def start(self, sequences: list[Sequence]) -> None:
        with self._lock:
            if not self.is_cancelled.is_set():
                self._sequences = sequences
                self._engine.add(sequences)

    def allow(self, deltas: int) -> None:
        self._allowed = deltas
        self._pace()

    def cancel(self) -> None:
        with self._lock:
            self.is_cancelled.set()
            self._engine.cancel(self._sequences)
            self._sequences = []

    def _pace(self) -> None:
        with self._lock:
            if (is_paused := self._sent >= self._allowed) != self._is_paused:
                self._is_paused = is_paused
                self._engine.pause(self._sequences, is_paused)
