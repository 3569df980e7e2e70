"""One loaded model: text, engine and back end joined."""

import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from wherry import abandonment, settings
from wherry.backends.cpu.processor import chosen_isa, thread_count
from wherry.backends.loading import load_graph, numerics
from wherry.backends.needs import Needs
from wherry.backends.placement import Placement, place
from wherry.engine.drafter import Drafter
from wherry.engine.engine import Engine
from wherry.engine.sequence import Sequence
from wherry.engine.shelf import Shelf
from wherry.engine.status import Status
from wherry.engine.thread import EngineThread
from wherry.errors import WherryError
from wherry.messages import Failed, Job
from wherry.models import build_graph
from wherry.phases import Stopwatch, timed
from wherry.runner.drafts import open_draft
from wherry.runner.jobs import JobPlanner
from wherry.runner.protocol import Load, Loaded
from wherry.runner.timing import JobClock
from wherry.runner.writer import Sink
from wherry.store.local import known_digest
from wherry.weights.gguf_file import open_parts

_log = logging.getLogger(__name__)
# More than one, so that a slow template or schema holds up no other request.
_PREPARERS = 4


class Ticket:
    """A job under way."""

    def __init__(self, engine: EngineThread) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._sequences: list[Sequence] = []
        self.is_cancelled = threading.Event()

    def start(self, sequences: list[Sequence]) -> None:
        with self._lock:
            if not self.is_cancelled.is_set():
                self._sequences = sequences
                self._engine.add(sequences)

    def pause(self, is_paused: bool) -> None:
        with self._lock:
            self._engine.pause(self._sequences, is_paused)

    def cancel(self) -> None:
        with self._lock:
            self.is_cancelled.set()
            self._engine.cancel(self._sequences)
            self._sequences = []


class Pipeline:
    """Its methods may be called from any thread."""

    def __init__(self, order: Load) -> None:
        with Stopwatch() as watch:
            self._load(order)
        self.loaded.phases = watch.phases()

    def _load(self, order: Load) -> None:
        with timed("header"):
            file = open_parts(_paths(order.paths), order.label)
            graph, threads = build_graph(file), thread_count(order.threads)
            draft, notes = open_draft(_paths(order.draft_paths), file)
        needs = Needs.of(graph, settings.max_parallel(), draft)
        asked = needs, order.room, order.wishes, order.label
        context = place(*asked).limits.context
        self._preparers = ThreadPoolExecutor(_PREPARERS, "wherry-prepare")
        # Repacking the weights releases the GIL, so the tokenizer is built meanwhile.
        planner = self._preparers.submit(JobPlanner, file.metadata, graph, context)
        with timed("buffers"):
            self._devices = devices = load_graph(graph, *asked, threads, draft)
        placement, limits = devices.placement, devices.placement.limits
        try:
            with timed("tokenizer"):
                self._planner = planner.result()
            if limits.context != context:
                self._planner = JobPlanner(file.metadata, graph, limits.context)
            shelving = _shelving(order, placement)
        except BaseException:
            devices.close()
            raise

        def make_engine() -> Engine:
            drafter = None
            if draft and devices.draft and needs.draft_limits:
                drafter = Drafter(devices.draft, draft, needs.draft_limits, graph.vocabulary_size)
            return Engine.for_graph(devices.backend, graph, limits, drafter, shelving)

        notes += [*graph.notes, *placement.notes]
        self.loaded = Loaded(threads, chosen_isa().name, placement, notes, [])
        self._engine = EngineThread(make_engine)

    def submit(
        self, job: Job, sink: Sink, request_id: str = "", times_kernels: bool = False
    ) -> Ticket:
        """`sink` is called from other threads, and must not block."""
        ticket = Ticket(self._engine)
        self._preparers.submit(
            self._prepare, job, JobClock(sink), ticket, request_id, times_kernels
        )
        return ticket

    def status(self) -> Status:
        return self._engine.status()

    def close(self) -> None:
        self._preparers.shutdown()
        self._engine.close()
        self._devices.close()

    def _prepare(
        self, job: Job, sink: JobClock, ticket: Ticket, request_id: str, times_kernels: bool
    ) -> None:
        try:
            with abandonment.until(ticket.is_cancelled), sink.preparation, timed("prepare"):
                abandonment.check()
                sink.sequences = self._planner.sequences(job, sink)
            for sequence in sink.sequences:
                sequence.owner, sequence.times_kernels = request_id, times_kernels
            ticket.start(sink.sequences)
        except Exception as error:
            if not isinstance(error, WherryError):
                _log.exception("a request could not be prepared")
            sink(Failed.of(error))


def _paths(spellings: list[bytes]) -> list[Path]:
    return [Path(os.fsdecode(spelling)) for spelling in spellings]


def _shelving(order: Load, placement: Placement) -> tuple[Shelf, str] | None:
    if not (budget := settings.disk_cache_bytes()):
        return None
    # Pages that were computed from a damaged blob must not outlast its repair.
    weights = " ".join(f"{known_digest(p)} {p.stat().st_mtime_ns}" for p in _paths(order.paths))
    identity = f"{weights} {numerics(placement, order.room.cards)}"
    return Shelf(settings.cache_folder() / "prompts", budget), identity
