"""The asynchronous interface, on which the blocking one is built."""

import asyncio
import base64
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar
from warnings import warn

from msgspec.structs import replace

from wherry.errors import RequestError, WherryError
from wherry.library.opening import Opened, open_model
from wherry.library.streams import AsyncStream
from wherry.protocol.bodies import ChatBody, GenerateBody, RunBody
from wherry.protocol.conversation import as_json, read, read_priority, too_deep, within_depth
from wherry.protocol.messages import CacheScope, Json, Request
from wherry.protocol.pictures import picture_file
from wherry.service.handle import ModelHandle
from wherry.service.state import RequestState
from wherry.service.vectors import Ranked, ranked, unit_vectors
from wherry.store.progress import Status

T = TypeVar("T")
# A file's path, its bytes, or those in base64.
Image = os.PathLike[str] | bytes | str
# A job has limits, which a caller need not know of.
_TEXTS_AT_ONCE = 64


class AsyncModel:
    """A loaded model. Replies that are under way together, from any tasks, are batched."""

    def __init__(self, opened: Opened, warn: Callable[[str], None]) -> None:
        self._opened, self._warn = opened, warn

    async def generate(
        self,
        prompt: str,
        *,
        images: Sequence[Image] = (),
        system: str | None = None,
        suffix: str | None = None,
        template: str | None = None,
        raw: bool = False,
        format: str | Mapping[str, Any] | None = None,
        think: bool | str | None = None,
        options: Mapping[str, object] | None = None,
        truncate: bool | None = None,
        shift: bool = False,
        logprobs: bool = False,
        top_logprobs: int = 0,
        cache_salt: str = "",
        priority: int = 0,
    ) -> AsyncStream:
        """The arguments mean what they do in /api/generate."""
        body = _read(GenerateBody, locals())
        # Only HTTP's reply has a place for the context.
        return await self._stream(
            replace(body.request(), context=None), body.options, _state(cache_salt, priority)
        )

    async def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        format: str | Mapping[str, Any] | None = None,
        think: bool | str | None = None,
        options: Mapping[str, object] | None = None,
        truncate: bool | None = None,
        shift: bool = False,
        logprobs: bool = False,
        top_logprobs: int = 0,
        cache_salt: str = "",
        priority: int = 0,
    ) -> AsyncStream:
        """The arguments mean what they do in /api/chat."""
        if not (body := _read(ChatBody, locals())).messages:
            raise RequestError("there are no messages; give at least one")
        return await self._stream(body.request(), body.options, _state(cache_salt, priority))

    async def embed(
        self,
        texts: Sequence[str],
        *,
        truncate: bool | None = None,
        dimensions: int | None = None,
        options: Mapping[str, object] | None = None,
        cache_salt: str = "",
        priority: int = 0,
    ) -> list[list[float]]:
        """Gives unit vectors. The arguments mean what they do in /api/embed."""
        vectors = await self._encode(texts, None, truncate, options, _state(cache_salt, priority))
        return await unit_vectors(vectors, dimensions, list)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate: bool | None = None,
        options: Mapping[str, object] | None = None,
        priority: int = 0,
    ) -> list[Ranked]:
        """Gives the best documents first. The arguments mean what they do in /api/rerank."""
        if top_n and top_n < 0:
            raise RequestError("top_n cannot be negative; leave it out to get every document")
        query = read(_as_json(query), str, "query")
        return ranked(
            await self._encode(documents, query, truncate, options, _state("", priority)), top_n
        )

    async def close(self) -> None:
        """Frees the model's memory. Replies that are under way fail."""
        await self._opened.host.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _handle(self, state: RequestState, options: Json) -> ModelHandle:
        opened = self._opened
        return await opened.service.model(opened.spec, state, opened.options | options)

    async def _stream(self, request: Request, options: Json, state: RequestState) -> AsyncStream:
        try:
            return AsyncStream(await (await self._handle(state, options)).generate(request), state)
        except BaseException:
            state.release()
            raise

    async def _encode(
        self,
        texts: Sequence[str],
        query: str | None,
        truncate: bool | None,
        options: Mapping[str, object] | None,
        state: RequestState,
    ) -> list[bytes]:
        texts = [texts] if isinstance(texts, str) else list(texts)
        vectors, warnings = [], []
        try:
            model = await self._handle(state, _read(RunBody, {"options": options}).options)
            for start in range(0, max(1, len(texts)), _TEXTS_AT_ONCE):
                some = read(_as_json(texts[start : start + _TEXTS_AT_ONCE]), list[str], "input")
                result = await model.embed(some, truncate, query)
                vectors += result.vectors
                warnings += result.warnings
        finally:
            state.release()
        for warning in dict.fromkeys(warnings):
            self._warn(warning)
        return vectors


async def load_async(model: str | os.PathLike[str], *, threads: int | None = None) -> AsyncModel:
    """Does what `load` does, on another thread. Cancelling it stops a pull or an import."""
    is_cancelled = threading.Event()

    def report(_: Status) -> None:
        if is_cancelled.is_set():
            raise WherryError("the load was cancelled")

    def discard(done: Future[Opened]) -> None:
        if not (done.cancelled() or done.exception()):
            done.result().host.unload()

    thread = ThreadPoolExecutor(1, "wherry-load")
    opening = thread.submit(open_model, model, threads, report)
    try:
        opened = await asyncio.wrap_future(opening)
    except asyncio.CancelledError:
        is_cancelled.set()
        thread.submit(discard, opening)
        raise
    finally:
        thread.shutdown(wait=False)
    for note in opened.notes:
        warn(note, stacklevel=2)
    # Between the caller and this lie `embed` or `rerank`, and `_encode`.
    return AsyncModel(opened, partial(warn, stacklevel=3))


def _state(cache_salt: str, priority: int) -> RequestState:
    return RequestState(cache_scope=CacheScope(cache_salt), priority=read_priority(priority))


def _as_json(value: object) -> Any:
    try:
        return within_depth(as_json(value))
    except RecursionError:
        raise too_deep() from None
    except (TypeError, ValueError) as error:
        raise RequestError(f"an argument cannot be JSON ({error}); give plain values") from None


def _read(kind: type[T], arguments: Mapping[str, object]) -> T:
    """Reads a method's arguments as the server reads a body, in which null is no value."""
    given = {name: v for name, v in arguments.items() if v is not None and name != "self"}
    if isinstance(messages := given.get("messages"), list | tuple):
        given["messages"] = [_with_base64(m) if isinstance(m, Mapping) else m for m in messages]
    return read(_as_json(_with_base64(given)), kind)


def _with_base64(fields: Mapping[str, object]) -> Mapping[str, object]:
    if not isinstance(images := fields.get("images"), list | tuple):
        return fields
    return {**fields, "images": list(map(_base64, images))}


def _base64(image: object) -> object:
    """A string is never taken for a path, since a program may pass on a stranger's messages."""
    if isinstance(image, os.PathLike):
        return picture_file(Path(image))
    return base64.b64encode(image).decode() if isinstance(image, bytes) else image
