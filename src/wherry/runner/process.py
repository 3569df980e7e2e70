"""A runner: one model, obeying orders on standard input until that closes."""

import gc
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO

from wherry import settings
from wherry.errors import WherryError
from wherry.logs import log_to_stderr
from wherry.messages import Event, Failed, is_last
from wherry.runner.pipeline import Pipeline, Ticket
from wherry.runner.protocol import (
    HEADER_BYTES,
    LOAD_ID,
    SECONDS_TO_FINISH,
    Answer,
    Cancel,
    Load,
    Order,
    Pause,
    Report,
    Submit,
    decode_order,
    frame,
)

_log = logging.getLogger(__name__)


class _Runner:
    def __init__(self, output: BinaryIO) -> None:
        self._output = output
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._pipeline: Pipeline | None = None
        self._tickets: dict[int, Ticket] = {}
        self._finished: queue.SimpleQueue[int] = queue.SimpleQueue()
        threading.Thread(target=self._write, name="wherry-answers", daemon=True).start()

    def obey(self, order: Order) -> None:
        while not self._finished.empty():
            self._tickets.pop(self._finished.get(), None)
        match order:
            case Load():
                # On a thread, so that the end of the server is noticed during a long load too.
                threading.Thread(target=self._load, args=(order,), daemon=True).start()
            case Submit():
                assert self._pipeline
                sink = partial(self._answer, order.id)
                self._tickets[order.id] = self._pipeline.submit(
                    order.job, sink, order.request_id, order.times_kernels
                )
            case Report():
                assert self._pipeline
                self._answers.put((order.id, self._pipeline.status()))
            case Pause():
                if ticket := self._tickets.get(order.id):
                    ticket.pause(order.is_paused)
            case Cancel():
                if ticket := self._tickets.pop(order.id, None):
                    ticket.cancel()

    def finish(self) -> None:
        """Gives the cache's newest pages a while to reach the disk."""
        if self._pipeline:
            closing = threading.Thread(target=self._pipeline.close, daemon=True)
            closing.start()
            closing.join(SECONDS_TO_FINISH)

    def _load(self, order: Load) -> None:
        # A load makes many objects that last, and collections would only walk over them.
        gc.disable()
        try:
            self._pipeline = Pipeline(order)
        except Exception as error:
            if not isinstance(error, WherryError):
                _log.exception("the model could not be loaded")
            self._answers.put((LOAD_ID, Failed.of(error)))
        else:
            gc.freeze()
            gc.enable()
            self._answers.put((LOAD_ID, self._pipeline.loaded))

    def _answer(self, id: int, event: Event) -> None:
        self._answers.put((id, event))
        if is_last(event):
            self._finished.put(id)

    def _write(self) -> None:
        """A step's events go out together, since this thread gets its turn as the next begins."""
        while True:
            answers = [self._answers.get()]
            while not self._answers.empty():
                answers.append(self._answers.get())
            try:
                self._output.write(frame(answers))
                self._output.flush()
            except ConnectionError:
                return


def _orders(source: BinaryIO) -> Iterator[Order]:
    while len(header := source.read(HEADER_BYTES)) == HEADER_BYTES:
        size = int.from_bytes(header)
        if len(data := source.read(size)) == size:
            yield decode_order(data)


def main() -> None:
    # Whatever a library prints must not land among the frames.
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    log_to_stderr(logging.WARNING)
    runner = _Runner(output)
    # Under some event loops the pipes are sockets, which a killed parent resets.
    with suppress(ConnectionError):
        for order in _orders(sys.stdin.buffer):
            runner.obey(order)
    if settings.disk_cache_bytes():
        runner.finish()
    # A step may be under way that would take long to end.
    os._exit(0)


if __name__ == "__main__":
    main()
