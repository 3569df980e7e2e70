"""The blocking interface. It runs the asynchronous one on an event loop of its own."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing
from contextvars import ContextVar
from functools import wraps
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

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            # After Ctrl+C, this stops the work.
            future.cancel()


class Stream:
    """A reply under way. Iterate for its text as it comes, or call `result` for all of it."""

    def __init__(self, stream: AsyncStream, loop: _LoopThread) -> None:
        self._stream, self._loop = stream, loop
        weakref.finalize(self, stream.cancel)

    def __iter__(self) -> Iterator[str]:
        async def next_text() -> str:
            return await anext(self._stream, "")

        while text := self._loop.run(next_text()):
            yield text

    def result(self) -> Reply:
        return self._loop.run(self._stream.result())

    def cancel(self) -> None:
        """Stops the work, as dropping the stream does."""
        self._stream.cancel()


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
