"""One loaded model: text, engine and back end joined."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

from wherry.backends.cpu.processor import chosen_isa
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.loading import load_graph, numerics
from wherry.backends.placement import Placement, place
from wherry.engine.cache.disk import PageFileStore
from wherry.engine.engine import Engine
from wherry.engine.scheduler import Scheduler
from wherry.engine.sequence import Sequence
from wherry.engine.spec.draft_model import DraftModelProposer
from wherry.engine.status import Status
from wherry.engine.thread import EngineThread
from wherry.errors import WherryError
from wherry.graph.cost import CostModel
from wherry.protocol.messages import Failed, Job
from wherry.protocol.phases import Stopwatch, timed
from wherry.runner.input_processor import InputProcessor
from wherry.runner.output_processor import Sink
from wherry.runner.protocol import Load, Loaded
from wherry.runner.timing import JobClock
from wherry.store.local import known_digest
from wherry.system import cancellation
from wherry.system.disk_cache import DiskCache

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
    """A loaded model, whose methods may be called from any thread."""

    def __init__(self, command: Load) -> None:
        with Stopwatch() as watch:
            self._load(command)
        self.loaded.phases = watch.phases()

    def _load(self, command: Load) -> None:
        files, config, memory = command.files, command.config, command.memory
        with timed("header"):
            file, graph, draft, notes = files.open(config.kv_format)
        estimate = MemoryEstimate.of(graph, config, draft)
        asked = estimate, memory, command.load_options, files.label
        context = place(*asked).capacity.context
        self._preparers = ThreadPoolExecutor(_PREPARERS, "wherry-prepare")
        # Repacking the weights releases the GIL, so the tokenizer is built meanwhile.
        processor = self._preparers.submit(InputProcessor, file.metadata, graph, context, config)
        with timed("buffers"):
            self._devices = devices = load_graph(graph, *asked, config, draft)
        placement, capacity = devices.placement, devices.placement.capacity
        try:
            with timed("tokenizer"):
                self._processor = processor.result()
            if capacity.context != context:
                self._processor = InputProcessor(file.metadata, graph, capacity.context, config)
            page_files = _page_files(command, placement) if config.disk_cache_bytes else None
            threads = devices.tune(config)
        except BaseException:
            devices.close()
            raise

        def make_engine() -> Engine:
            proposers = []
            if draft and devices.draft and (own := estimate.draft_capacity):
                proposers = [DraftModelProposer(devices.draft, draft, own, graph.vocabulary_size)]
            return Engine(
                devices.backend,
                Scheduler.for_graph(graph, capacity),
                proposers=proposers,
                page_files=page_files,
                cost_model=CostModel(graph.ops),
            )

        isa = chosen_isa(config.cpu_isa).name
        notes += placement.notes
        self.loaded = Loaded(threads, isa, placement, bool(memory.gpus), notes, [])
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
                sink.sequences = self._processor.sequences(job, sink)
            for sequence in sink.sequences:
                sequence.owner, sequence.times_kernels = request_id, times_kernels
            handle.start(sink.sequences)
        except Exception as error:
            if not isinstance(error, WherryError):
                _log.exception("a request could not be prepared")
            sink(Failed.of(error))


def _page_files(command: Load, placement: Placement) -> PageFileStore:
    files, config = command.files, command.config
    digests = [known_digest(path, config.cache_folder) for path in files.weights]
    # With the stamp, pages that were computed from a damaged blob do not outlast its repair.
    identity = repr((digests, files.stamp, numerics(placement, command.memory, config)))
    folder = DiskCache(config.cache_folder / "prompts", config.disk_cache_bytes)
    return PageFileStore(folder, identity)
