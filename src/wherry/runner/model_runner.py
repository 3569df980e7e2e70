"""One loaded model: text, engine and back end joined."""

import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from wherry import settings
from wherry.backends.cpu.processor import chosen_isa, thread_count
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.loading import load_graph, numerics
from wherry.backends.placement import Placement, place
from wherry.engine.engine import Engine
from wherry.engine.sequence import Sequence
from wherry.engine.shelf import PageFileStore
from wherry.engine.spec.draft_model import DraftModelProposer
from wherry.engine.status import Status
from wherry.engine.thread import EngineThread
from wherry.errors import WherryError
from wherry.models import build_graph
from wherry.protocol.messages import Failed, Job
from wherry.protocol.phases import Stopwatch, timed
from wherry.runner.drafts import open_draft
from wherry.runner.input_processor import InputProcessor
from wherry.runner.output_processor import Sink
from wherry.runner.protocol import Load, Loaded
from wherry.runner.timing import JobClock
from wherry.store.local import known_digest
from wherry.system import cancellation
from wherry.weights.gguf_file import open_parts

_log = logging.getLogger(__name__)
# More than one, so that a slow template or schema holds up no other request.
_PREPARERS = 4


class JobHandle:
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


class ModelRunner:
    """Its methods may be called from any thread."""

    def __init__(self, command: Load) -> None:
        with Stopwatch() as watch:
            self._load(command)
        self.loaded.phases = watch.phases()

    def _load(self, command: Load) -> None:
        with timed("header"):
            file = open_parts(_paths(command.paths), command.label)
            graph, threads = build_graph(file), thread_count(command.threads)
            draft, notes = open_draft(_paths(command.draft_paths), file)
        estimate = MemoryEstimate.of(graph, settings.max_parallel(), draft)
        asked = estimate, command.memory, command.load_options, command.label
        context = place(*asked).capacity.context
        self._preparers = ThreadPoolExecutor(_PREPARERS, "wherry-prepare")
        # Repacking the weights releases the GIL, so the tokenizer is built meanwhile.
        planner = self._preparers.submit(InputProcessor, file.metadata, graph, context)
        with timed("buffers"):
            self._devices = devices = load_graph(graph, *asked, threads, draft)
        placement, capacity = devices.placement, devices.placement.capacity
        try:
            with timed("tokenizer"):
                self._planner = planner.result()
            if capacity.context != context:
                self._planner = InputProcessor(file.metadata, graph, capacity.context)
            shelving = _shelving(command, placement)
        except BaseException:
            devices.close()
            raise

        def make_engine() -> Engine:
            drafter = None
            if draft and devices.draft and estimate.draft_capacity:
                drafter = DraftModelProposer(
                    devices.draft, draft, estimate.draft_capacity, graph.vocabulary_size
                )
            return Engine.for_graph(devices.backend, graph, capacity, drafter, shelving)

        notes += [*graph.notes, *placement.notes]
        self.loaded = Loaded(threads, chosen_isa().name, placement, notes, [])
        self._engine = EngineThread(make_engine)

    def submit(
        self, job: Job, sink: Sink, request_id: str = "", times_kernels: bool = False
    ) -> JobHandle:
        """`sink` is called from other threads, and must not block."""
        handle = JobHandle(self._engine)
        self._preparers.submit(
            self._prepare, job, JobClock(sink), handle, request_id, times_kernels
        )
        return handle

    def status(self) -> Status:
        return self._engine.status()

    def close(self) -> None:
        self._preparers.shutdown()
        self._engine.close()
        self._devices.close()

    def _prepare(
        self, job: Job, sink: JobClock, handle: JobHandle, request_id: str, times_kernels: bool
    ) -> None:
        try:
            with cancellation.until(handle.is_cancelled), sink.preparation, timed("prepare"):
                cancellation.check()
                sink.sequences = self._planner.sequences(job, sink)
            for sequence in sink.sequences:
                sequence.owner, sequence.times_kernels = request_id, times_kernels
            handle.start(sink.sequences)
        except Exception as error:
            if not isinstance(error, WherryError):
                _log.exception("a request could not be prepared")
            sink(Failed.of(error))


def _paths(spellings: list[bytes]) -> list[Path]:
    return [Path(os.fsdecode(spelling)) for spelling in spellings]


def _shelving(command: Load, placement: Placement) -> tuple[PageFileStore, str] | None:
    if not (budget := settings.disk_cache_bytes()):
        return None
    # Pages that were computed from a damaged blob must not outlast its repair.
    weights = " ".join(f"{known_digest(p)} {p.stat().st_mtime_ns}" for p in _paths(command.paths))
    identity = f"{weights} {numerics(placement, command.memory.gpus)}"
    return PageFileStore(settings.cache_folder() / "prompts", budget), identity
