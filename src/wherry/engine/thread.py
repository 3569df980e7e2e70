"""The thread on which an engine steps."""

import logging
import queue
import threading
from collections.abc import Callable

from wherry.engine.engine import Engine
from wherry.engine.scheduler import Scheduler
from wherry.engine.sequence import Sequence
from wherry.engine.status import Status
from wherry.errors import WherryError

_log = logging.getLogger(__name__)


class EngineThread:
    """Keeps an engine stepping. Its methods may be called from any thread."""

    def __init__(self, make_engine: Callable[[], Engine]) -> None:
        self._make_engine = make_engine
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
        while self._handle_commands():
            try:
                self._engine.step()
            except Exception as error:
                _log.exception("a step failed")
                # Pages may be half written, so nothing that is cached can be trusted.
                self._fail_all(error)
                self._engine = self._make_engine()
        self._fail_all(WherryError("the model was closed before it could finish"))
        if self._engine.disk_cache:
            self._engine.disk_cache.close()

    def _handle_commands(self) -> bool:
        """Returns once there is a step to run, or with False once closed."""
        while not (self._commands.empty() and self._engine.has_work):
            disk_cache = self._engine.disk_cache
            if disk_cache and disk_cache.is_behind and self._commands.empty():
                disk_cache.save(may_wait=True)
            elif (command := self._commands.get()) is None:
                return False
            else:
                command()
        return True

    def _fail_all(self, error: Exception) -> None:
        scheduler = self._engine.scheduler
        for sequence in (*scheduler.running, *scheduler.waiting, *scheduler.paused):
            sequence.fail(error)
