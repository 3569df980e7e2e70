"""A runner: one model, serving commands on standard input until that closes."""

import gc
import importlib
import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO

from wherry.errors import WherryError
from wherry.protocol.cache_budget import CacheGrant
from wherry.protocol.messages import Event, Failed, is_last
from wherry.runner.job_handle import JobHandle
from wherry.runner.model_runner import ModelRunner
from wherry.runner.protocol import (
    GPU_LOST,
    HEADER_BYTES,
    LOAD_ID,
    SECONDS_TO_FINISH,
    SECONDS_TO_RETIRE,
    Allow,
    Cancel,
    Command,
    Load,
    Report,
    Response,
    Retire,
    Submit,
    decode_command,
    frame,
)
from wherry.system.logs import log_to_stderr
from wherry.system.platforms import PLATFORM

_log = logging.getLogger(__name__)


class _Runner:
    def __init__(self, output: BinaryIO) -> None:
        self._output = output
        self._responses: queue.SimpleQueue[Response] = queue.SimpleQueue()
        self._model_runner: ModelRunner | None = None
        self._finishing = threading.Lock()
        self._handles: dict[int, JobHandle] = {}
        self._finished: queue.SimpleQueue[int] = queue.SimpleQueue()
        threading.Thread(target=self._write, name="wherry-responses", daemon=True).start()

    def handle(self, command: Command) -> None:
        while not self._finished.empty():
            self._handles.pop(self._finished.get(), None)
        match command:
            case Load():
                log_to_stderr(logging.WARNING, command.config.debug)
                # On a thread, so that the end of the server is noticed during a long load too.
                threading.Thread(target=self._load, args=(command,), daemon=True).start()
            case Submit():
                assert self._model_runner
                sink = partial(self._respond, command.id)
                self._handles[command.id] = self._model_runner.submit(
                    command.job, sink, command.request_id, command.times_kernels, command.adapter
                )
            case CacheGrant():
                assert self._model_runner
                self._model_runner.grant(command)
            case Retire():
                threading.Thread(target=self._retire, daemon=True).start()
            case Report():
                assert self._model_runner
                self._responses.put((command.id, self._model_runner.status()))
            case Allow():
                if handle := self._handles.get(command.id):
                    handle.allow(command.deltas)
            case Cancel():
                if handle := self._handles.pop(command.id, None):
                    handle.cancel()

    def finish(self) -> None:
        """Gives what is being written a while to reach the disk, and ends the process."""
        with self._finishing:
            if self._model_runner and self._model_runner.loaded.writes_files:
                closing = threading.Thread(target=self._model_runner.close, daemon=True)
                closing.start()
                closing.join(SECONDS_TO_FINISH)
            # A step may be under way that would take long to end.
            os._exit(0)

    def _retire(self) -> None:
        assert self._model_runner
        self._model_runner.saver.finish(SECONDS_TO_RETIRE)
        self.finish()

    def _load(self, command: Load) -> None:
        # A load makes many objects that last, and collections would only walk over them.
        gc.disable()
        try:
            self._model_runner = ModelRunner(
                command,
                lambda report: self._responses.put((LOAD_ID, report)),
                partial(os._exit, GPU_LOST),
            )
        except Exception as error:
            if not isinstance(error, WherryError):
                _log.exception("the model could not be loaded")
            self._responses.put((LOAD_ID, Failed.of(error)))
        else:
            gc.freeze()
            gc.enable()
            self._responses.put((LOAD_ID, self._model_runner.loaded))

    def _respond(self, id: int, event: Event) -> None:
        self._responses.put((id, event))
        if is_last(event):
            self._finished.put(id)

    def _write(self) -> None:
        """A step's events go out together, since this thread gets its turn as the next begins."""
        while True:
            responses = [self._responses.get()]
            while not self._responses.empty():
                responses.append(self._responses.get())
            try:
                self._output.write(frame(responses))
                self._output.flush()
            except OSError as error:
                if not PLATFORM.is_closed_pipe(error):
                    raise
                return


def _commands(source: BinaryIO) -> Iterator[Command]:
    while len(header := source.read(HEADER_BYTES)) == HEADER_BYTES:
        size = int.from_bytes(header)
        if len(data := source.read(size)) == size:
            yield decode_command(data)


def main() -> None:
    # Whatever a library prints must not land among the frames.
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # On Windows, a library that looks at standard input as it loads would wait for our read of it.
    source = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A spare runner imports this while it waits for its model.
    importlib.import_module("wherry.backends.cpu.backend")
    runner = _Runner(output)
    # Under some event loops the pipes are sockets, which a killed parent resets.
    with suppress(ConnectionError):
        for command in _commands(source):
            runner.handle(command)
    runner.finish()


if __name__ == "__main__":
    main()
