"""One loaded model: text, engine and back end joined."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from wherry.backends.cpu.processor import chosen_isa
from wherry.backends.devices import CPU
from wherry.backends.estimate import MemoryEstimate
from wherry.backends.loading import load_graph, numerics
from wherry.backends.placement import Placement
from wherry.engine.cache.disk import PageFileStore
from wherry.engine.engine import Engine
from wherry.engine.scheduler import Scheduler
from wherry.engine.sequence import SequenceGroup
from wherry.engine.spec.draft_head import DraftHeadProposer
from wherry.engine.spec.draft_model import DraftModelProposer
from wherry.engine.spec.proposer import Proposer
from wherry.engine.status import Status
from wherry.engine.thread import EngineThread
from wherry.errors import WherryError
from wherry.graph.cost import CostModel
from wherry.protocol.cache_budget import CacheGrant, CacheReport
from wherry.protocol.messages import EmbedRequest, Failed, Job, Request
from wherry.protocol.phases import Stopwatch, timed
from wherry.protocol.step import Adapter, context_within
from wherry.runner.adapters import Adapters
from wherry.runner.input_processor import InputProcessor
from wherry.runner.job_handle import JobHandle
from wherry.runner.output_processor import Sink
from wherry.runner.protocol import Load, Loaded
from wherry.runner.timing import JobClock
from wherry.runner.tower_memory import TowerMemory
from wherry.runner.weight_saver import WeightSaver
from wherry.store.local import known_digest
from wherry.system import cancellation
from wherry.system.disk_cache import DiskCache
from wherry.system.weight_cache import WeightCache

if TYPE_CHECKING:
    from wherry.runner.pictures import PictureEncoder

_log = logging.getLogger(__name__)
# More than one, so that a slow template or schema holds up no other request.
_PREPARERS = 4


class ModelRunner:
    """A loaded model, whose methods may be called from any thread."""

    def __init__(
        self,
        command: Load,
        on_claim: Callable[[CacheReport], None],
        on_gpu_lost: Callable[[], None] = lambda: None,
    ) -> None:
        """The cache stays at its least until more is granted in answer to its claims."""
        self._command, self._on_gpu_lost = command, on_gpu_lost
        self._lock = threading.Lock()
        self._pictures: PictureEncoder | None = None
        self._groups = WeakValueDictionary[tuple[str, int], SequenceGroup]()
        with Stopwatch() as watch:
            self._load(command, on_claim)
        self.loaded.phases = watch.phases()

    def _load(self, command: Load, on_claim: Callable[[CacheReport], None]) -> None:
        files, config, memory = command.files, command.config, command.memory
        with timed("header"):
            file, graph, draft, notes = files.open(config)
        estimate = MemoryEstimate.of(graph, config, draft)
        self._graph, self._open_tower = graph, partial(files.open_tower, file, graph)
        self._adapters = Adapters(file, graph, self._hold_adapters)
        self._preparers = ThreadPoolExecutor(_PREPARERS, "wherry-prepare")
        # Repacking the weights releases the GIL, so the tokenizer is built meanwhile.
        processor = self._preparers.submit(InputProcessor, file.metadata, graph, config)
        with timed("buffers"):
            self._devices = devices = load_graph(
                graph, estimate, memory, command.load_options, files.label, config, draft
            )
        placement, capacity = devices.placement, devices.placement.capacity
        try:
            with timed("tokenizer"):
                self._processor = processor.result()
            page_files = _page_files(command, placement) if config.disk_cache_bytes else None
            threads = devices.tune(config)
        except BaseException:
            devices.close()
            raise

        def make_engine() -> Engine:
            proposers: list[Proposer] = []
            if draft and (small := devices.draft) and (own := estimate.draft_capacity):
                proposers = [
                    DraftHeadProposer(small, draft, own, devices.backend, graph)
                    if "hidden" in graph.outputs
                    else DraftModelProposer(small, draft, own, graph.vocabulary_size)
                ]
            return Engine(
                devices.backend,
                Scheduler.for_graph(graph, capacity),
                proposers=proposers,
                page_files=page_files,
                cost_model=CostModel(graph.ops),
            )

        isa = chosen_isa(config.cpu_isa).name
        notes += placement.notes
        self._context_within = partial(context_within, graph.cache_groups, capacity)
        self._context = self._context_within(capacity.cache_bytes)
        self._engine = EngineThread(make_engine, on_claim, devices.free_bytes, self._find_loss)
        self._tower_memory = TowerMemory(self._engine.claim_for_tower)
        self.saver = WeightSaver(WeightCache(config), devices.mappers, self._engine.idle_seconds)
        writes_files = bool(page_files or self.saver.unsaved)
        self.loaded = Loaded(threads, isa, placement, bool(memory.gpus), writes_files, notes, [])

    def grant(self, grant: CacheGrant) -> None:
        self._engine.grant(grant)
        self._tower_memory.hear(grant.tower)
        self._context = self._context_within(grant.most_bytes)

    @property
    def private_bytes(self) -> int:
        """About how much of the host's memory it holds, but for files that it has mapped."""
        placement, mapped = (
            self.loaded.placement,
            sum(m.mapped_bytes for m in self._devices.mappers),
        )
        whole = placement.pools[CPU].total(self._engine.committed_bytes)
        whole += self._adapters.size + (self._pictures.runner.host_bytes if self._pictures else 0)
        return whole - min(mapped, placement.costs[CPU].weights)

    def submit(
        self,
        job: Job,
        sink: Sink,
        request_id: str,
        times_kernels: bool,
        adapter: Path | None = None,
    ) -> JobHandle:
        """`sink` is called from other threads, and must not block."""
        handle = JobHandle(self._engine, sink)
        key = request_id, job.priority if isinstance(job, Request | EmbedRequest) else 0
        group = self._groups.setdefault(key, SequenceGroup(*key))
        self._preparers.submit(
            self._prepare, job, JobClock(handle), handle, group, times_kernels, adapter
        )
        return handle

    def status(self) -> Status:
        status = self._engine.status()
        status.tower_layers = self._pictures.runner.layers_run if self._pictures else 0
        return status

    def close(self) -> None:
        self._preparers.shutdown()
        self._tower_memory.close()
        if self._pictures:
            self._pictures.close()
        self._engine.close()
        self.saver.finish()
        self._devices.close()

    def _hold_adapters(self, held: list[Adapter], new: Adapter) -> bool:
        hold = partial(self._devices.hold_adapters, held, new)
        return not self._devices.holders or self._engine.call(hold)

    def _find_loss(self) -> WherryError | None:
        if loss := self._devices.loss():
            _log.error("%s", loss)
            self._on_gpu_lost()
        return loss

    def _prepare(
        self,
        job: Job,
        sink: JobClock,
        handle: JobHandle,
        group: SequenceGroup,
        times_kernels: bool,
        adapter: Path | None,
    ) -> None:
        work, pictures, changes = partial(_working_for, sink, handle), None, None
        with work(), timed("prepare"):
            cancellation.check()
            if isinstance(job, Request) and job.pictures:
                pictures = self._picture_encoder().prepare(job, work)
            if adapter and isinstance(job, Request | EmbedRequest):
                changes = self._adapters.get(adapter)
            sink.sequences = self._processor.sequences(job, sink, self._context, pictures)
        for sequence in sink.sequences:
            sequence.group, sequence.times_kernels = group, times_kernels
            if changes:
                sequence.input = replace(sequence.input, adapter=changes)
        handle.start(sink.sequences)

    def _picture_encoder(self) -> "PictureEncoder":
        """It is made for the first picture, so that text alone costs not even the imports."""
        from wherry.runner.pictures import PictureEncoder
        from wherry.runner.tower_runner import TowerRunner

        with self._lock:
            if not self._pictures:
                tower, command, engine = self._open_tower(), self._command, self._engine
                assert tower, "the model's spec admits only jobs that it can do"
                ids = dict.fromkeys((self.loaded.placement.devices[-1], CPU))
                devices = [command.memory.devices[id] for id in ids]
                runner = TowerRunner(
                    tower, devices, self._tower_memory, command.config, engine.call
                )
                self._pictures = PictureEncoder(
                    tower, runner, engine.wake, self._graph.longest_block > 0
                )
            return self._pictures


@contextmanager
def _working_for(sink: JobClock, handle: JobHandle) -> Iterator[None]:
    """Work for a job before the engine starts on it. An error ends that job alone."""
    try:
        with cancellation.until(handle.is_cancelled), sink.preparation:
            yield
    except Exception as error:
        if not isinstance(error, WherryError):
            _log.exception("a request could not be prepared")
        sink(Failed.of(error))
        handle.cancel()


def _page_files(command: Load, placement: Placement) -> PageFileStore:
    files, config = command.files, command.config
    digests = [known_digest(path, config.cache_folder) for path in files.paths]
    # With the stamp, pages that were computed from a damaged blob do not outlast its repair.
    identity = repr((digests, files.stamp, numerics(placement, command.memory, config)))
    folder = DiskCache(config.cache_folder / "prompts", config.disk_cache_bytes)
    return PageFileStore(folder, identity)
