"""The blocking interface. It runs the asynchronous one on an event loop of its own."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import closing
from contextvars import ContextVar
from functools import wraps
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, Self, TypeVar
from warnings import warn

from wherry.library.asynchronous import AsyncModel
from wherry.library.opening import Opened, open_model
from wherry.library.streams import AsyncStream, Reply

P = ParamSpec("P")
T = TypeVar("T")
_Method = Callable[Concatenate[AsyncModel, P], Coroutine[Any, Any, T]]
# A task inherits this from the thread that starts it, so that its warnings are issued there.
_warnings: ContextVar[list[str]] = ContextVar("warnings")


class _LoopThread:
    """A caller's thread may be running a loop already, as in a notebook, and so cannot run ours."""

    def __init__(self) -> None:
        self._loop = loop = asyncio.new_event_loop()

        def serve() -> None:
            with closing(loop):
                loop.run_forever()

        threading.Thread(target=serve, name="wherry-library", daemon=True).start()
        # A stream can still be read after its model has been closed.
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.start(work)
        try:
            return future.result()
        finally:
            # After Ctrl+C, this stops the work.
            future.cancel()


async def _forward(stream: AsyncStream, texts: SimpleQueue[str]) -> None:
    try:
        async for text in stream:
            texts.put(text)
    finally:
        texts.put("")


class Stream:
    """A reply under way. Iterate for its text as it comes, or call `result` for all of it."""

    def __init__(self, stream: AsyncStream, loop: _LoopThread) -> None:
        self._stream, self._loop, self._texts = stream, loop, SimpleQueue[str]()
        self._cancel = weakref.finalize(self, stream.cancel)
        self._forwarding: Future[None] | None = None

    def __iter__(self) -> Iterator[str]:
        # One task serves the whole reply, since a task for each token slows a small model.
        self._forwarding = self._forwarding or self._loop.start(_forward(self._stream, self._texts))
        try:
            while self._cancel.alive and (text := self._texts.get()):
                yield text
        except KeyboardInterrupt:
            self.cancel()
            raise
        # Whoever iterates again finds the same end.
        self._texts.put("")
        self._forwarding.result()

    def result(self) -> Reply:
        for _ in self if self._forwarding else ():
            pass
        return self._loop.run(self._stream.result())

    def cancel(self) -> None:
        """Stops the work, as dropping the stream does."""
        self._cancel()


def _streaming(method: _Method[P, AsyncStream]) -> Callable[Concatenate["Model", P], Stream]:
    @wraps(method)
    def call(self: "Model", /, *args: P.args, **kwargs: P.kwargs) -> Stream:
        return Stream(self._loop.run(method(self._model, *args, **kwargs)), self._loop)

    return call


def _waiting(method: _Method[P, T]) -> Callable[Concatenate["Model", P], T]:
    @wraps(method)
    def call(self: "Model", /, *args: P.args, **kwargs: P.kwargs) -> T:
        _warnings.set([])
        result = self._loop.run(method(self._model, *args, **kwargs))
        for warning in _warnings.get():
            warn(warning, stacklevel=2)
        return result

    return call


class Model:
    """A loaded model. Replies that are under way together, from any threads, are batched."""

    def __init__(self, opened: Opened) -> None:
        self._model = AsyncModel(opened, lambda warning: _warnings.get().append(warning))
        self._loop, self._host = _LoopThread(), opened.host

    generate = _streaming(AsyncModel.generate)
    chat = _streaming(AsyncModel.chat)
    embed = _waiting(AsyncModel.embed)
    rerank = _waiting(AsyncModel.rerank)

    def close(self) -> None:
        """Frees the model's memory. Replies that are under way fail."""
        self._host.unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(model: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """`model` is a GGUF file, a folder of safetensors, or a name, which is pulled if absent."""
    opened = open_model(model, threads, lambda _: None)
    for note in opened.notes:
        warn(note, stacklevel=2)
    return Model(opened)
