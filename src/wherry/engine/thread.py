"""The thread on which an engine steps."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from wherry.engine.engine import Engine
from wherry.engine.scheduler import Scheduler
from wherry.engine.sequence import Sequence
from wherry.engine.status import Status
from wherry.errors import WherryError
from wherry.protocol.cache_budget import CacheClaim, CacheGrant, CacheReport, TowerClaim

T = TypeVar("T")
_log = logging.getLogger(__name__)
# A claim is repeated this often, so that the host looks at free memory again.
_CLAIM_SECONDS = 0.5


class EngineThread:
    """Keeps an engine stepping. Its methods may be called from any thread."""

    def __init__(
        self,
        make_engine: Callable[[], Engine],
        on_claim: Callable[[CacheReport], None],
        measure_gpus: Callable[[], dict[str, int]],
        find_loss: Callable[[], Exception | None],
    ) -> None:
        """`find_loss` is asked after a failed step whether a device is gone."""
        self._find_loss = find_loss
        self._make_engine, self._on_claim, self._measure_gpus = make_engine, on_claim, measure_gpus
        self._has_gpus = bool(measure_gpus())
        self._grant: CacheGrant | None = None
        self._claim: CacheClaim | None = None
        self._tower: TowerClaim | None = None
        self._claim_due, self._stepped_ns, self._is_blocked = 0.0, time.perf_counter_ns(), False
        self._engine = make_engine()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="wherry-engine", daemon=True)
        self._thread.start()

    def add(self, sequences: list[Sequence]) -> None:
        self._send(Scheduler.add, sequences)

    def cancel(self, sequences: list[Sequence]) -> None:
        """Cancels the sequences before the next step. They hear no more."""
        self._send(Scheduler.remove, sequences)

    def pause(self, sequences: list[Sequence], is_paused: bool) -> None:
        self._send(Scheduler.pause if is_paused else Scheduler.resume, sequences)

    def wake(self) -> None:
        """Has the engine look again at the sequences that wait."""
        self._commands.put(lambda: None)

    def call(self, function: Callable[[], T]) -> T:
        """Waits for the function to be run between two steps."""
        result = Future[T]()

        def run() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        self._commands.put(run)
        return result.result()

    def grant(self, grant: CacheGrant) -> None:
        def resize() -> None:
            self._grant = grant
            self._engine.resize_cache(grant)

        self._commands.put(resize)

    def claim_for_tower(self, claim: TowerClaim | None) -> None:
        """The claim goes with every report of the cache from now on."""

        def note() -> None:
            self._tower, self._claim_due = claim, 0.0

        self._commands.put(note)

    @property
    def committed_bytes(self) -> int:
        return self._engine.scheduler.cache.pool.committed_bytes

    def idle_seconds(self) -> float:
        return 0 if self._engine.has_work else (time.perf_counter_ns() - self._stepped_ns) / 1e9

    def status(self) -> Status:
        return Status.of(self._engine)

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _send(self, act: Callable[[Scheduler, Sequence], None], sequences: list[Sequence]) -> None:
        def handle() -> None:
            for sequence in sequences:
                act(self._engine.scheduler, sequence)

        self._commands.put(handle)

    def _run(self) -> None:
        while True:
            try:
                if not self._handle_commands():
                    break
                self._is_blocked = not self._engine.step()
                self._stepped_ns = time.perf_counter_ns()
            except Exception as error:
                _log.exception("a step failed")
                # Pages may be half written, so nothing that is cached can be trusted.
                self._fail_all(self._find_loss() or error)
                self._engine.discard_pages()
                self._engine = self._make_engine()
                if self._grant:
                    self.grant(self._grant)
        self._fail_all(WherryError("the model was closed before it could finish"))
        if self._engine.disk_cache:
            self._engine.disk_cache.close()

    def _handle_commands(self) -> bool:
        """Returns once there is a step to run, or with False once closed."""
        while True:
            if self._commands.empty():
                self._send_claim()
                if self._engine.has_work and not self._is_blocked:
                    return True
                if (disk_cache := self._engine.disk_cache) and disk_cache.is_behind:
                    disk_cache.save(may_wait=True)
                    continue
            # An idle cache that has nothing to give back lets the processor sleep.
            is_resting = self._engine.elastic_cache.is_least and not self._engine.has_work
            patience = None if is_resting and not self._has_gpus else _CLAIM_SECONDS
            with suppress(queue.Empty):
                if (command := self._commands.get(timeout=patience)) is None:
                    return False
                self._is_blocked = False
                command()

    def _send_claim(self) -> None:
        cache, now = self._engine.elastic_cache, time.perf_counter()
        if (claim := cache.claim()) != self._claim or now >= self._claim_due:
            self._claim, self._claim_due = claim, now + _CLAIM_SECONDS
            rank = first.group.rank if (first := cache.first) else (0, self._stepped_ns)
            self._on_claim(CacheReport(claim, rank, self._measure_gpus(), self._tower))

    def _fail_all(self, error: Exception) -> None:
        scheduler = self._engine.scheduler
        for sequence in (*scheduler.running, *scheduler.waiting, *scheduler.paused):
            sequence.fail(error)
